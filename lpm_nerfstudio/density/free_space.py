"""Finds floaters: Gaussians that the matches see through, and that no view's matches account for.

It needs no error to show them. A floater that only reaches into the edge of a photograph may fit it perfectly.
"""

import torch
from torch import Tensor

from lpm_nerfstudio.density.population import Marked, Population, indices
from lpm_nerfstudio.density.visibility import MANY_VIEWS, BlockIndex, frustum
from lpm_nerfstudio.view_order import spread_passes
from lpm_nerfstudio.views import Views
from lpm_nerfstudio.zones.anchors import Anchors

_WELL_IN_FRONT, _ON_THE_SURFACE = 0.3, 0.15  # in the log of depth
_WITNESSES = 2
_DEVIATIONS = 3
_THINNEST = 1 / 256  # of the image. A match can be seen past anything thinner, such as a twig or a wire.


@torch.no_grad()
def floaters(population: Population, anchors: Anchors, views: Views) -> Marked:
    """Those that two views see through, or that one does and no view has in its frame.

    One view that has a Gaussian on or behind its surface is enough to spare it.
    """
    means, sizes, widths = population.params["means"], population.sizes, population.widths
    witnesses, index = torch.zeros_like(sizes, dtype=torch.long), BlockIndex()
    in_doubt, is_framed = torch.ones_like(sizes, dtype=torch.bool), torch.zeros_like(sizes, dtype=torch.bool)
    rows = indices(in_doubt)
    for number in next(spread_passes(views, seed=0)):  # In this order the first few views spare most Gaussians.
        view = views[number]
        if len(views) > MANY_VIEWS:  # Each view of a long capture must cost what it sees.
            planes = frustum(view.world_to_camera, view.intrinsics, *view.sizes.tolist())
            rows = index.in_view(population.params, planes)
        rows = rows.masked_select(in_doubt.index_select(0, rows))
        fractions, depths, zooms = _projected(means.index_select(0, rows), view)
        within = fractions.nan_to_num(0.0).clamp_(0, 1)  # What only reaches into the frame is judged at its edge.
        drawn = indices(((fractions - within).abs_() < _DEVIATIONS * sizes.index_select(0, rows) * zooms).all(0))
        chosen, within = rows[drawn], within[:, drawn]
        in_frame = (fractions[:, drawn] == within).all(0)
        nearest, is_matched = anchors.nearest_around(number, within.T)
        gaps = nearest - depths[drawn].log()
        is_wide = widths[chosen] * zooms[:, drawn].amax(0) > _THINNEST
        # A blank object hides the matches behind it, so those beside it say nothing against it.
        witnesses[chosen] += (gaps > _WELL_IN_FRONT) & is_wide & (is_matched | ~in_frame)
        is_framed[chosen] |= in_frame
        in_doubt[chosen] = ~(gaps < _ON_THE_SURFACE)
    return in_doubt & (witnesses >= torch.where(is_framed, _WITNESSES, 1))


def _projected(means: Tensor, view: Views) -> tuple[Tensor, Tensor, Tensor]:
    """Places from 0 to 1 across the image, depths, and the share of each side that a unit of length there covers.

    Places and shares have a row for each side, since torch is slow on rows of two numbers.
    """
    projection, sides = view.intrinsics @ view.world_to_camera[:3], view.sizes[:, None]
    projected = torch.addmm(projection[:, 3:], projection[:, :3], means.T)
    return projected[:2] / (sides * projected[2]), projected[2], view.focal_lengths[:, None] / sides / projected[2]
