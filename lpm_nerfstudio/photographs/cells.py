"""Each photograph and its rendering on a coarse grid, and where other views see the same places."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn import functional

from lpm_nerfstudio.render.types import Rendering
from lpm_nerfstudio.views import Views

GRID = 40
NEAREST, _NEIGHBOURS = 2, 8
_SAME_DEPTH = 0.15  # a larger relative difference means that something hides the place


@dataclass(frozen=True)
class Comparison:
    """A training view: its photograph, and the scene as it is drawn now."""

    photograph: Float[Tensor, "height width 3"]
    rendered: Float[Tensor, "height width 3"]
    depth: Float[Tensor, "height width 1"]
    usable: Float[Tensor, "height width 1"]
    """1 where the scene is opaque and the photograph neither masked nor transparent, falling to 0 elsewhere."""

    @staticmethod
    def of(photograph: Tensor, mask: Tensor | None, rendering: Rendering) -> "Comparison":
        """From an RGB or RGBA photograph."""
        assert rendering.depth is not None
        usable = rendering.alpha if mask is None else rendering.alpha * mask
        if photograph.shape[-1] == 4:
            photograph, usable = photograph[..., :3], usable * (photograph[..., 3:] > 0.99)
        return Comparison(photograph, rendering.colour, rendering.depth, usable)

    def pooled(self) -> Float[Tensor, "grid grid 8"]:
        parts = self.photograph * self.usable, self.rendered * self.usable, self.depth * self.usable, self.usable
        rows, columns = (_averaging(side, self.depth.device) for side in self.depth.shape[:2])
        return columns @ torch.cat([(rows @ part.flatten(1)).view(GRID, *part.shape[1:]) for part in parts], dim=-1)


def _averaging(pixels: int, device: torch.device) -> Float[Tensor, "grid pixels"]:
    """Each pixel's share in each cell along a side. Two products with these are quicker than torch's pooling."""
    edges = torch.linspace(0, pixels, GRID + 1, device=device)[:, None] - torch.arange(pixels, device=device)
    return edges.clamp(0, 1).diff(dim=0) * (GRID / pixels)


@dataclass(frozen=True)
class Cells:
    """Every view's `Comparison`, averaged over each cell's usable pixels."""

    photographs: Float[Tensor, "views cells 3"]
    renderings: Float[Tensor, "views cells 3"]
    depths: Float[Tensor, "views cells"]
    usable: Bool[Tensor, "views cells"]

    @staticmethod
    def of(pooled: list[Float[Tensor, "grid grid 8"]]) -> "Cells":
        values = torch.stack(pooled).flatten(1, 2)
        values[..., :7] /= values[..., 7:]
        values.nan_to_num_(0, 0, 0)
        return Cells(values[..., :3], values[..., 3:6], values[..., 6], (values[..., 7] > 0.8) & (values[..., 6] > 0))


def cell_centres(device: torch.device) -> Float[Tensor, "cells 2"]:
    """As fractions of the width and height."""
    steps = (torch.arange(GRID, device=device) + 0.5) / GRID
    return torch.cartesian_prod(steps, steps).flip(-1)


def squared_radii(fractions: Float[Tensor, "*points 2"], sizes: Int[Tensor, "*points 2"]) -> Float[Tensor, "*points"]:
    """From the middle of the image, where a corner is 1."""
    return ((2 * fractions - 1) * sizes).square().sum(-1) / sizes.square().sum(-1)


@dataclass(frozen=True)
class Sightings:
    """Where the neighbours of some views see the places in those views' cells."""

    views: Int[Tensor, " batch"]
    neighbours: Int[Tensor, "batch neighbours"]
    fractions: Float[Tensor, "batch neighbours cells 2"]
    seen: Bool[Tensor, "batch neighbours cells"]

    @staticmethod
    def of(batch: Tensor, neighbours: Tensor, views: Views, cells: Cells) -> "Sightings":
        own, others = views[batch], views[neighbours]
        pixels = cell_centres(batch.device) * own.sizes[:, None]
        rays = functional.pad(pixels, (0, 1), value=1.0) @ own.intrinsics.inverse().mT
        places = (rays * cells.depths[batch, :, None]) @ own.rotations + own.centres[:, None]
        projections = others.intrinsics @ others.world_to_camera[..., :3, :]
        projected = functional.pad(places, (0, 1), value=1.0)[:, None] @ projections.mT
        depths = projected[..., 2]
        fractions = projected[..., :2] / (depths[..., None].clamp(min=1e-6) * others.sizes[..., None, :])
        theirs = _sampled(cells.depths[neighbours].where(cells.usable[neighbours], 0)[..., None], fractions)[..., 0]
        return Sightings(batch, neighbours, fractions, (theirs - depths).abs() < _SAME_DEPTH * depths)

    def sample(self, values: Float[Tensor, "views cells channels"]) -> Float[Tensor, "batch neighbours cells channels"]:
        return _sampled(values[self.neighbours], self.fractions)


def _sampled(values: Float[Tensor, "batch neighbours cells channels"], fractions: Tensor) -> Tensor:
    grids = values.flatten(0, 1).mT.unflatten(-1, (GRID, GRID))
    found = functional.grid_sample(grids, 2 * fractions.flatten(0, 1)[:, None] - 1, align_corners=False)
    return found[:, :, 0].mT.unflatten(0, values.shape[:2])


def viewpoints(views: Views, depth: float) -> Float[Tensor, "views 6"]:
    """Near to each other for cameras that stand close together and look the same way."""
    return torch.cat([views.centres, views.centres + depth * views.rotations[:, 2]], dim=-1).cpu()


def neighbours_of(views: Views, depth: float) -> Int[Tensor, "views neighbours"]:
    """The nearest first. In a large capture they then skip views, as a passer-by hardly moves between two frames."""
    stride = min(max(len(views) // 60, 1), 3)
    ranks = [*range(2, 2 + NEAREST), *range(1 + NEAREST + stride, len(views) + 1, stride)]
    places = viewpoints(views, depth)
    nearest = KDTree(places).query(places, k=ranks[: min(_NEIGHBOURS, len(views) - 1)])[1]
    return torch.from_numpy(nearest).to(views.sizes.device)
