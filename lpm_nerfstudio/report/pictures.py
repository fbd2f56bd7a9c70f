"""Pictures that live inside the page."""

import numpy as np
import torch
from jaxtyping import Bool, Float
from matplotlib import colormaps
from torch import Tensor
from torch.nn import functional

from lpm_nerfstudio.plugin.pictures import embedded
from lpm_nerfstudio.render.loss import Image

FULL_ERROR = 0.2
"""The error that gets the brightest colour. It is the same in every map, so that they can be compared."""

_MARK = torch.tensor([1.0, 0.1, 0.6])
_CLOSE_UP = 0.2
"""As a share of the longer side."""


def heat_map(errors: Float[Tensor, "height width"]) -> Image:
    return torch.from_numpy(colormaps["inferno"](errors.numpy() / FULL_ERROR)[..., :3])


def heat_scale() -> str:
    return embedded(heat_map(torch.linspace(0, FULL_ERROR, 128).expand(8, -1)), 128)


def tinted(image: Image, cells: Bool[Tensor, "cells cells"]) -> Image:
    marked = functional.interpolate(cells[None, None].float(), image.shape[:2], mode="nearest-exact")[0, 0]
    return image.lerp(_MARK, 0.5 * marked[..., None])


def window(image: Image, pixel: Float[Tensor, "2"]) -> tuple[slice, slice]:
    """The rows and columns of a square around a pixel, moved in to fit."""
    height, width = image.shape[:2]
    side = min(height, width, max(16, round(_CLOSE_UP * max(height, width))))
    left, top = np.clip(pixel.numpy() - side / 2, 0, (width - side, height - side)).astype(int)
    return slice(top, top + side), slice(left, left + side)


def spotlit(image: Image, within: tuple[slice, slice]) -> Image:
    result = 0.4 * image
    result[within] = image[within]
    return result
