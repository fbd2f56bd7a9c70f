"""Which photographs are trained on, and which are held out to score the result."""

from pathlib import PurePosixPath

import numpy as np

from lpm_nerfstudio.capture.scene import Capture, Photograph

HELD_OUT_EVERY = 8


def split(capture: Capture) -> tuple[list[Photograph], list[Photograph]]:
    """The capture's own split if that leaves some on both sides, else every eighth. None is ever on both."""
    photographs = capture.photographs
    named = {name: {each.name for each in photographs if name in each.splits} for name in ("train", "val", "test")}
    everything = {each.name for each in photographs}
    # This is how ns-process-data marks its --eval-data.
    marked = {name for name in everything if PurePosixPath(name).name.startswith("frame_eval_")}
    held_out = named["test"] or named["val"] or marked or everything - named["train"]
    training = (named["train"] or everything - named["val"]) - held_out
    if not (training and held_out):
        held_out = everything.intersection(sorted(everything.union(capture.rejected))[::HELD_OUT_EVERY])
        if not 0 < len(held_out) <= len(everything) / 3:
            held_out = set(sorted(everything)[::HELD_OUT_EVERY])
        training = everything - held_out
    return [each for each in photographs if each.name in training], [p for p in photographs if p.name in held_out]


def split_off_a_side(capture: Capture) -> tuple[list[Photograph], list[Photograph]]:
    """Holds out the fifth of the cameras at one end of their longest spread: the end far from the first by name."""
    photographs = capture.photographs
    centres = np.array([each.centre for each in photographs])
    centres -= centres.mean(0)
    along = centres @ np.linalg.eigh(centres.T @ centres)[1][:, -1]
    first = min(range(len(photographs)), key=lambda index: photographs[index].name)
    far = np.argsort(along if along[first] > 0 else -along, kind="stable")[: max(1, len(photographs) // 5)]
    held_out = {photographs[index].name for index in far}
    return [each for each in photographs if each.name not in held_out], [p for p in photographs if p.name in held_out]
