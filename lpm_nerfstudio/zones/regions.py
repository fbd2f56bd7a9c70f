"""Connected regions of wrong patches, and their counterparts in neighbouring views."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from lpm_nerfstudio.matching.geometry import triangulated_depths
from lpm_nerfstudio.views import Matches, Views
from lpm_nerfstudio.zones.balls import Balls, enclosing_balls, per_group
from lpm_nerfstudio.zones.error_maps import GRID, ErrorMaps

_CELL = 4  # patches; a wider region gives cones that never stop overlapping
_HALF_DIAGONAL = 0.5**0.5
_WITHIN_CELL = np.pad(np.ones((1, 1, 3, 1, 3), bool), [(1, 1), (1, 1), (0, 0), (1, 1), (0, 0)])


@dataclass(frozen=True)
class Regions:
    """The regions of all the error maps, numbered together."""

    labels: Int[Tensor, "maps grid grid"]
    """Each patch's region, or -1."""
    maps: Int[Tensor, " regions"]
    circles: Balls
    """On the image plane."""
    colours: Float[Tensor, "regions 3"]
    areas: Int[Tensor, " regions"]
    """In patches."""
    errors: Float[Tensor, " regions"]


@dataclass(frozen=True)
class MatchEnds:
    """The matches that have an end in one of the error maps."""

    maps: Int[Tensor, " ends"]
    patches: Float[Tensor, "ends 2"]
    depths: Float[Tensor, " ends"]
    other_views: Int[Tensor, " ends"]
    other_points: Float[Tensor, "ends 2"]


@dataclass(frozen=True)
class Counterparts:
    """One row for each region and each neighbouring view that shares a match with it."""

    regions: Int[Tensor, " counterparts"]
    view_ids: Int[Tensor, " counterparts"]
    circles: Balls
    support: Int[Tensor, " counterparts"]
    """The number of matches."""
    depths: Float[Tensor, " counterparts"]
    """Of the furthest of them, in the region's own view."""


def patch_size(views: Views) -> Float[Tensor, " maps"]:
    """On the image plane."""
    return 1 / views.focal_lengths.amin(-1)


def find_regions(errors: ErrorMaps) -> Regions:
    """Patches that touch, even at a corner, and lie in one cell of a coarser grid."""
    cells = errors.wrong.view(-1, GRID // _CELL, _CELL, GRID // _CELL, _CELL)
    numbers, count = ndimage.label(cells.cpu().numpy(), _WITHIN_CELL)
    labels = torch.from_numpy(numbers).to(errors.wrong.device, torch.long).view_as(errors.wrong) - 1
    maps, rows, columns = errors.wrong.nonzero(as_tuple=True)
    regions = labels[maps, rows, columns]
    centres = errors.views[maps].to_plane(torch.stack([columns, rows], dim=-1) + 0.5)
    region_maps = per_group(maps, regions, count, "amax")
    circles = enclosing_balls(centres, regions, count).grown(_HALF_DIAGONAL * patch_size(errors.views)[region_maps])
    colours = per_group(errors.colours[maps, rows, columns], regions, count, "mean")
    magnitudes = per_group(errors.magnitudes[maps, rows, columns], regions, count, "mean")
    return Regions(labels, region_maps, circles, colours, regions.bincount(minlength=count), magnitudes)


def look_up(grids: Tensor, maps: Tensor | int, patches: Float[Tensor, "points 2"]) -> Tensor:
    """The entries of `grids` under points given in patches, or -1 outside."""
    x, y = (patches.nan_to_num(-1.0) + 1).clamp_(0, GRID + 1).long().unbind(-1)
    return functional.pad(grids, (1, 1, 1, 1), value=-1)[maps, y, x]


def match_ends_in(errors: ErrorMaps, matches: Matches, training_views: Views) -> MatchEnds:
    map_of_view = errors.view_ids.new_full((len(training_views),), -1)
    map_of_view[errors.view_ids] = torch.arange(len(errors.view_ids), device=map_of_view.device)
    rows, sides = (map_of_view >= 0)[matches.views].nonzero(as_tuple=True)
    order = torch.stack([sides, 1 - sides], dim=-1)
    view_ids, points = matches.views[rows[:, None], order], matches.points[rows[:, None], order]
    maps, depths = map_of_view[view_ids[:, 0]], triangulated_depths(training_views[view_ids], points)
    return MatchEnds(maps, errors.views[maps].to_pixels(points[:, 0]), depths[:, 0], view_ids[:, 1], points[:, 1])


def find_counterparts(regions: Regions, ends: MatchEnds) -> Counterparts:
    """Circles the far ends of the matches that start in a region, or in a patch beside it."""
    beside = functional.max_pool2d(regions.labels.float(), 3, stride=1, padding=1).long()
    starts = look_up(regions.labels.where(regions.labels >= 0, beside), ends.maps, ends.patches)
    (rows,) = (starts >= 0).nonzero(as_tuple=True)
    keys, groups, support = (starts << 32 | ends.other_views)[rows].unique(return_inverse=True, return_counts=True)
    circles = enclosing_balls(ends.other_points[rows], groups, len(keys))
    # Matches are sparse, so they understate the region: it is taken to look no smaller than in its own view.
    circles = Balls(circles.centres, circles.radii.maximum(regions.circles.radii[keys >> 32]))
    depths = per_group(ends.depths[rows], groups, len(keys), "amax")
    return Counterparts(keys >> 32, keys & 0xFFFFFFFF, circles, support, depths)
