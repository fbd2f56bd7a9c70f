"""How far in front of a zone space is known to be empty.

Both cameras saw a matched point, so nothing solid lies before it. A Gaussian that covers part of a zone's region, and
is well in front of every match that it covers, is an occluder. A true foreground is protected by its own matches.
"""

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn import functional

from lpm_nerfstudio.zones.error_maps import GRID
from lpm_nerfstudio.zones.regions import MatchEnds

_LEVELS = GRID.bit_length()


def _widening_maxima(grids: Float[Tensor, "maps grid grid"]) -> Float[Tensor, "maps levels grid grid"]:
    """Level l holds the largest value within 2ˡ patches. Values are not negative."""
    levels = []
    for level in range(_LEVELS):
        step = 1 << max(level - 1, 0)
        padded = functional.pad(grids, (step,) * 4)
        rows = padded[:, :GRID].maximum(padded[:, step : step + GRID]).maximum(padded[:, 2 * step :])
        grids = rows[..., :GRID].maximum(rows[..., step : step + GRID]).maximum(rows[..., 2 * step :])
        levels.append(grids)
    return torch.stack(levels, dim=1)


def clearances(in_zone: Bool[Tensor, "maps grid grid"], ends: MatchEnds) -> Float[Tensor, "maps levels grid grid"]:
    """For footprints of 1, 2, 4… patches' radius, the depth of the nearest match under each that touches a zone."""
    x, y = ends.patches.clamp(0, GRID - 1).long().unbind(-1)
    nearness = ends.depths.new_zeros(in_zone.numel())
    nearness.scatter_reduce_(0, (ends.maps * GRID + y) * GRID + x, 1 / ends.depths, "amax")
    nearness = _widening_maxima(nearness.view_as(in_zone))
    return (_widening_maxima(in_zone.float()) / nearness).nan_to_num(0.0, 0.0)


def clearance_under(
    levels: Float[Tensor, "levels grid grid"],
    centres: Float[Tensor, "footprints 2"],
    radii: Float[Tensor, " footprints"],
) -> Float[Tensor, " footprints"]:
    """One map's clearance under square footprints given in patches. Zero where nothing is known."""
    nearest = centres.nan_to_num(0.0).clamp_(0, GRID - 1)
    reach = radii - (centres - nearest).abs_().amax(-1)  # what is left of a footprint that is centred outside
    level = reach.clamp(min=1).log2_().ceil_().nan_to_num_(0.0).clamp_(max=_LEVELS - 1)
    x, y = nearest.floor_().unbind(-1)
    return levels.flatten()[((level * GRID + y) * GRID + x).long()] * (reach > 0)
