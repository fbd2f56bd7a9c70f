"""Whether a part of a picture is high enough, or blue enough, to be sky. Up is +z."""

import math

import numpy as np
from torch import Tensor
from torch.nn import functional

from lpm_nerfstudio.matching.stereo import pixel_rays
from lpm_nerfstudio.views import Views

HORIZON = math.sin(math.radians(-5))
LEAST_BLUE = 0.4
_BLUE_OVER_RED = 1.15
_MOST_BELOW = 0.1


def pixel_directions(view: Views, height: int, width: int) -> Tensor:
    """Unit vectors in the world, with the axis last."""
    return functional.normalize(pixel_rays(view, height, width).permute(1, 2, 0), dim=-1)


def is_high(heights: np.ndarray) -> bool:
    """From the z of each pixel's direction."""
    return bool((heights < HORIZON).mean() < _MOST_BELOW)


def is_sky_blue(red: float, blue: float) -> bool:
    return bool(blue > max(LEAST_BLUE, _BLUE_OVER_RED * red))
