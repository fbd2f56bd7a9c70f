"""What matching needs of a photograph."""

from collections.abc import Callable

import torch
from jaxtyping import Bool, Float, UInt8
from torch import Tensor

MaskedImage = tuple[UInt8[Tensor, "height width channels"], Bool[Tensor, "height width"] | None]
"""An undistorted RGB or RGBA image, and a mask that is False on the pixels to ignore."""
ImageReader = Callable[[int], MaskedImage]
"""Gives a view's photograph, by its index."""

LONGEST_SIDE = 1024
"""Larger photographs are reduced to this many pixels for matching."""


def reduced(photograph: MaskedImage, device: torch.device | str = "cpu") -> Float[Tensor, "3 height width"]:
    """Colours from 0 to 1, over black, at the size that is matched."""
    image = photograph[0].to(device).permute(2, 0, 1) / 255
    colours = image[:3] * image[3:] if len(image) == 4 else image
    scale = LONGEST_SIDE / max(colours.shape[1:])
    if scale >= 1:
        return colours
    size = [max(1, round(side * scale)) for side in colours.shape[1:]]
    return torch.nn.functional.interpolate(colours[None], size, mode="bilinear", antialias=True)[0]


def shows(photograph: MaskedImage, fractions: Float[Tensor, "points 2"]) -> Bool[Tensor, " points"]:
    """Which positions, given as fractions of width and height, are inside it and neither masked nor transparent."""
    image, mask = photograph
    inside = ((fractions >= 0) & (fractions < 1)).all(-1)
    columns, rows = (fractions[inside] * torch.tensor([image.shape[1], image.shape[0]])).long().unbind(-1)
    usable = torch.ones_like(rows, dtype=torch.bool)
    if mask is not None:
        usable &= mask[rows, columns].cpu()
    if image.shape[-1] == 4:
        usable &= image[rows, columns, 3].cpu() >= 128
    return inside.masked_scatter(inside, usable)
