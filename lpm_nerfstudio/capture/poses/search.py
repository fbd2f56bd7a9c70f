"""Tries ever less usual explanations of the matches, until one gives a model that can be trusted."""

from collections.abc import Sequence
from pathlib import Path

import pycolmap

from lpm_nerfstudio.capture.checks import MIN_IMAGES, no_baseline
from lpm_nerfstudio.capture.lens import LensKind
from lpm_nerfstudio.capture.poses.cameras import guess_cameras
from lpm_nerfstudio.capture.poses.graph import Graph, largest_group, match_pairs, verify
from lpm_nerfstudio.capture.poses.keypoints import Keypoints
from lpm_nerfstudio.capture.poses.mapping import all_at_once, one_by_one, reconstruct
from lpm_nerfstudio.capture.poses.parallax import has_parallax
from lpm_nerfstudio.capture.poses.verdict import fault_of
from lpm_nerfstudio.errors import UserError

ENOUGH_PLACED = 0.95
"""Of the photographs that overlap. Below it the other mapper has a try."""


def find_model(source: Path, images: Sequence[Keypoints], lens: LensKind) -> pycolmap.Reconstruction:
    """Raises `UserError` if there is none to trust."""
    pycolmap.logging.minloglevel = int(pycolmap.logging.FATAL)
    matches = match_pairs(images)
    faults: list[str] = []
    for kind, shared in _explanations(images, lens):
        if faults:
            sharing = "a shared" if shared else "for each image its own"
            print(f"That model is wrong: {faults[-1]}. Trying {sharing} {kind} lens.")
        cameras = guess_cameras(images, kind, shared)
        graph = verify(images, cameras, matches)
        if not faults:
            _check_graph(source, images, cameras, graph)
        trusted = []
        for mapper in one_by_one, all_at_once:
            model = reconstruct(images, cameras, graph, mapper)
            if fault := fault_of(model, graph):
                faults.append(fault)
                continue
            trusted.append(model)
            if model.num_reg_images() >= ENOUGH_PLACED * largest_group(graph):
                break
        if trusted:
            return max(trusted, key=pycolmap.Reconstruction.num_reg_images)
    raise UserError(
        f"No model of {source} can be trusted: {faults[0]}. Take sharp pictures of a still scene from more places, "
        "without zooming, each sharing most of its view with the last."
    )


def _explanations(images: Sequence[Keypoints], lens: LensKind) -> list[tuple[LensKind, bool]]:
    """The kind of lens, and whether like images share one. They do not if EXIF was stripped from a mixed set."""
    if lens == "equirectangular" or (lens == "auto" and sum(image.wraps_round for image in images) > len(images) / 2):
        return [("equirectangular", True)]
    if lens == "auto":
        return [("perspective", True), ("fisheye", True), ("perspective", False)]
    return [(lens, True), (lens, False)]


def _check_graph(source: Path, images: Sequence[Keypoints], cameras: Sequence[pycolmap.Camera], graph: Graph) -> None:
    if largest_group(graph) < MIN_IMAGES:
        raise UserError(
            f"No {MIN_IMAGES} images of {source} overlap, or they show too little detail to tell. "
            "Take sharp pictures of one scene, each sharing most of its view with the last."
        )
    if not has_parallax(images, cameras, graph):
        raise no_baseline(source)
