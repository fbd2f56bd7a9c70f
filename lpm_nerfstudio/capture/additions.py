"""Adds photographs to a capture that has been trained on, whose coordinates and split must stay."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

from lpm_nerfstudio.capture.images import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from lpm_nerfstudio.capture.layout import brings_poses, open_capture
from lpm_nerfstudio.capture.lens import LensKind
from lpm_nerfstudio.capture.mask_checks import with_checked_masks
from lpm_nerfstudio.capture.merging import aligned, merged
from lpm_nerfstudio.capture.poses.posing import posed
from lpm_nerfstudio.capture.scene import Capture, Photograph
from lpm_nerfstudio.capture.splits import split
from lpm_nerfstudio.capture.unposed import read_folder, read_video

_SAME_POSE, _SAME_POSE_OF_NAMESAKES = 0.005, 0.05
"""In radians and in a run's units, in which the cameras are about 1 from the scene."""


def with_additions(
    known: Capture,
    earlier: Capture,
    data: Path,
    new_files: Collection[Path],
    downscale_factor: int | None,
    lens: LensKind,
    check_masks: bool,
) -> Capture:
    """`known`, which is what is left unchanged of `earlier`, with what `data` holds.

    The poses that `data` brings are taken if they can be aligned with the earlier ones. The others are found.
    """
    if not brings_poses(data):
        return with_checked_masks(merged(known, _placed(data, lens, known)), check_masks)
    given = open_capture(data, downscale_factor, lens, check_masks=check_masks)
    in_frame = aligned(given, known.photographs, lambda each: each.path)
    if in_frame := in_frame or aligned(given, earlier.photographs, lambda each: each.path.name):
        tracked = {each.path for each in in_frame.photographs if len(each.point_ids)}
        photographs = [each.without_tracks() if each.path in tracked else each for each in known.photographs]
        capture, unposed = merged(replace(known, photographs=photographs), in_frame), {}
    else:
        capture, unposed = replace(known, notes=given.notes), {each.name: each.path for each in given.photographs}
    # Photographs that were put beside those of a COLMAP project are not in its model.
    used = {path for each in given.photographs for path in (each.path, each.mask)}
    folders = {each.path.parent for each in given.photographs}
    beside = [path for path in new_files if path.parent in folders and path.suffix.lower() in IMAGE_SUFFIXES]
    if unposed := unposed | {path.as_posix(): path for path in beside if path not in used}:
        capture = merged(capture, posed(data, unposed, data, lens, capture.photographs))
    masked = {each.path: each for each in given.photographs if each.mask}
    photographs = [
        replace(each, mask=own.mask, mask_turns=own.mask_turns) if (own := masked.get(each.path)) else each
        for each in capture.photographs
    ]
    return replace(capture, photographs=photographs)


def _placed(data: Path, lens: LensKind, known: Capture) -> Capture:
    if data.is_dir():
        return read_folder(data, lens, known.photographs)
    if data.suffix.lower() in VIDEO_SUFFIXES:
        return read_video(data, lens, known.photographs)
    return posed(data, {data.name: data}, data.parent, lens, known.photographs)


def split_as_before(
    capture: Capture, new: Collection[Path], earlier: Capture, holds_out: bool
) -> tuple[list[Photograph], list[Photograph]]:
    """Earlier photographs keep their side, as do copies and edits of them. The `new` are split as in a new run."""
    unmarked = [each if each.path in new else replace(each, splits=frozenset()) for each in capture.photographs]
    held_out = {each.path for each in split(replace(capture, photographs=unmarked))[1] if each.path in new}
    if len(held_out) == len(new):
        held_out = set()
    poses, replaced, sides = KDTree([_pose_key(each) for each in earlier.photographs]), set(), {}
    for each in (each for each in capture.photographs if each.path in new):
        if original := _original_of(each, earlier.photographs, poses):
            replaced |= {original.path} if original.path.stem == each.path.stem else set()
            sides[each.path] = original.splits
        else:
            sides[each.path] = frozenset(
                ["test" if each.path in held_out else "train"] if holds_out else ["train", "test"]
            )
    kept = [each for each in capture.photographs if each.path in new or each.path not in replaced]
    training, scored = (
        [each for each in kept if side in sides.get(each.path, each.splits)] for side in ("train", "test")
    )
    return training, scored


def _original_of(photograph: Photograph, earlier: list[Photograph], poses: KDTree) -> Photograph | None:
    key = _pose_key(photograph)
    near = (earlier[row] for row in poses.query_ball_point(key, _SAME_POSE_OF_NAMESAKES))
    distance, nearest = poses.query(key)
    namesake = next((each for each in near if each.path.stem == photograph.path.stem), None)
    return namesake or (earlier[nearest] if distance < _SAME_POSE else None)


def _pose_key(photograph: Photograph) -> np.ndarray:
    return np.concatenate([photograph.centre, photograph.camera_to_world[:3, 2]])
