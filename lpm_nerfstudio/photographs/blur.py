"""Shake and defocus, as a straight streak and a Gaussian. Lengths are shares of the image's longer side."""

import math
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from scipy.fft import next_fast_len
from torch import Tensor
from torch.nn import functional

from lpm_nerfstudio.photographs.cells import Comparison
from lpm_nerfstudio.photographs.passers_by import kept_pixels

Blur = Float[Tensor, "*blurs 3"]
"""The streak's extent across and down, and the Gaussian's standard deviation."""

_ANALYSED_SIDE = 640
_BINS = 48
_STREAKS = (0, 1.5, 2, 2.5, 3, 3.5, 4, 4.6, 5.3, 6, 7, 8, 9, 10, 11.5, 13, 15, 18)  # in analysed pixels
_SIGMAS = (0, 0.4, 0.6, 0.8, 1, 1.25, 1.5, 2, 2.5, 3.2, 4)
_ANGLES = 24
_SHARP_QUANTILE = 0.75
_OF_ENERGY, _OF_ERROR = 0.06, 0.25
"""A blur is believed if the error that it removes is these shares of the rendering's gradients and of all the error.

The second tells a blurred photograph from a sharp one that the scene gets wrong.
"""
_VIEWS_AT_ONCE = 64


def transfer(blur: Blur, across: Tensor, down: Tensor) -> Tensor:
    """What is left of each frequency."""
    x, y, sigma = blur[..., None, None].unbind(-3)
    return torch.sinc(x * across + y * down) * torch.exp(-2 * (math.pi * sigma) ** 2 * (across**2 + down**2))


def blurred(image: Float[Tensor, "height width 3"], blur: Blur) -> Float[Tensor, "height width 3"]:
    height, width = image.shape[:2]
    side = max(height, width)
    margin = math.ceil(0.02 * side)
    rows, columns = (next_fast_len(length + 2 * margin, real=True) for length in (height, width))
    padding = margin, columns - width - margin, margin, rows - height - margin
    spectrum = torch.fft.rfft2(functional.pad(image.permute(2, 0, 1).contiguous(), padding, mode="replicate"))
    across = torch.fft.rfftfreq(columns, 1 / side, device=image.device)
    down = torch.fft.fftfreq(rows, 1 / side, device=image.device)[:, None]
    result = torch.fft.irfft2(spectrum * transfer(blur, across, down), (rows, columns))
    return result[:, margin : margin + height, margin : margin + width].permute(1, 2, 0).contiguous()


class Spectra(NamedTuple):
    """Of the gradients of a photograph and its rendering, summed in bins."""

    cross: Float[Tensor, "bins bins"]
    power: Float[Tensor, "bins bins"]
    """The rendering's."""
    energy: Float[Tensor, ""]
    """The photograph's power, in all."""
    side: float
    """The image's longer one, in the pixels that were analysed."""


def spectra(comparison: Comparison, hidden: Bool[Tensor, "grid grid"]) -> Spectra:
    """Of the green channel. Gradients can be masked without making edges."""
    height, width = comparison.usable.shape[:2]
    factor = math.ceil(max(height, width) / _ANALYSED_SIDE)
    weights = comparison.usable * kept_pixels(hidden, height, width)
    planes = torch.stack([comparison.photograph[..., 1], comparison.rendered[..., 1], weights[..., 0]])
    planes = functional.avg_pool2d(planes, factor) if factor > 1 else planes
    grey, weights = planes[:2], planes[2, 1:, 1:]
    gradients = torch.complex(grey.diff(dim=2)[:, 1:] * weights, grey.diff(dim=1)[:, :, 1:] * weights)
    size = [max(2, math.ceil(length / _BINS)) * _BINS for length in weights.shape]
    found = torch.fft.fft2(gradients, size)
    products = (found * found[1].conj()).real.roll([length // _BINS // 2 for length in size], (1, 2))
    cross, power = products.view(2, _BINS, size[0] // _BINS, _BINS, -1).sum(2).sum(-1)
    return Spectra(cross, power, torch.view_as_real(found[0]).square().sum(), max(height, width) / factor)


def fit_blurs(found: list[Spectra], gains: Float[Tensor, "views 3"]) -> Blur:
    """The blur that best turns each rendering into its photograph, or none unless that is clearly better."""
    cross = torch.stack([each.cross.flatten() for each in found]) / gains[:, 1:2]
    power = torch.stack([each.power.flatten() for each in found])
    # Detail that the scene has wrong is missing from every photograph, so each is judged against the sharper ones.
    usual = (cross / (power + 1e-12)).quantile(_SHARP_QUANTILE, dim=0).clamp(min=0)
    cross, power = cross * usual, power * usual.square()
    errors = torch.stack([each.energy for each in found]) / gains[:, 1].square() + (power - 2 * cross).sum(1)
    needed = torch.maximum(_OF_ENERGY * power.sum(1), _OF_ERROR * errors)
    suspects = ((power - cross).clamp(min=0).square() / (power + 1e-12)).sum(1) > needed  # what any filter could gain
    blurs = power.new_zeros(len(found), 3)
    for views in suspects.nonzero()[:, 0].split(_VIEWS_AT_ONCE) if suspects.any() else ():
        best, gain = _best_blurs(cross[views], power[views])
        blurs[views] = best * (gain > needed[views])[:, None]
    return blurs / power.new_tensor([each.side for each in found])[:, None]


def _best_blurs(cross: Float[Tensor, "views bins"], power: Float[Tensor, "views bins"]) -> tuple[Blur, Tensor]:
    """Tries every streak with every Gaussian. Also gives the squared error that the best one removes."""
    ends = torch.polar(*torch.cartesian_prod(torch.tensor(_STREAKS), torch.arange(_ANGLES) * math.pi / _ANGLES).T)
    streaks = functional.pad(torch.view_as_real(ends), (0, 1)).to(power)
    gaussians = functional.pad(power.new_tensor(_SIGMAS)[:, None], (2, 0))
    frequencies = torch.fft.fftfreq(_BINS, device=power.device)
    streaked, spread = (transfer(each, frequencies, frequencies[:, None]).flatten(1) for each in (streaks, gaussians))
    errors = (power[:, None] * spread.square()) @ streaked.square().T - 2 * (cross[:, None] * spread) @ streaked.T
    least, best = errors.flatten(1).min(1)
    return (gaussians[:, None] + streaks).flatten(0, 1)[best], errors[:, 0, 0] - least
