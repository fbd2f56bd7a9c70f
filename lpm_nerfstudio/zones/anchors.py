"""Holds the rendered depth to the matches.

Colour alone cannot tell a wall from a veil with something behind it, or from haze in front. A match can.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from lpm_nerfstudio.matching.geometry import triangulated_depths
from lpm_nerfstudio.views import Matches, Views

_GRID = 40
_AT_ONCE = 2**18  # matches
_TOLERANCE = 0.01  # in the log of depth
_FURTHEST_PULL = 0.3  # beyond it, the cell is on an outline: pulling the sky forward would make floaters of it


@dataclass(frozen=True)
class Anchors:
    """In each cell of each view, the range of log depth that its matches allow: any, where there are none."""

    nearest: Float[Tensor, "views grid grid"]
    furthest: Float[Tensor, "views grid grid"]

    @staticmethod
    def of(matches: Matches, views: Views) -> "Anchors":
        nearest = matches.points.new_full((len(views) * _GRID**2,), torch.inf)
        furthest = -nearest
        for view_ids, points in zip(matches.views.split(_AT_ONCE), matches.points.split(_AT_ONCE), strict=True):
            pairs = views[view_ids]
            depths = triangulated_depths(pairs, points).log().flatten()
            x, y = (pairs.to_pixels(points) / pairs.sizes * _GRID).long().clamp(0, _GRID - 1).unbind(-1)
            cells = ((view_ids * _GRID + y) * _GRID + x).flatten()
            nearest.scatter_reduce_(0, cells, depths - _TOLERANCE, "amin")
            furthest.scatter_reduce_(0, cells, depths + _TOLERANCE, "amax")
        bounds = (bound.where(nearest <= furthest, -bound).view(-1, _GRID, _GRID) for bound in (nearest, furthest))
        return Anchors(*bounds)

    def nearest_around(self, view: int, fractions: Float[Tensor, "places 2"]) -> tuple[Tensor, Tensor]:
        """The nearest log depth in each place's cell and its neighbours, or NaN, and whether that cell has a match."""
        x, y = (fractions * _GRID).long().clamp(max=_GRID - 1).T
        nearest = self.nearest[view].nan_to_num(neginf=torch.inf)
        around = -functional.max_pool2d(-nearest[None], 3, 1, 1)[0]
        return around.nan_to_num(posinf=torch.nan)[y, x], nearest[y, x].isfinite()

    def loss(
        self, view: int, depth: Float[Tensor, "height width 1"], alpha: Float[Tensor, "height width 1"]
    ) -> Float[Tensor, ""]:
        """How far the cells' depths lie outside their ranges, on average."""
        cover = alpha.detach()
        weighted, weight = (functional.adaptive_avg_pool2d(x[None, ..., 0], _GRID)[0] for x in (depth * cover, cover))
        rendered = (weighted / weight.clamp(min=1e-6)).clamp(min=1e-6).log()
        allowed = rendered.detach().clamp(self.nearest[view], self.furthest[view])
        return ((rendered - allowed).abs().clamp(max=_FURTHEST_PULL) * weight).mean()
