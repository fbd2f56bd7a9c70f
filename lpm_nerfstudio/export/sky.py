"""Fits the sky's dome into an .spz, whose Gaussians can be only so large and so far away."""

from copy import copy, deepcopy
from dataclasses import replace

import torch

from lpm_nerfstudio.export.formats import Codec
from lpm_nerfstudio.plugin.stored_run import StoredRun
from lpm_nerfstudio.render.types import Gaussians

_NEAREST = 0.25
"""As a share of the dome's radius. Any nearer, and clouds would plainly shift as the camera moves."""
_ROOM = 0.99


def with_sky_in_range(run: StoredRun, gaussians: Gaussians, codec: Codec) -> tuple[StoredRun, Gaussians, Codec]:
    """Shrinks the dome about its centre, from where it looks the same. If it is still too far, positions coarsen."""
    is_sky = run.dome.contains(gaussians.means)
    if codec.suffix != ".spz" or not is_sky.any():
        return run, gaussians, codec

    def overreach(sky: Gaussians) -> float:
        return float(codec.to_file.points(sky.means).abs().max()) / codec.reach / _ROOM

    oversize = float(gaussians.scales[is_sky].max()) / codec.scale_range[1] / _ROOM
    share = max(_NEAREST, 1 / max(1, oversize, overreach(gaussians[is_sky])))
    if share < 1:
        gaussians = _drawn_in(gaussians, run.dome.sphere[:3], float(run.dome.radius), share)
        run = copy(run)
        run.dome = deepcopy(run.dome)
        run.dome.sphere[3] *= share
    return run, gaussians, replace(codec, spacing=codec.spacing * max(1, overreach(gaussians[is_sky])))


def _drawn_in(gaussians: Gaussians, centre: torch.Tensor, radius: float, share: float) -> Gaussians:
    """Distant hills come nearer too, so that they stay in front of the sky."""
    offsets, unmoved = gaussians.means - centre, share * radius / 2
    distances = offsets.norm(dim=1, keepdim=True)
    hills = unmoved + (distances - unmoved) * unmoved / (radius - unmoved)
    factors = (hills.maximum(share * distances) / distances).clamp(max=1)
    return replace(gaussians, means=gaussians.means + (factors - 1) * offsets, scales=factors * gaussians.scales)
