"""The records that pass between the rasteriser's kernels. Each row is sixteen floats: one cache line."""

import math
from typing import NamedTuple

import numpy as np

TILE = 16
"""Pixels along a tile's side, as in gsplat. A tile is 4×4 blocks, and a block's 4×4 pixels are one vector."""

BATCH = 256
"""Gaussians taken through all stages together, while they are in the cache."""

MIN_ALPHA = 1 / 255
LOG_MIN_ALPHA = math.log2(MIN_ALPHA)
MAX_ALPHA = 0.999
MIN_TRANSMITTANCE = 1e-4

# A splat is a projected Gaussian. With d = (X, Y) - pixel, its alpha is 2 ** (LOG_OPACITY - dᵀ Q d),
# where dᵀ Q d = QX (dx + SHEAR dy)² + QY dy².
X, Y, QX, SHEAR, QY, LOG_OPACITY, DEPTH, RADIUS = range(8)
LEFT, TOP, COLUMNS, ROWS = range(8, 12)  # the box of tiles that it may touch
RED, GREEN, BLUE = range(12, 15)
FIRST_SLOT = 15  # an integer: where its tiles' rows of sums begin

CONIC_TO_Q = 0.5 / math.log(2)
"""Q is the inverse covariance times this."""

# The backward pass sums these over a tile's pixels, where v is the gradient of log(alpha) and g = Q d.
V, V_GX, V_GY, V_GXX, V_GXY, V_GYY, D_DEPTH, D_RED, D_GREEN, D_BLUE, ABS_V_GX, ABS_V_GY, WEIGHT = range(13)


# A surfel has two rows. The first is a splat whose ellipse holds all of its pixels, for tiling and sorting. With
# t = A (pixel - centre), the pixel's ray meets the surfel at t / (1 - K·t), in standard deviations along its axes.
CENTRE_X, CENTRE_Y, AXX, AXY, AYX, AYY, KX, KY, LOW_PASS_X, LOW_PASS_Y = range(16, 26)
NORMAL, NEARNESS = 26, 29  # three each. Nearness is inverse depth: at the centre, then its slope along x and y.


class Parameters(NamedTuple):
    """The Gaussians, or their gradients: one row each."""

    means: np.ndarray
    quats: np.ndarray
    scales: np.ndarray
    opacities: np.ndarray
    base_colours: np.ndarray
    harmonics: np.ndarray


class Settings(NamedTuple):
    """How the Gaussians are to be drawn."""

    camera: np.ndarray
    width: int
    height: int
    background: np.ndarray
    degree: int
    antialiased: bool
    with_depth: bool
    with_coverage: bool
    absgrad: bool
    least_weight: np.float32


class SurfelSettings(Settings):
    """Draws them as surfels. `surfel_projection` and `surfel_blending` replace the parts of the kernels that differ."""


class Tiles(NamedTuple):
    """Each tile's splats. The lists lie end to end."""

    starts: np.ndarray
    entries: np.ndarray
    """The bits of a splat's depth above its index. Blending sorts each list, and keeps those that it draws."""
    blocks: np.ndarray
    """For each entry, a bit for each block that it was blended into."""
    used: np.ndarray
    """How many of each list were drawn."""


class Images(NamedTuple):
    """A rendering, or its gradient, with a row for each pixel."""

    colour: np.ndarray
    alpha: np.ndarray
    planes: np.ndarray
    """Any number of further images, weighted by alpha. Gaussians have one, for depth."""


class Sums(NamedTuple):
    """A slot for each tile in each splat's box. Slot 0 belongs to none and holds zeros."""

    rows: np.ndarray
    written: np.ndarray
