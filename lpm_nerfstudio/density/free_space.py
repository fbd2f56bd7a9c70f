"""Finds floaters: Gaussians that the matches of some view see through, and that no view's matches account for.

It needs no error to show them. A floater that only reaches into the edge of a few photographs fits those perfectly.
"""

import torch
from torch import Tensor

from lpm_nerfstudio.density.population import Marked, Population
from lpm_nerfstudio.density.visibility import BlockIndex, frustum
from lpm_nerfstudio.views import Views
from lpm_nerfstudio.zones.anchors import Anchors

_WELL_IN_FRONT, _ON_THE_SURFACE = 0.3, 0.15  # in the log of depth
_DEVIATIONS = 3
_THINNEST = 1 / 256  # of the image. A match can be seen past anything thinner, such as a twig or a wire.
_FEW_VIEWS = 300


@torch.no_grad()
def floaters(population: Population, anchors: Anchors, views: Views) -> Marked:
    """One view that has a Gaussian on or behind its surface is enough to spare it."""
    means, sizes, widths = population.params["means"], population.sizes, population.widths
    is_seen_through = torch.zeros_like(sizes, dtype=torch.bool)
    in_doubt, index = torch.ones_like(is_seen_through), BlockIndex()
    for number in range(len(views)):
        view = views[number]
        if len(views) <= _FEW_VIEWS:
            rows = in_doubt.nonzero()[:, 0]
        else:  # Each view of a long capture must cost what it sees.
            planes = frustum(view.world_to_camera, view.intrinsics, *view.sizes.tolist())
            rows = index.in_view(population.params, planes)
            rows = rows[in_doubt[rows]]
        gaps, zooms = _gaps(means[rows], sizes[rows], view, anchors.nearest_around(number))
        in_doubt[rows[gaps < _ON_THE_SURFACE]] = False
        is_seen_through[rows[(gaps > _WELL_IN_FRONT) & (widths[rows] * zooms > _THINNEST)]] = True
    return is_seen_through & in_doubt


def _gaps(means: Tensor, sizes: Tensor, view: Views, nearest: Tensor) -> tuple[Tensor, Tensor]:
    """How far each Gaussian is in front of the matches, or NaN, and the share of the image that a unit there covers.

    One that only reaches into the image is judged at the edge.
    """
    local = torch.addmm(view.world_to_camera[:3, 3], means, view.rotations.T)
    depths = local[:, 2:]
    fractions, zooms = view.to_pixels(local[:, :2] / depths) / view.sizes, view.focal_lengths / view.sizes / depths
    within = fractions.nan_to_num(0.0).clamp(0, 1)
    is_drawn = ((fractions - within).abs() < _DEVIATIONS * sizes[:, None] * zooms).all(-1)
    x, y = (within * len(nearest)).long().clamp(max=len(nearest) - 1).T
    return (nearest[y, x] - depths[:, 0].log()).where(is_drawn, torch.nan), zooms.amax(-1)
