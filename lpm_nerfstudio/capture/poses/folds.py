"""Finds folds: groups of cameras that agree among themselves, but are misplaced against the rest.

A folded model fits the matches that it was built from. It is given away by photographs that match each other well,
though their poses do not allow it. Look-alikes do that in a right model too, so the stronger evidence wins.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from lpm_nerfstudio.capture.files import file_digest, key_of
from lpm_nerfstudio.capture.poses.features import keypoints_of
from lpm_nerfstudio.capture.poses.matches import (
    FEWEST_INLIERS,
    Matches,
    PosedKeypoints,
    epipolar_errors,
    match,
    reprojection_errors,
    verified,
    without_repeats,
)
from lpm_nerfstudio.capture.poses.pairs import Retrieval
from lpm_nerfstudio.capture.progress import in_parallel
from lpm_nerfstudio.capture.scene import Capture, Photograph, note, without
from lpm_nerfstudio.store import cached

VERSION = 3
TOLERANCE = 0.01
"""How far a match may be from where the poses put it, as a share of the picture's length."""
EXACT = 0.003
"""The same, for a match that must be right: one that makes a point, or lies on a repeating pattern."""
LEAST_PARALLAX = 0.02
"""Radians between two rays, for them to give a depth."""
DOUBT = 0.5
"""What a match against the poses counts, beside one for them."""
_MOST_ALIKE, _MOST_PARTNERS = 3, 12
_RARE = 20
"""One misplaced camera in so many is a bad record."""


def misplaced(posed: Mapping[int, PosedKeypoints], matches: Matches, trusted: Sequence[int] = ()) -> list[int]:
    """Joins the photographs into groups, the best matched pairs first. A pair that contradicts its poses before
    better ones have joined it keeps its two groups apart, and the smaller of them is misplaced. The `trusted` ones
    are one group from the start, and are never blamed."""
    evidence = []
    for (i, j), rows in matches.items():
        if i in posed and j in posed:
            # A camera that has slid along its path agrees with any one neighbour, but not with the points of others.
            across, along = (errors(posed[i], posed[j], rows) for errors in (epipolar_errors, reprojection_errors))
            fails = ~(across < TOLERANCE) | (along > TOLERANCE)
            confirms = ~fails & (np.isfinite(along) | (np.isfinite(along).sum() < FEWEST_INLIERS))
            agrees = fails.sum() <= 2 * confirms.sum()
            evidence.append(((~fails).sum() if agrees else DOUBT * fails.sum(), agrees, i, j))
    groups, seams = np.arange(max(posed, default=0) + 1), np.zeros((0, 2), int)
    groups[list(trusted)] = min(trusted, default=0)
    for strength, agrees, i, j in sorted(evidence, reverse=True):
        ends = sorted(groups[[i, j]])
        if strength < FEWEST_INLIERS or ends[0] == ends[1] or (np.sort(groups[seams]) == ends).all(1).any():
            continue
        if agrees:
            groups[groups == ends[1]] = ends[0]
        else:
            seams = np.vstack([seams, (i, j)])
    sizes = np.bincount(groups)
    sizes[groups[list(trusted)]] = len(groups)
    smaller = [min(ends, key=lambda group: (sizes[group], -group)) for ends in groups[seams]]
    return np.flatnonzero(np.isin(groups, smaller)).tolist()


def triangulated(posed: Mapping[int, PosedKeypoints], matches: Matches) -> dict[int, PosedKeypoints]:
    """With the points that three views agree on. A turn about the subject may fit each pair alone, at other depths."""
    partners: dict[int, list[tuple[PosedKeypoints, np.ndarray]]] = {i: [] for i in posed}
    for (i, j), rows in sorted(matches.items(), key=lambda item: -len(item[1])):
        rows = rows[epipolar_errors(posed[i], posed[j], rows) < EXACT]
        partners[i].append((posed[j], rows))
        partners[j].append((posed[i], rows[:, ::-1]))
    return {i: replace(view, points=_points(view, partners[i][:_MOST_PARTNERS])) for i, view in posed.items()}


def _points(view: PosedKeypoints, partners: Sequence[tuple[PosedKeypoints, np.ndarray]]) -> np.ndarray:
    depths, parallaxes = np.full((2, len(view.rays), len(partners) + 1), np.nan)
    for column, (other, rows) in enumerate(partners):
        sines = np.linalg.norm(np.cross(view.rays[rows[:, 0]], other.rays[rows[:, 1]]), axis=1)
        (own, theirs), sines = rows[sines > LEAST_PARALLAX].T, sines[sines > LEAST_PARALLAX]
        depths[own, column] = np.linalg.norm(np.cross(other.centre - view.centre, other.rays[theirs]), axis=1) / sines
        parallaxes[own, column] = sines
    with np.errstate(all="ignore"):
        misses = np.abs(depths[:, :, None] / depths[:, None] - 1) * parallaxes[:, None] / view.field_of_view
    votes = (misses < EXACT).sum(2)
    best = np.take_along_axis(depths, (votes + np.nan_to_num(parallaxes)).argmax(1)[:, None], 1)
    return view.centre + view.rays * np.where(votes.max(1, keepdims=True) > 1, best, np.nan)


def checked_for_folds(capture: Capture) -> Capture:
    """Names the misplaced photographs of a capture that came with poses, and leaves out a few. It is cached."""
    photographs = capture.photographs
    if len({each.time for each in photographs}) > 1:
        return capture  # A scene that has moved looks like a wrong pose.

    def build(entry: Path) -> None:
        (entry / "misplaced.json").write_text(json.dumps(_misplaced_photographs(photographs)), "utf-8")

    entry = cached("folds", key_of(VERSION, in_parallel(fingerprint, photographs, "Reading photographs")), build)
    wrong = [photographs[index] for index in json.loads((entry / "misplaced.json").read_text("utf-8"))]
    if len(wrong) <= max(1, len(photographs) // _RARE):
        return without(capture, {each.name: "the pose contradicts the matches with other images" for each in wrong})
    notes = note(
        "The poses look folded or inexact, which will double or smear the scene. Compute them again, or give --data "
        "the photographs alone. Misplaced against the rest",
        [each.name for each in wrong],
    )
    return replace(capture, misplaced=tuple(each.path for each in wrong), notes=capture.notes + notes)


def fingerprint(photograph: Photograph) -> tuple[str, str | None, str]:
    """The digests of its file and mask, and all else that its rays depend on."""
    camera = photograph.lens, photograph.camera_to_world.tolist(), photograph.upright
    return file_digest(photograph.path), file_digest(photograph.mask) if photograph.mask else None, repr(camera)


def _misplaced_photographs(photographs: Sequence[Photograph]) -> list[int]:
    images = in_parallel(lambda each: keypoints_of(each, "quick"), photographs, "Checking the poses")
    cameras = [each.lens.resized(*image.size).camera for each, image in zip(photographs, images, strict=True)]
    pairs = Retrieval([image.descriptors for image in images]).first_pairs(_MOST_ALIKE)
    posed = map(PosedKeypoints.of, images, cameras, (each.camera_to_world for each in photographs))
    matches = without_repeats(images, verified(images, cameras, match(images, pairs)))
    return misplaced(triangulated(dict(enumerate(posed)), matches), matches)
