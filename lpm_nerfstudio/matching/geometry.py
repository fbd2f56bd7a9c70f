"""Checks matches against the known poses, and against each other."""

import math

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from lpm_nerfstudio.matching.images import LONGEST_SIDE
from lpm_nerfstudio.views import Matches, Views

EPIPOLAR_TOLERANCE = 2.0
"""Pixels, at the size that is matched."""
LEAST_PARALLAX = math.radians(1)
"""Rays that meet at a smaller angle say next to nothing about depth."""
_AGREEMENT = 0.03  # in the log of depth
_AT_ONCE = 2**18  # matches
_FEWEST_PAIRS = 3


def agree_with_poses(pair: Views, points: Float[Tensor, "matches 2 2"]) -> Bool[Tensor, " matches"]:
    """Whether the two rays of each match meet, at a usable angle, in front of both cameras."""
    rays = pair.directions(points)
    return (
        (_epipolar_distances(pair, points, rays) <= EPIPOLAR_TOLERANCE).all(-1)
        & (triangulated_depths(pair, points) > 0).all(-1)
        & (torch.linalg.vecdot(rays[:, 0], rays[:, 1]) < math.cos(LEAST_PARALLAX))
    )


def confirmed(matches: Matches, views: Views) -> Matches:
    """Those of which a keypoint is at the same depth in a match with a third view. Two views alone keep all theirs.

    On a repeating pattern a false match can lie on its epipolar line, where the poses cannot fault it.
    """
    if len(matches.views.unique_consecutive(dim=0)) < _FEWEST_PAIRS:
        return matches
    parts = zip(matches.views.split(_AT_ONCE), matches.points.split(_AT_ONCE), strict=True)
    depths = torch.cat([triangulated_depths(views[view_ids], points) for view_ids, points in parts]).log().flatten()
    own, other = matches.views.flatten(), matches.views.flip(1).flatten()
    keypoints = matches.points.contiguous().view(torch.int64).flatten()  # both coordinates' bits, as one number
    order = depths.argsort(stable=True)
    for key in keypoints, own:
        order = order[key[order].argsort(stable=True)]
    is_same_keypoint = (own[order].diff() == 0) & (keypoints[order].diff() == 0)
    agree = is_same_keypoint & (other[order].diff() != 0) & (depths[order].diff() < _AGREEMENT)
    kept = torch.zeros(len(matches), dtype=torch.bool)
    kept[order[1:][agree] // 2] = kept[order[:-1][agree] // 2] = True
    return Matches(matches.views[kept], matches.points[kept])


def triangulated_depths(pair: Views, points: Float[Tensor, "matches 2 2"]) -> Float[Tensor, "matches 2"]:
    """The depth in each camera at which its ray passes closest to the other's.

    `pair` is two views, or two for each match.
    """
    rays = pair.directions(points)
    others = rays.flip(1)
    normals = torch.linalg.cross(rays, others)
    baselines = (pair.centres.flip(-2) - pair.centres).expand_as(rays)
    distances = torch.linalg.vecdot(torch.linalg.cross(baselines, others), normals) / normals.square().sum(-1)
    return distances * torch.linalg.vecdot(rays, pair.rotations[..., 2, :])


def _epipolar_distances(
    pair: Views, points: Float[Tensor, "matches 2 2"], rays: Float[Tensor, "matches 2 3"]
) -> Float[Tensor, "matches 2"]:
    """In each image, how many pixels the point lies from the line that the other camera's ray draws there."""
    planes = torch.linalg.cross((pair.centres[1] - pair.centres[0])[None, None], rays.flip(1))
    lines = torch.linalg.vecdot(pair.rotations, planes[..., None, :])
    residuals = torch.linalg.vecdot(lines[..., :2], points) + lines[..., 2]
    reduction = (LONGEST_SIDE / pair.sizes.amax(-1)).clamp(max=1)
    return reduction * residuals.abs() / (lines[..., :2] / pair.focal_lengths).norm(dim=-1)
