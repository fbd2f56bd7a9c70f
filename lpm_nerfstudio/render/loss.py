"""Splatfacto's photometric loss, with an optional Huber term."""

from collections.abc import Callable
from functools import cache
from importlib.util import find_spec

import pytorch_msssim
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

WINDOW = 11
SIGMA = 1.5
"""SSIM's Gaussian window, which is only placed where it fits inside the image."""
LARGE_ERROR = 0.1
"""Where the Huber term turns linear. A larger error may be a passer-by, and pulls no harder."""
TOLERANCE = 1e-3

Image = Float[Tensor, "height width 3"]
Loss = Callable[[Image, Image, float, float], Float[Tensor, ""]]


def photometric_loss(
    rendered: Image, photograph: Image, ssim_weight: float, huber_weight: float = 0.0
) -> Float[Tensor, ""]:
    """(1 - ssim_weight) L1 + ssim_weight (1 - SSIM) + huber_weight Huber, differentiable in `rendered`."""
    if min(rendered.shape[:2]) >= WINDOW and (fused := fused_loss(rendered.device)):
        return fused(rendered, photograph, ssim_weight, huber_weight)
    return unfused_loss(rendered, photograph, ssim_weight, huber_weight)


def unfused_loss(
    rendered: Image, photograph: Image, ssim_weight: float, huber_weight: float = 0.0
) -> Float[Tensor, ""]:
    l1 = (rendered - photograph).abs().mean()
    huber = huber_weight * smooth_l1_loss(rendered, photograph, beta=LARGE_ERROR) if huber_weight else 0
    if min(rendered.shape[:2]) == 1:  # a line of pixels has no structure
        return l1 + huber
    # With the channels last, the filters would go to cuDNN, which may round to TF32: too coarse for variances.
    planes = (image.permute(2, 0, 1)[None].contiguous() for image in (rendered, photograph))
    window = min(WINDOW, (min(rendered.shape[:2]) - 1) // 2 * 2 + 1)  # the largest odd size that fits
    similarity = pytorch_msssim.ssim(*planes, data_range=1.0, win=taps(window, rendered.device))
    return (1 - ssim_weight) * l1 + ssim_weight * (1 - similarity) + huber


def loss_shares(height: int, width: int, ssim_weight: float, huber_weight: float) -> tuple[float, float, float]:
    """For the fused kernels: the weights of one value's L1, one window's SSIM and one value's Huber loss."""
    values, windows = 3 * height * width, 3 * (height - WINDOW + 1) * (width - WINDOW + 1)
    return (1 - ssim_weight) / values, ssim_weight / windows, huber_weight / values


@cache
def taps(window: int, device: torch.device) -> Float[Tensor, "3 1 1 window"]:
    """Left to itself, the library copies them to the device on every call, and so waits for it."""
    offsets = torch.arange(window, device=device) - window // 2
    return (-offsets.square() / (2 * SIGMA**2)).softmax(0).repeat(3, 1, 1, 1)


@cache
def fused_loss(device: torch.device) -> Loss | None:
    """Triton needs a C compiler and a recent card, so its kernel is tried on a small image first."""
    if device.type == "cpu":
        from lpm_nerfstudio.render.cpu.loss import FusedLoss

        return FusedLoss.apply
    if find_spec("triton") is None:
        return None
    try:
        from lpm_nerfstudio.render.triton_loss import TritonLoss

        if not (difference := disagreement(TritonLoss.apply, 50, 100, device)) < TOLERANCE:
            raise ValueError(f"its result is off by {difference:.1e}")
    except Exception as error:  # Each stage of Triton's build has errors of its own.
        print(f"The loss is computed by torch, which is slower, because Triton failed: {error!r:.200}")
        return None
    return TritonLoss.apply


@torch.enable_grad()
def disagreement(fused: Loss, height: int, width: int, device: torch.device) -> float:
    """With torch's loss or its gradient on a CPU, as a share of the largest value, for a random pair of images."""
    photograph, noise = torch.rand(2, height, width, 3, generator=torch.Generator().manual_seed(0))
    rendered = (photograph + 0.4 * noise - 0.2).clamp(0, 1)

    def outcome(function: Loss, place: torch.device | str) -> tuple[Tensor, ...]:
        image = rendered.to(place).detach().requires_grad_()
        loss = function(image, photograph.to(place), 0.2, 0.5)
        return loss.detach(), *torch.autograd.grad(loss, image)

    pairs = zip(outcome(fused, device), outcome(unfused_loss, "cpu"), strict=True)
    return float(torch.stack([(one.cpu() - other).abs().max() / other.abs().max() for one, other in pairs]).max())


def ssim(rendered: Image, photograph: Image) -> Float[Tensor, ""]:
    return 1 - photometric_loss(rendered, photograph, ssim_weight=1.0)
