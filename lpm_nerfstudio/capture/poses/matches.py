"""Matches between photographs, and which of them to believe."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pycolmap
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from lpm_nerfstudio.capture.poses.features import Keypoints, is_wide
from lpm_nerfstudio.capture.poses.pairs import Pair
from lpm_nerfstudio.capture.progress import in_parallel, shown
from lpm_nerfstudio.matching.sift import mutual_neighbours

Matches = dict[Pair, np.ndarray]
"""For each pair of photographs, rows of two indices of keypoints."""

FEWEST_INLIERS = 15
LEAST_INLIER_SHARE = 0.25
"""Among hundreds of wrong matches, fifteen fit some geometry by chance."""
INLIER_PIXELS = 3.0
STILL_PIXELS = 1.0
TWIN_DISTANCE = 0.0125
"""Keypoints further apart than this share of the longer side are different things."""
NEIGHBOURS, MOST_TWINS = 12, 2
"""A keypoint lies on a repeating pattern if more than so many of so many matched keypoints around it have twins."""
HOPS = 4
"""How many matches are followed in a row. With no limit, a few wrong ones would join all the tracks of a video."""


def match(images: Sequence[Keypoints], pairs: Iterable[Pair]) -> Matches:
    """Keypoints that look alike."""
    usable = sorted(pair for pair in pairs if min(len(images[i].pixels) for i in pair) >= FEWEST_INLIERS)
    return {
        (i, j): mutual_neighbours(images[i].descriptors, images[j].descriptors).numpy().astype(np.uint32)
        for i, j in shown(usable, "Matching photographs", len(usable))
    }


def is_still(images: Sequence[Keypoints], pair: Pair, rows: np.ndarray) -> np.ndarray:
    """Which matches stay at one pixel, as a watermark does, or the room behind a turntable."""
    first, second = (images[i].pixels[column] for i, column in zip(pair, rows.T, strict=True))
    return np.linalg.norm(first - second, axis=1) < STILL_PIXELS


def verified(images: Sequence[Keypoints], cameras: Sequence[pycolmap.Camera], matches: Matches) -> Matches:
    """The matches that move, and fit one motion of the camera."""
    options = pycolmap.RANSACOptions(
        max_error=INLIER_PIXELS,
        min_inlier_ratio=LEAST_INLIER_SHARE,
        confidence=0.99,
        min_num_trials=30,
        max_num_trials=1000,
        random_seed=0,
    )

    def inliers(pair: Pair) -> np.ndarray:
        (i, j), rows = pair, matches[pair][~is_still(images, pair, matches[pair])]
        if len(rows) < FEWEST_INLIERS:
            return rows[:0]
        first, second = images[i].pixels[rows[:, 0]], images[j].pixels[rows[:, 1]]
        if is_wide(cameras[i]) or is_wide(cameras[j]):
            fit = pycolmap.estimate_relative_pose(cameras[i], first, cameras[j], second, options)
        else:  # This needs no focal length.
            fit = pycolmap.estimate_fundamental_matrix(first, second, options)
        return rows[fit["inlier_mask"]] if fit and fit["inlier_mask"].mean() >= LEAST_INLIER_SHARE else rows[:0]

    return with_enough(zip(matches, in_parallel(inliers, list(matches), "Checking the matches"), strict=True))


def without_repeats(images: Sequence[Keypoints], matches: Matches) -> Matches:
    """Leaves out repeating patterns, such as carpets and rows of windows, whose wrong matches fit a wrong motion.

    They show in loops of views, which lead from a keypoint to its twin elsewhere in the same picture.
    Only some such loops are ever seen, so the surroundings of twins go too.
    """
    starts = np.cumsum([0, *(len(image.pixels) for image in images)])
    ends = np.concatenate([np.zeros((0, 2), int), *(rows + starts[list(pair)] for pair, rows in matches.items())])
    links = sparse.csr_array((np.ones(len(ends), bool), ends.T), shape=(starts[-1], starts[-1]))
    links = links + links.T + sparse.identity(starts[-1], bool, "csr")
    places = np.concatenate([image.pixels / max(image.size) for image in images])
    owners = np.repeat(np.arange(len(images)), np.diff(starts))
    repeats = np.zeros(starts[-1], bool)
    for start, end in pairwise(starts):
        matched = start + np.flatnonzero(np.diff(links.indptr[start : end + 1]) > 1)
        if len(matched) < NEIGHBOURS:
            continue
        reach = links[matched]
        for _ in range(HOPS - 1):
            reach = reach @ links
        # Once sorted, the keypoints that one keypoint reaches in one picture stand side by side.
        reach = reach.sorted_indices().tocoo()
        one, other = reach.col[:-1], reach.col[1:]
        are_twins = (np.diff(reach.row) == 0) & (owners[one] == owners[other])
        are_twins &= np.linalg.norm(places[one] - places[other], axis=1) > TWIN_DISTANCE
        has_twin = np.isin(np.arange(len(matched)), reach.row[:-1][are_twins])
        around = KDTree(places[matched]).query(places[matched], NEIGHBOURS)[1]
        repeats[matched] = has_twin | (has_twin[around].sum(1) > MOST_TWINS)
    return with_enough((pair, rows[~repeats[rows + starts[list(pair)]].any(1)]) for pair, rows in matches.items())


@dataclass(frozen=True)
class PosedKeypoints:
    """The keypoints of a photograph as rays in the world."""

    centre: np.ndarray
    rays: np.ndarray
    field_of_view: float
    """The longer side of the picture over the focal length."""
    points: np.ndarray | None
    """Where each lies in space, or NaN."""

    @staticmethod
    def of(
        image: Keypoints, camera: pycolmap.Camera, camera_to_world: np.ndarray, points: np.ndarray | None = None
    ) -> "PosedKeypoints":
        rays = np.reshape(camera.cam_ray_from_img(image.pixels), (-1, 3)) @ camera_to_world[:3, :3].T
        return PosedKeypoints(camera_to_world[:3, 3], rays, camera.cam_from_img_threshold(max(image.size)), points)


def epipolar_errors(one: PosedKeypoints, other: PosedKeypoints, rows: np.ndarray) -> np.ndarray:
    """By how much each match fails to be one point in front of both cameras, as a share of the picture's length."""
    first, second = one.rays[rows[:, 0]], other.rays[rows[:, 1]]
    # As a point recedes along the first ray, the second camera sees it move on the arc from the baseline to that ray.
    baseline = (one.centre - other.centre) / (np.linalg.norm(one.centre - other.centre) or 1)
    normal = np.cross(baseline, first)
    normal /= np.linalg.norm(normal, axis=1, keepdims=True).clip(min=1e-12)
    on_arc = ((np.cross(baseline, second) * normal).sum(1) > 0) & ((np.cross(second, first) * normal).sum(1) > 0)
    angles = np.where(on_arc, np.abs((normal * second).sum(1)), np.linalg.norm(first - second, axis=1))
    return angles / max(one.field_of_view, other.field_of_view)


