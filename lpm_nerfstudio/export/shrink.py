"""Brings a scene within a size, by pruning on contribution and refitting. It sees the training views only."""

import math
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lpm_nerfstudio.capture.progress import shown
from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.export.formats import Codec
from lpm_nerfstudio.export.refit import Objective, Refit
from lpm_nerfstudio.export.splats import Splats
from lpm_nerfstudio.plugin.posed_images import PosedImages

_PRUNINGS = 5
"""Two Gaussians that share a job each look dispensable, so they are weighed again as others go."""
_PRUNING_SHARE = 0.5
"""Of the refit."""
_ROOM_TO_GROW = 0.98
"""A refit changes how well a file compresses."""


@dataclass(frozen=True)
class Limits:
    bytes: float = math.inf
    gaussians: float = math.inf

    def admit(self, splats: Splats, codec: Codec) -> bool:
        return len(splats) <= self.gaussians and (self.bytes == math.inf or len(codec.encode(splats)) <= self.bytes)


def shrink(splats: Splats, objective: Objective, codec: Codec, limits: Limits, steps: int) -> Splats:
    """The result is within the limits."""
    refit, aim = Refit(splats, objective), Limits(_ROOM_TO_GROW * limits.bytes, limits.gaussians)
    prunings = [int(steps * _PRUNING_SHARE * turn / _PRUNINGS) for turn in range(_PRUNINGS)]
    for step in shown(range(steps), "Pruning and refitting", steps):
        if step in prunings:
            ranking = _ranking(refit.splats, objective.images)
            goal = _most_that_fit(refit.splats[ranking], codec, aim)
            left = 1 + sum(later > step for later in prunings)
            refit.keep(ranking[: round(len(ranking) * (goal / len(ranking)) ** (1 / left))])
        refit.step(step / steps)
    splats = refit.splats
    if limits.admit(splats, codec):
        return splats
    ranked = splats[_ranking(splats, objective.images)]
    return ranked[: _most_that_fit(ranked, codec, limits)]


def contributions(splats: Splats, images: PosedImages) -> Float[Tensor, " gaussians"]:
    """An estimate of the squared change that removing each would make, summed over every view's unmasked pixels.

    A pixel is linear in any one opacity, so the change is opacity times gradient: the blend weight, times the contrast
    with what lies behind. One backward pass only gives sums over pixels, but the square of a sum with random signs is
    on average the sum of the squares.
    """
    gaussians, random = splats.activated(), torch.Generator(splats.means.device).manual_seed(0)
    opacities = gaussians.opacities.requires_grad_()
    squares = torch.zeros_like(opacities)
    for index in range(len(images)):
        picture = images.draw(gaussians, index).colour
        signs = 2 * torch.empty_like(picture).bernoulli_(0.5, generator=random) - 1
        squares += torch.autograd.grad(picture, opacities, signs * images.photograph(index)[1])[0].square()
    return squares * opacities.detach().square()


def _ranking(splats: Splats, images: PosedImages) -> Int[Tensor, " gaussians"]:
    return contributions(splats, images).argsort(descending=True, stable=True)


def _most_that_fit(ranked: Splats, codec: Codec, limits: Limits) -> int:
    """Size is nearly proportional to count, so this takes a few trials."""
    count = int(min(len(ranked), limits.gaussians))
    while limits.bytes < math.inf and (size := len(codec.encode(ranked[:count]))) > limits.bytes:
        if count == 1:
            raise UserError(f"A file of one Gaussian takes {size / 1e6:.6f} MB. Raise --max-megabytes.")
        count = max(1, int(count * limits.bytes / size))
    return count
