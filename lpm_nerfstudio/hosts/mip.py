"""Mip-Splatting (Yu et al., CVPR 2024): no Gaussian is finer than the photographs, and none is dilated on screen."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from lpm_nerfstudio.hosts.config import MipConfig
from lpm_nerfstudio.hosts.host import Host, Params, Rows
from lpm_nerfstudio.render.types import NEAR_PLANE, Gaussians, Rendering
from lpm_nerfstudio.views import Views

_STEPS_PER_TURN = 20
_FEWEST_TURNS = 5  # so every filter is renewed each 100 steps, as in the paper
_VIEWS_PER_TURN = 10  # with more views there are more turns, and a step costs no more
_PAIRS_AT_ONCE = 2**18
_MARGIN = 0.15  # of the image's size: a Gaussian centred this far outside still shows


@dataclass
class MipHost(Host):
    """Its parameter `filters` is the standard deviation of each Gaussian's 3D filter. Zero is one not yet measured."""

    config: MipConfig
    _searched: Tensor | None = None
    """The filters in which zeros were last looked for. Growth replaces the tensor."""

    def with_own_parameters(self, rows: Rows) -> Rows:
        return rows | {"filters": rows.get("filters", torch.zeros_like(rows["opacities"]))}

    from_checkpoint = with_own_parameters

    def shapes(self, params: Params, time: Tensor | None = None) -> Rows:
        scales, opacities = _Smoothed.apply(params["scales"], params["opacities"], params["filters"].detach())
        return {"means": params["means"], "quats": params["quats"], "scales": scales, "opacities": opacities}

    def draw(self, gaussians: Gaussians, *camera: Any, **options: Any) -> Rendering:
        return super().draw(gaussians, *camera, **options | {"antialiased": True, "blur": self.config.blur})

    def on_step_end(self, params: Params, step: int) -> None:
        """Measures the new Gaussians and some of the rest. The children of a Gaussian start with its filter."""
        if step % _STEPS_PER_TURN or not self.config.smoothing:
            return
        filters, turns = params["filters"][:, 0], max(_FEWEST_TURNS, len(self.views) // _VIEWS_PER_TURN)
        due: list[slice | Tensor] = [slice(step // _STEPS_PER_TURN % turns, None, turns)]
        if params["filters"] is not self._searched:  # Searching waits for the device.
            self._searched = params["filters"]
            due.append((filters == 0).nonzero()[:, 0])
        for chosen in due:
            filters[chosen] = math.sqrt(self.config.smoothing) * finest_pixels(params["means"][chosen], self.views)


def finest_pixels(means: Float[Tensor, "gaussians 3"], views: Views) -> Float[Tensor, " gaussians"]:
    """The least depth over focal length among the views that see each point. If none does, the greatest of all."""
    # Rows that give depth over focal length, and that times the offset from the image's middle in half sizes.
    x, y, z = (views.intrinsics @ views.world_to_camera[:, :3] / views.focal_lengths.amax(-1)[:, None, None]).unbind(1)
    width, height = views.sizes[..., None].unbind(1)
    rows = torch.cat([(x / width - z / 2) / (0.5 + _MARGIN), (y / height - z / 2) / (0.5 + _MARGIN), z])
    nearest = NEAR_PLANE / views.focal_lengths.amax(-1, keepdim=True)

    def measure(points: Tensor) -> Tensor:
        across, down, sizes = torch.addmm(rows[:, 3:], rows[:, :3], points.T).unflatten(0, (3, len(views)))
        seen = across.abs_().maximum(down.abs_()).maximum(nearest) <= sizes
        return sizes.where(seen, sizes.abs().amax(0)).amin(0)

    return torch.cat([measure(points) for points in means.split(max(1, _PAIRS_AT_ONCE // len(views)))])


class _Smoothed(torch.autograd.Function):
    """Sizes and opacities after the filter, which keeps opacity × volume. Autograd would take twice as long."""

    @staticmethod
    def forward(ctx: Any, log_scales: Tensor, logits: Tensor, filters: Tensor) -> tuple[Tensor, Tensor]:
        sharp, unfiltered = log_scales.exp(), logits.sigmoid().squeeze(-1)
        scales = torch.addcmul(_for_each_axis(filters.square().squeeze(-1)), sharp, sharp).clamp_(min=1e-36).sqrt_()
        kept = sharp.div_(scales)
        opacities = unfiltered * kept[:, 0] * kept[:, 1] * kept[:, 2]
        ctx.save_for_backward(scales, opacities, kept.square_(), unfiltered)
        return scales, opacities

    @staticmethod
    def backward(ctx: Any, d_scales: Tensor, d_opacities: Tensor) -> tuple[Tensor, Tensor, None]:
        scales, opacities, shares, unfiltered = ctx.saved_tensors
        d_log_opacities = d_opacities * opacities
        d_log_scales = _for_each_axis(d_log_opacities).lerp_(d_scales * scales, shares)
        return d_log_scales, (d_log_opacities * (1 - unfiltered))[:, None], None


def _for_each_axis(values: Float[Tensor, " gaussians"]) -> Float[Tensor, "gaussians 3"]:
    """Broadcasting along so short an axis would keep a CPU from using vectors."""
    return torch.stack([values] * 3, dim=-1)