def reprojection_errors(one: PosedKeypoints, other: PosedKeypoints, rows: np.ndarray) -> np.ndarray:
    """By how much each camera misses the point that the other sees, in the same unit; NaN where there is none."""
    errors = np.full(len(rows), np.nan)
    for viewer, owner, (own, theirs) in (one, other, rows.T), (other, one, rows.T[::-1]):
        if owner.points is not None:
            towards = owner.points[theirs] - viewer.centre
            towards /= np.linalg.norm(towards, axis=1, keepdims=True)
            errors = np.fmax(errors, np.linalg.norm(towards - viewer.rays[own], axis=1) / viewer.field_of_view)
    return errors


def groups_of(count: int, pairs: Iterable[Pair]) -> np.ndarray:
    """For each photograph, a label that it shares with all those that the pairs link it to."""
    ends = np.array(list(pairs), int).reshape(-1, 2)
    return connected_components(sparse.coo_array((np.ones(len(ends)), ends.T), shape=(count, count)), directed=False)[1]


def with_enough(matches: Iterable[tuple[Pair, np.ndarray]]) -> Matches:
    return {pair: rows for pair, rows in matches if len(rows) >= FEWEST_INLIERS}


def merged(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """With those of the `others` whose keypoints are still free."""
    return np.vstack([rows, others[~np.isin(others[:, 0], rows[:, 0]) & ~np.isin(others[:, 1], rows[:, 1])]])
