"""Keeps Gaussians tame where the photographs say little."""

import math

import torch
from jaxtyping import Float
from torch import Tensor

from lpm_nerfstudio.density.population import State
from lpm_nerfstudio.hosts.host import Params

_CHECKED = 4096
_PENALISED_STEPS = 48


@torch.no_grad()
def limit_angular_size(params: Params, cameras: Float[Tensor, "views 3"], most: float, turn: int = 0) -> None:
    """Shrinks Gaussians to `most` times their distance from the nearest camera: the largest, and the rest in turn.

    Projection is linearised about a Gaussian's centre. A larger one that lies beside a new viewpoint, out of its sight,
    is smeared over the whole picture as haze.
    """
    scales, turns = params["scales"], len(params["scales"]) // _CHECKED + 1
    largest = scales.amax(-1).topk(min(_CHECKED, len(scales)), sorted=False).indices
    for chosen in largest, slice(turn % turns, None, turns):
        distances = torch.cdist(params["means"][chosen], cameras).amin(1, keepdim=True)
        scales[chosen] = scales[chosen].minimum(distances.clamp(min=1e-6).log() + math.log(most))


def penalised_while_in_use(gradient: Float[Tensor, " gaussians"], state: State, weight: float) -> Tensor:
    """Adds a penalty's gradient to that of the opacities, for the Gaussians that a recent view has drawn.

    Adam takes full steps on any lone gradient, so in a large capture a plain penalty would erase whatever waits long
    for its next view.
    """
    idle = state.get("idle", _PENALISED_STEPS) + 1
    state["idle"] = idle = (gradient == 0) * idle
    return gradient + (idle < _PENALISED_STEPS) * (weight / max(len(gradient), 1))


def long_unused(state: State, views: int) -> Tensor | bool:
    """The Gaussians that no view has drawn in two passes over them all. They would show only from new viewpoints."""
    return state.get("idle", 0) > 2 * views + _PENALISED_STEPS


@torch.no_grad()
def decay_harmonics(params: Params, amount: float) -> None:
    """Adam takes full steps in the directions that no view constrains. This takes them back."""
    params["features_rest"].mul_(math.exp(-amount))
