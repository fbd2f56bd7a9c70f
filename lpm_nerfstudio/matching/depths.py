"""How far away the scene is from each view. A baseline is long or short only in relation to that."""

import math

import torch
from jaxtyping import Float, Int
from scipy.spatial import KDTree
from torch import Tensor

from lpm_nerfstudio.matching.geometry import triangulated_depths
from lpm_nerfstudio.matching.matcher import PairMatcher
from lpm_nerfstudio.matching.neighbours import in_frame
from lpm_nerfstudio.views import Views

_MOST_POINTS, _VIEWS_MEASURED, _CELLS = 30_000, 64, 8
VIEWS_SOUNDED = 8
VIEWS_TRIED = 32


def scene_depths(
    views: Views, seed_points: Float[Tensor, "points 3"] | None, match_pair: PairMatcher
) -> Float[Tensor, " views"]:
    """Each view's typical depth. All are NaN if neither the seed points nor the photographs tell any."""
    depths = torch.full((len(views),), torch.nan)
    if seed_points is not None:
        depths = _depths_of_points(views, seed_points)
    # Poses alone cannot tell a drone's survey from a slow pan, so without points the photographs have to.
    if depths.isnan().all():
        for view in _fixed_shuffle(len(views))[:VIEWS_TRIED].tolist():
            depths[view] = _depth_by_matching(views, view, match_pair)
            if depths.isfinite().sum() == VIEWS_SOUNDED:
                break
    return _filled_from_nearest(views, depths)


def typical_depth(views: Views, points: Float[Tensor, "points 3"]) -> float | None:
    """The one length that rates and limits follow. None if no view has a point in its frame."""
    depth = float(_depths_of_points(views.to("cpu"), points.float().cpu()).nanmedian())
    return depth if depth > 0 else None


def _fixed_shuffle(count: int) -> Int[Tensor, " count"]:
    """The same order in every run, leaving the global random state alone."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))


def _depths_of_points(views: Views, points: Float[Tensor, "points 3"]) -> Float[Tensor, " views"]:
    """For some of the views, the median over the picture of the nearest point. NaN for the others.

    A median over the points would grow with the length of a street, of which the first view has all in its frame.
    """
    points = points[:: math.ceil(len(points) / _MOST_POINTS) or 1]
    depths = torch.full((len(views),), torch.nan)
    for index in _fixed_shuffle(len(views))[:_VIEWS_MEASURED].tolist():
        view = views[index]
        local = torch.addmm(view.world_to_camera[:3, 3], points, view.rotations.T)
        local = local[in_frame(view, local)]
        x, y = (view.to_pixels(local[:, :2] / local[:, 2:]) / view.sizes * _CELLS).long().clamp(max=_CELLS - 1).T
        nearest = local.new_full((_CELLS**2,), torch.nan)
        depths[index] = nearest.scatter_reduce_(0, y * _CELLS + x, local[:, 2], "amin", include_self=False).nanmedian()
    return depths


def _depth_by_matching(views: Views, view: int, match_pair: PairMatcher) -> float:
    """Tries ever more distant cameras that face the same way, until one has parallax."""
    distances = (views.centres - views.centres[view]).norm(dim=-1)
    facing_alike = views.rotations[:, 2] @ views.rotations[view, 2] > 0
    others = distances.argsort(stable=True)
    others = others[(facing_alike & (distances > 0))[others]]
    for doubling in range(len(others).bit_length()):
        other = int(others[2**doubling - 1])
        points = match_pair(view, other)
        if len(points):
            return triangulated_depths(views[torch.tensor([view, other])], points)[:, 0].median().item()
    return torch.nan


def _filled_from_nearest(views: Views, depths: Float[Tensor, " views"]) -> Float[Tensor, " views"]:
    known = depths.isfinite()
    if known.any():
        _, nearest = KDTree(views.centres[known]).query(views.centres)
        return depths.where(known, depths[known][nearest])
    return depths
