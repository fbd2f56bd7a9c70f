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
    It may also hold `rows`, if only those Gaussians were given to the rasteriser.
    """
    radii, width, height = info["radii"], info["width"], info["height"]
    x, y = (info["means2d"].absgrad if absolute else info["means2d"].grad).unbind(-1)
    gradients = torch.hypot(x * (width / height), y)
    for name in "gradient_factors", "view_weights":
        if name in info:
            gradients *= info[name]
    weights = info["view_weights"] if "view_weights" in info else radii.clamp(max=1)
    sums, counts, scale = _running(state, "grad2d", x, count), _running(state, "count", x, count), height / 2
    largest = _running(state, "radii", x, count) if "radii" in state else None
    # gsplat's packed form has a row for each Gaussian in each view that shows it.
    if (rows := info["gaussian_ids"] if radii.dim() == 1 else info.get("rows")) is not None:
        sums.index_add_(0, rows, gradients.flatten(), alpha=scale * info["n_cameras"])
        counts.index_add_(0, rows, weights.flatten().to(counts))
        if largest is not None:
            largest.scatter_reduce_(0, rows, radii.flatten() / max(width, height), "amax")
        return
    for view in range(len(radii)):
        sums.add_(gradients[view], alpha=scale * len(radii))
        counts.add_(weights[view])
        if largest is not None:
            torch.maximum(largest, radii[view] / max(width, height), out=largest)


def add_saliency(state: State, info: dict, opacity_logits: Tensor, count: int) -> None:
    """Sums the squared gradient of log opacity, and counts the views that draw each Gaussian.

    An L1 loss gives each pixel a gradient of one size and either sign. So this estimates the squared change in the
    pictures if the Gaussian were removed, from a gradient that training computes anyway.
    """
    d_logits = info.get("opacity_gradient", opacity_logits.grad)
    assert d_logits is not None, "Call step_pre_backward before the backward pass."
    gradient = (d_logits * (1 + opacity_logits.clamp(max=14).exp())).flatten()
    for name, values in {"saliency": gradient.square(), "visits": gradient.sign().abs_()}.items():
        sums = _running(state, name, gradient, count)
        if (rows := info.get("rows")) is None:
            sums.add_(values)
        else:
            sums.index_add_(0, rows, values)


def contributions(state: State) -> Tensor:
    """Saliency for each view that draws a Gaussian. One typical view is added, since a few are weak evidence."""
    saliency, visits = state["saliency"], state["visits"] + 1
    return (saliency + (saliency / visits).median()) / visits


def forget_contributions(state: State, passes: float) -> None:
    """Keeps a memory of about one pass over the views."""
    for name in "saliency", "visits":
        state[name] *= 0.25**passes
