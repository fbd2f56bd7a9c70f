"""What is gathered for each Gaussian on every step. Nothing here reads from the device."""

import torch
from torch import Tensor

from lpm_nerfstudio.density.population import State


def _running(state: State, name: str, like: Tensor, count: int) -> Tensor:
    if state.get(name) is None:
        state[name] = like.new_zeros(count)
    return state[name]


def add_screen_statistics(state: State, info: dict, absolute: bool, count: int) -> None:
    """gsplat's, without the masked indexing that costs a copy and, on a GPU, a wait.

    For each Gaussian, `info` may hold `view_weights`, which weigh this view in its mean, and `gradient_factors`.
    """
    radii, width, height = info["radii"], info["width"], info["height"]
    x, y = (info["means2d"].absgrad if absolute else info["means2d"].grad).unbind(-1)
    gradients = torch.hypot(x * (width / height), y)
    for name in "gradient_factors", "view_weights":
        if name in info:
            gradients *= info[name]
    weights = info["view_weights"] if "view_weights" in info else radii.clamp(max=1)
    sums, counts, scale = _running(state, "grad2d", x, count), _running(state, "count", x, count), height / 2
    if radii.dim() == 1:  # gsplat's packed form, with a row for each Gaussian in each view that shows it
        sums.index_add_(0, info["gaussian_ids"], gradients, alpha=scale * info["n_cameras"])
        counts.index_add_(0, info["gaussian_ids"], weights.to(counts))
        radii = radii.new_zeros(count).scatter_reduce_(0, info["gaussian_ids"], radii, "amax")[None]
    else:
        for view in range(len(radii)):
            sums.add_(gradients[view], alpha=scale * len(radii))
            counts.add_(weights[view])
    if "radii" in state:
        for view_radii in radii:
            torch.maximum(_running(state, "radii", x, count), view_radii / max(width, height), out=state["radii"])


def add_saliency(state: State, opacity_logits: Tensor, d_logits: Tensor | None) -> None:
    """Sums the squared gradient of log opacity.

    An L1 loss gives each pixel a gradient of one size and either sign. So this estimates the squared change in the
    pictures if the Gaussian were removed, from a gradient that training computes anyway.
    """
    assert d_logits is not None, "Call step_pre_backward before the backward pass."
    gradient = (d_logits * (1 + opacity_logits.clamp(max=14).exp())).flatten()
    _running(state, "saliency", gradient, len(gradient)).addcmul_(gradient, gradient)
