"""Keeps Gaussians tame where the photographs say little."""

import math

import torch
from jaxtyping import Float
from torch import Tensor

from lpm_nerfstudio.density.operations import colour_features
from lpm_nerfstudio.hosts.host import Params
from lpm_nerfstudio.view_order import GOLDEN

_CHECKED, _CAMERAS_IN_A_TURN = 4096, 8


@torch.no_grad()
def limit_angular_size(params: Params, cameras: Float[Tensor, "views 3"], most: float, turn: int = 0) -> None:
    """Shrinks Gaussians to `most` times their distance from the nearest camera.

    Projection is linearised about a Gaussian's centre. A larger one that lies beside a new viewpoint, out of its sight,
    is smeared over the whole picture as haze.

    A turn checks only the largest, and those that look largest from a few cameras, which change from turn to turn.
    """
    scales, stride = params["scales"], math.ceil(len(cameras) / _CAMERAS_IN_A_TURN)
    sizes, few = scales.amax(-1), cameras[int(turn * GOLDEN % 1 * stride) :: stride]
    for scores in sizes, sizes - torch.cdist(few, params["means"]).amin(0).log():
        chosen = scores.topk(min(_CHECKED, len(scales)), sorted=False).indices
        distances = torch.cdist(params["means"][chosen], cameras).amin(1, keepdim=True)
        scales[chosen] = scales[chosen].minimum(distances.clamp(min=1e-6).log() + math.log(most))


def penalised_where_drawn(gradient: Float[Tensor, " gaussians"], weight: float) -> Tensor:
    """Adds to the opacities' gradient that of their mean over the Gaussians that this view draws.

    A Gaussian pays once for each view that can defend it, so what few of many views see is not erased.
    """
    drawn = gradient.sign().abs_()
    return gradient.addcmul(drawn, weight / drawn.sum().clamp(min=1))


def with_dropout(opacities: Float[Tensor, " gaussians"], share: float) -> Tensor:
    """Hides a random share, and strengthens the rest (Park et al., DropGaussian).

    Gaussians at wrong depths can fit a few views by cancelling each other's errors. This breaks such pacts up.
    """
    kept = torch.empty_like(opacities).bernoulli_(1 - share).div_(1 - share)
    return (opacities * kept).clamp(max=1)


@torch.no_grad()
def decay_harmonics(params: Params, amount: float) -> None:
    """Adam takes full steps in the directions that no view constrains. This takes them back."""
    params["features_rest"].mul_(math.exp(-amount))


@torch.no_grad()
def limit_colours(params: Params) -> None:
    """To black and white. At the edge of what was photographed, a brighter Gaussian glows when it is seen whole."""
    black, white = colour_features(torch.tensor([0.0, 1.0]), has_harmonics=True).tolist()
    params["features_dc"].clamp_(black, white)
