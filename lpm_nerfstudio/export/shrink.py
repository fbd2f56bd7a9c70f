"""Brings a scene within a size, by pruning on contribution and refitting. It sees the training views only."""

import math
from dataclasses import dataclass, replace

import torch
from gsplat.utils import normalized_quat_to_rotmat
from jaxtyping import Float, Int
from torch import Tensor

from lpm_nerfstudio.capture.progress import shown
from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.export.formats import Codec
from lpm_nerfstudio.plugin.posed_images import PosedImages
from lpm_nerfstudio.plugin.refit import Objective, Refit
from lpm_nerfstudio.render.types import Gaussians
from lpm_nerfstudio.schedule import STRIDE

_PRUNINGS = 5
"""Two Gaussians that share a job each look dispensable, so they are weighed again as others go."""
_PRUNING_SHARE = 0.5
"""Of the refit."""
_ROOM_TO_GROW = 0.98
"""A refit changes how well a file compresses."""
_MOST_SKY = 0.2
"""As a share of the Gaussians that fit."""
_TILE_SPACING, _TILED_REACH = 1.7, 2.5
"""In standard deviations: of a tile, and of the Gaussian that is tiled."""


@dataclass(frozen=True)
class Limits:
    bytes: float = math.inf
    gaussians: float = math.inf

    def admit(self, gaussians: Gaussians, codec: Codec) -> bool:
        if len(gaussians) > self.gaussians:
            return False
        return self.bytes == math.inf or len(codec.encode(gaussians)) <= self.bytes


def shrink(gaussians: Gaussians, objective: Objective, codec: Codec, limits: Limits, steps: int) -> Gaussians:
    """The result is within the limits. Gaussians that are within them already are only refitted."""
    refit, aim = Refit(gaussians, objective, codec.scale_range[1]), replace(limits, bytes=_ROOM_TO_GROW * limits.bytes)
    prunings = [int(steps * _PRUNING_SHARE * turn / _PRUNINGS) for turn in range(_PRUNINGS)]
    for step in shown(range(steps), "Refitting", steps):
        if step in prunings and not aim.admit(refit.gaussians, codec):
            ranking, goal = _ranking(refit.gaussians, objective, codec, aim)
            left = 1 + sum(later > step for later in prunings)
            refit.keep(ranking[: round(len(ranking) * (goal / len(ranking)) ** (1 / left))])
        refit.step(step / steps)
    gaussians = refit.gaussians
    if limits.admit(gaussians, codec):
        return gaussians
    ranking, goal = _ranking(gaussians, objective, codec, limits)
    return gaussians[ranking[:goal]]


def contributions(gaussians: Gaussians, images: PosedImages) -> Float[Tensor, " gaussians"]:
    """An estimate of the squared change that removing each would make, summed over every view's unmasked pixels.

    A pixel is linear in any one opacity, so the change is opacity times gradient: the blend weight, times the contrast
    with what lies behind. One backward pass only gives sums over pixels, but the square of a sum with random signs is
    on average the sum of the squares. A quarter of each view's pixels stand for them all.
    """
    random, opacities = torch.Generator(gaussians.means.device).manual_seed(0), gaussians.opacities.clone()
    gaussians, squares = replace(gaussians, opacities=opacities.requires_grad_()), torch.zeros_like(opacities)
    for index in range(len(images)):
        pinhole, (_, mask) = images.pinhole(index).subsampled(index), images.read(index)
        picture = images.draw_from(gaussians, pinhole).colour
        signs = 2 * torch.empty_like(picture).bernoulli_(0.5, generator=random) - 1
        if mask is not None:
            signs *= mask[pinhole.pixels][..., None].to(signs)
        squares += torch.autograd.grad(picture, opacities, signs)[0].square()
    return squares * (STRIDE * opacities.detach()).square()


def tiled(gaussians: Gaussians, max_scale: float, most: int) -> Gaussians | None:
    """Replaces each Gaussian that is larger than `max_scale` by a grid of smaller ones. None if that makes too many."""
    for axis in range(3):
        sizes = gaussians.scales[:, axis] / max_scale
        spreads = (sizes.square() - 1).clamp(min=1e-12).sqrt()
        counts = 1 + (2 * _TILED_REACH * spreads / _TILE_SPACING).clamp(max=most).long()
        if counts.sum() > most:
            return None
        parents = torch.repeat_interleave(counts)
        places = torch.arange(len(parents), device=parents.device) - (counts.cumsum(0) - (counts + 1) / 2)[parents]
        weights = (-((_TILE_SPACING * places / spreads[parents]) ** 2) / 2).exp()
        weights *= (sizes.clamp(min=1) / torch.zeros_like(sizes).index_add_(0, parents, weights))[parents]
        tiles = gaussians[parents]
        directions = normalized_quat_to_rotmat(torch.nn.functional.normalize(tiles.quats, dim=1))[..., axis]
        tiles.means.add_(_TILE_SPACING * max_scale * places[:, None] * directions)
        tiles.scales[:, axis].clamp_(max=max_scale)
        tiles = replace(tiles, opacities=1 - (1 - tiles.opacities) ** weights)
        gaussians = tiles[tiles.opacities > 1 / 255]
    return gaussians


def _ranking(
    gaussians: Gaussians, objective: Objective, codec: Codec, limits: Limits
) -> tuple[Int[Tensor, " gaussians"], int]:
    """The most needed first, and how many of them fit. The sky, which the views mostly miss, stays whole if it can."""
    ranking = contributions(gaussians, objective.images).argsort(descending=True, stable=True)
    goal = _most_that_fit(gaussians[ranking], codec, limits)
    is_sky = objective.run.dome.contains(gaussians.means[ranking])
    if not 0 < is_sky.sum() <= _MOST_SKY * goal:
        return ranking, goal
    ranking = torch.cat([ranking[is_sky], ranking[~is_sky]])
    return ranking, _most_that_fit(gaussians[ranking], codec, limits)


def _most_that_fit(ranked: Gaussians, codec: Codec, limits: Limits) -> int:
    """Size is nearly proportional to count, so this takes a few trials."""
    count = int(min(len(ranked), limits.gaussians))
    while limits.bytes < math.inf and (size := len(codec.encode(ranked[:count]))) > limits.bytes:
        if count == 1:
            raise UserError("Even one Gaussian would make the file too large. Raise --max-megabytes.")
        count = max(1, int(count * limits.bytes / size))
    return count
