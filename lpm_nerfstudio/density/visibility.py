"""Finds the Gaussians that a view may show, in a time that hardly depends on how many others there are."""

import math
import weakref

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lpm_nerfstudio.density.population import Population
from lpm_nerfstudio.hosts.host import Params
from lpm_nerfstudio.views import Views

MANY_VIEWS = 300
"""Beyond this, a pass over all the views is quicker with a `BlockIndex`."""
_BLOCK = 128  # Gaussians that lie together in memory and share one bounding box
_MARGIN = 0.15  # of the image's size: the rasteriser takes its Jacobians no further out
_PADDING = 4.0  # pixels, for the blur and for what a host's filter adds
_BITS = 21
_SAMPLED_VIEWS = 64


def share_in_view(views: Views, depth: float) -> float:
    """The share of the views that see a typical place, which lies that far in front of one of them."""
    sampled = views[:: math.ceil(len(views) / _SAMPLED_VIEWS)]
    places = views.to_camera((sampled.centres + depth * sampled.rotations[:, 2])[:, None])
    pixels = views.to_pixels(places[..., :2] / places[..., 2:])
    return float((((pixels > 0) & (pixels < views.sizes)).all(-1) & (places[..., 2] > 0)).float().mean())


def sort_by_position(population: Population) -> None:
    """A view then reads and writes memory in long runs, and blocks of Gaussians have small bounding boxes."""
    if len(population):
        population.reorder(morton_order(population.params["means"]))
    population.state["is_sorted"] = True


def morton_order(means: Float[Tensor, "gaussians 3"]) -> Int[Tensor, " gaussians"]:
    """An order in which neighbours in space are mostly neighbours in memory."""
    means = means.nan_to_num(0, 0, 0)
    means = means - means.amin(0)
    cells = (means * (2**_BITS / means.max().clamp(min=1e-30))).long().clamp_(0, 2**_BITS - 1)
    for width in 16, 8, 4, 2, 1:  # Spreads the bits until each has two zeros above it.
        mask = sum(1 << 3 * (bit - bit % width) + bit % width for bit in range(_BITS))
        cells = (cells | cells << 2 * width) & mask
    return (cells[:, 0] | cells[:, 1] << 1 | cells[:, 2] << 2).sort(stable=True).indices


def frustum(
    world_to_camera: Float[Tensor, "4 4"], intrinsics: Float[Tensor, "3 3"], width: int, height: int
) -> Float[Tensor, "5 5"]:
    """Five planes. A Gaussian can be drawn only if (x, y, z, 1, longest axis) has a positive product with each."""
    across, down, ahead = intrinsics @ world_to_camera[:3]  # a pixel's x and y times its depth, and that depth
    sides = [across, width * ahead - across, down, height * ahead - down]
    (fx, _, cx), (_, fy, cy), _ = intrinsics
    widest = (cx.maximum(width - cx) + _MARGIN * width).hypot(cy.maximum(height - cy) + _MARGIN * height)
    reach = 3 * fx.maximum(fy).hypot(widest)
    planes = torch.stack([*(side + _PADDING * ahead for side in sides), ahead])
    return torch.cat([planes, torch.stack([reach] * 4 + [torch.zeros_like(reach)])[:, None]], dim=1)


def in_frustum(
    means: Float[Tensor, "gaussians 3"], log_scales: Float[Tensor, "gaussians 3"], planes: Float[Tensor, "5 5"]
) -> Tensor:
    """One mark for each Gaussian. Plain products round alike wherever a row lies, which a matrix product may not."""
    (x, y, z), planes = means.T.contiguous(), planes.T[..., None]
    longest = log_scales.T.contiguous().amax(0).exp()
    return (planes[0] * x + planes[1] * y + planes[2] * z + planes[3] + planes[4] * longest).amin(0) > 0


class BlockIndex:
    """Bounding boxes of blocks of Gaussians, which are tight if the Gaussians are in `morton_order`.

    While the parameters are the same tensors, only the Gaussians that it last returned may move or grow.
    """

    def __init__(self) -> None:
        self._means: weakref.ref[Tensor] | None = None

    @torch.no_grad()
    def in_view(self, params: Params, planes: Float[Tensor, "5 5"]) -> Int[Tensor, " chosen"]:
        """Exactly those that `in_frustum` marks, in order. If there are none it gives the first, to draw something."""
        means, scales = params["means"], params["scales"]
        if self._means is None or self._means() is not means:
            self._means = weakref.ref(means)
            self._stale = torch.arange(math.ceil(len(means) / _BLOCK), device=means.device)
            self._boxes = means.new_empty(len(self._stale), 7)
        members = _members(self._stale).clamp_(max=len(means) - 1)
        centres = means.index_select(0, members).view(-1, _BLOCK, 3).mT.contiguous()
        longest = scales.index_select(0, members).view(-1, 3 * _BLOCK).amax(1, keepdim=True).exp()
        self._boxes[self._stale] = torch.cat([centres.amin(2), centres.amax(2), longest * 1.01], dim=1)

        normals = planes[:, :3]
        furthest = torch.cat([normals.clamp(max=0), normals.clamp(min=0), planes[:, 4:]], dim=1)
        slack = 1e-5 * planes[:, 3:4].abs()  # for rounding
        is_outside = torch.addmm(planes[:, 3:4] + slack, furthest, self._boxes.T).amin(0) < 0  # never if NaN
        self._stale = is_outside.logical_not_().nonzero()[:, 0]
        members = _members(self._stale)
        members = members[members < len(means)]
        chosen = members[in_frustum(means.index_select(0, members), scales.index_select(0, members), planes)]
        if not len(chosen):
            self._stale = chosen = chosen.new_zeros(1)
        return chosen


def _members(blocks: Int[Tensor, " blocks"]) -> Tensor:
    return (blocks[:, None] * _BLOCK + torch.arange(_BLOCK, device=blocks.device)).flatten()
