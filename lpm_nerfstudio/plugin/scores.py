"""How close a rendering is to its photograph."""

import math
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from lpm_nerfstudio.render.loss import Image, ssim


def psnr(rendered: Image, photograph: Image) -> Tensor:
    return -10 * torch.nn.functional.mse_loss(rendered, photograph).log10()


def gain_fitted(rendered: Image, photograph: Image) -> Image:
    """With the one gain in each channel that brings it closest to the photograph."""
    gains = (rendered * photograph).sum((0, 1)) / rendered.square().sum((0, 1)).clamp(min=1e-12)
    return (rendered * gains).clamp(0, 1)


@torch.no_grad()
def image_scores(rendered: Image, photograph: Image, mask: Tensor | None = None) -> dict[str, float]:
    """Scores over the unmasked pixels, with Splatfacto's LPIPS if torch has already downloaded AlexNet."""
    shown = 1.0
    if mask is not None:
        rendered, photograph, shown = rendered * mask, photograph * mask, max(float(mask.mean()), 1e-9)
    scores = {
        "psnr": float(psnr(rendered, photograph)) + 10 * math.log10(shown),
        "ssim": 1 - (1 - float(ssim(rendered, photograph))) / shown,
        "gain_fitted_psnr": float(psnr(gain_fitted(rendered, photograph), photograph)) + 10 * math.log10(shown),
    }
    if (lpips := _lpips(rendered.device)) is not None:
        scores["lpips"] = float(lpips(photograph.permute(2, 0, 1)[None], rendered.permute(2, 0, 1)[None]))
    return scores


def lpips_weights(network: str) -> tuple[str, Path]:
    """Where torch downloads "alex" or "vgg" from, and where it keeps it."""
    from torchvision.models import AlexNet_Weights, VGG16_Weights

    url = {"alex": AlexNet_Weights, "vgg": VGG16_Weights}[network].IMAGENET1K_V1.url
    return url, Path(torch.hub.get_dir(), "checkpoints", Path(url).name)


@cache
def _lpips(device: torch.device) -> torch.nn.Module | None:
    if not lpips_weights("alex")[1].exists():
        return None
    from torchmetrics.image.lpip import LearnedPerceptualImagePatchSimilarity

    return LearnedPerceptualImagePatchSimilarity(normalize=True).to(device)
