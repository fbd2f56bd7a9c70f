"""Finds what is wrong in one photograph and right in the others of the same place."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn import functional

from lpm_nerfstudio.photographs.cells import GRID, NEAREST, Cells, Sightings

_NOISE, _NOISE_SHARE = 0.003, 0.02  # in every residual: the second is of the brightness
_FEWEST_WITNESSES = 3
_CERTAIN, _LIKELY = 6.0, 3.0
_SHARED_GLOSS = 0.25


def strangeness(
    sightings: Sightings, cells: Cells, residuals: Float[Tensor, "views cells 3"]
) -> Float[Tensor, "batch cells"]:
    """How far each cell's residual lies from those of the same place in other views, over how far theirs do.

    Detail that the scene lacks leaves the same residual in every view, and a reflection leaves scattered ones.
    A highlight is seen from a narrow angle, so it is enough that one of the nearest views is brighter there too.
    """
    theirs = sightings.sample(residuals).where(sightings.seen[..., None], torch.nan)
    usual = theirs.nanmedian(1).values
    spread = (theirs - usual[:, None]).abs().mean(-1).nanmedian(1).values
    excess = residuals[sightings.views] - usual
    own, gloss = excess.abs().mean(-1), excess.amin(-1)
    shared = (theirs[:, :NEAREST] - usual[:, None]).amin(-1) > _SHARED_GLOSS * own[:, None]
    is_highlight = (gloss > own / 2) & shared.any(1)
    noise = _NOISE + _NOISE_SHARE * cells.renderings[sightings.views].mean(-1)
    can_tell = cells.usable[sightings.views] & (sightings.seen.sum(1) >= _FEWEST_WITNESSES)
    return (own / (spread + noise)).where(can_tell & ~is_highlight, 0)


def passers_by(strange: Float[Tensor, "views cells"]) -> Bool[Tensor, "views grid grid"]:
    """Blobs of strange cells, with their fringes. A highlight or a thin edge is too small to be one."""
    strange = strange.view(-1, 1, GRID, GRID)
    found = functional.avg_pool2d((strange > _CERTAIN).float(), 3, 1, 1, count_include_pad=False) > 0.6
    for _ in range(4):
        found |= _dilated(found) & (strange > _LIKELY)
    return _dilated(found)[:, 0]


def _dilated(cells: Tensor) -> Tensor:
    return functional.max_pool2d(cells.float(), 3, 1, 1) > 0


def kept_pixels(hidden: Bool[Tensor, "grid grid"], height: int, width: int) -> Float[Tensor, "height width 1"]:
    return functional.interpolate((~hidden).float()[None, None], (height, width), mode="nearest-exact")[0, 0, ..., None]
