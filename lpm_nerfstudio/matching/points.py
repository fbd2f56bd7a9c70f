"""The points in space where matches meet."""

import math

import torch
from jaxtyping import Float
from scipy.spatial import KDTree
from torch import Tensor

from lpm_nerfstudio.matching.geometry import triangulated_depths
from lpm_nerfstudio.views import Matches, Views

_SIGHTINGS = 16
_FEWEST_MATCHES, _MOST_MATCHES = 200, 1_000_000
_MERGED_WITHIN = 0.005  # of the typical depth


def matched_points(matches: Matches, views: Views) -> tuple[Tensor, Tensor] | None:
    """Grey seed points where the matches' rays meet, unless there are too few to start from."""
    if len(matches) < _FEWEST_MATCHES:
        return None
    # Several pairs find the same feature, and coincident points would start as specks.
    points, _, cell = _triangulated(matches, views)
    points = ((points / cell).round().unique(dim=0) * cell).cpu()
    return points, torch.full_like(points, 128)


def sighting_times(seeds: Float[Tensor, "seeds 3"], matches: Matches, views: Views) -> tuple[Tensor, Tensor, Tensor]:
    """Which seeds have a match beside them, and for those the first and last time at which one was seen."""
    assert views.times is not None
    points, view_ids, cell = _triangulated(matches, views)
    tree = KDTree(points.cpu().numpy())
    _, nearest = tree.query(seeds.cpu().numpy(), k=_SIGHTINGS, distance_upper_bound=float(cell))
    nearest = torch.from_numpy(nearest).to(view_ids.device)  # one past the end where there is none
    found = nearest[:, 0] < len(points)
    times = views.times[view_ids[nearest.where(nearest < len(points), nearest[:, :1])[found]]].flatten(1)
    return found, times.amin(1), times.amax(1)


def _triangulated(matches: Matches, views: Views) -> tuple[Tensor, Tensor, Tensor]:
    """The points of at most a million matches, their views, and the distance within which two are the same."""
    every = math.ceil(len(matches) / _MOST_MATCHES)
    view_ids, ends = matches.views[::every], matches.points[::every]
    depths, rays, first = triangulated_depths(views[view_ids], ends)[:, :1], ends[:, 0], views[view_ids[:, 0]]
    points = first.centres + first.directions(rays) * depths * (1 + rays.square().sum(-1, keepdim=True)).sqrt()
    return points, view_ids, _MERGED_WITHIN * depths.median()
