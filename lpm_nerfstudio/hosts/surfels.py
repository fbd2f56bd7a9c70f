"""2D Gaussian splatting (Huang et al., SIGGRAPH 2024): flat discs, and two losses that lay them on the surface."""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from lpm_nerfstudio.hosts.config import SurfelConfig
from lpm_nerfstudio.hosts.host import Host, Params, Rows
from lpm_nerfstudio.render.rasterise import rasterise_surfels
from lpm_nerfstudio.render.types import Gaussians, Rendering, Surface

Plane = Float[Tensor, "height width"]

_LOG_FLATNESS = -7.0
_STEPS_PER_LOSS = 2  # drawing the surface takes time
_TINY = 1e-12


@dataclass
class SurfelHost(Host):
    """The third scale is not drawn. It is kept negligible, so that growth rules and exports see a disc too."""

    config: SurfelConfig
    axes = 2

    def with_own_parameters(self, rows: Rows) -> Rows:
        return rows | {"scales": _flattened(rows["scales"].clone())}

    def from_checkpoint(self, rows: Rows) -> Rows:
        """Renames the axes in a cycle until the thinnest is last."""
        scales, quats = rows["scales"], rows["quats"]
        for _ in range(2):
            wrong, (w, x, y, z) = scales[:, 2:] > scales[:, :2].amin(-1, keepdim=True), quats.unbind(-1)
            cycled = torch.stack([w - x - y - z, w + x + y - z, w - x + y + z, w + x - y + z], dim=-1) / 2
            scales, quats = scales.roll(-1, -1).where(wrong, scales), cycled.where(wrong, quats)
        return self.with_own_parameters(rows | {"scales": scales, "quats": quats})

    def on_step_end(self, params: Params, step: int) -> None:
        _flattened(params["scales"])

    def draw(
        self,
        gaussians: Gaussians,
        *camera: Any,
        antialiased: bool = False,
        stride: int = 1,
        least_weight: float = 0.0,
        **options: Any,
    ) -> Rendering:
        """gsplat fixes the low-pass of surfels, whatever `antialiased` and `stride` say.

        `least_weight` is ignored too: it needs a falloff that is Gaussian on screen.
        """
        return rasterise_surfels(gaussians, *camera, **options)

    def needs_depth(self, step: int) -> bool:
        return any(self._weights(step))

    def losses(self, rendering: Rendering, intrinsics: Tensor, step: int) -> dict[str, Tensor]:
        (of_normals, of_distortion), losses = self._weights(step), {}
        if rendering.surface is not None:
            alpha = rendering.alpha.squeeze(-1)
            if of_normals and min(alpha.shape) > 2:
                losses["normal_loss"] = of_normals * normal_loss(rendering.surface, alpha, intrinsics)
            if of_distortion:
                losses["distortion_loss"] = of_distortion * distortion_loss(rendering.surface, alpha)
        return losses

    def outputs(self, rendering: Rendering, world_to_camera: Tensor) -> dict[str, Tensor]:
        """The median depth, and normals in the world as colours, as nerfstudio's other methods give them."""
        assert rendering.surface is not None and rendering.depth is not None
        normals = functional.normalize(torch.stack(rendering.surface[:3], dim=-1) @ world_to_camera[:3, :3], dim=-1)
        median = rendering.surface.median_nearness[..., None]
        return {"depth": (1 / median).where(median > 0, 0), "normals": (normals + 1) / 2}

    def _weights(self, step: int) -> tuple[float, float]:
        config, factor = self.config, _STEPS_PER_LOSS * (step % _STEPS_PER_LOSS == 0)
        return (
            factor * config.normal_weight * (step >= (config.normals_from or 0)),
            factor * config.distortion_weight * (step >= (config.distortion_from or 0)),
        )


def _flattened(log_scales: Float[Tensor, "surfels 3"]) -> Float[Tensor, "surfels 3"]:
    """In place."""
    log_scales[:, 2] = log_scales[:, 0].minimum(log_scales[:, 1]) + _LOG_FLATNESS
    return log_scales


def distortion_loss(surface: Surface, alpha: Plane) -> Float[Tensor, ""]:
    """Σ wᵢ wⱼ (mᵢ - mⱼ)² over the pairs on a ray, where m is nearness, over the mean m². So it has no unit."""
    spread = alpha * surface.squared_nearness - surface.nearness.square()
    return (spread * (alpha.detach() / surface.squared_nearness.detach().clamp(min=_TINY))).mean()


def normal_loss(surface: Surface, alpha: Plane, intrinsics: Float[Tensor, "3 3"]) -> Float[Tensor, ""]:
    """Σ wᵢ (1 - nᵢ·N), where N is the normal of the rendered depth.

    On a plane, nearness is a·(x/z, y/z, 1) with a along -N. So a follows from nearness and its two slopes.
    """
    (fx, _, cx), (_, fy, cy), _ = intrinsics
    nearness, inside = surface.nearness / alpha.clamp(min=_TINY), (slice(1, -1), slice(1, -1))
    rows, columns = (torch.arange(1, size - 1, device=alpha.device) + 0.5 for size in alpha.shape)
    ax = (nearness[1:-1, 2:] - nearness[1:-1, :-2]) * (fx / 2)
    ay = (nearness[2:, 1:-1] - nearness[:-2, 1:-1]) * (fy / 2)
    az = nearness[inside] - ax * ((columns - cx) / fx) - ay * ((rows[:, None] - cy) / fy)
    along = surface.normal_x[inside] * ax + surface.normal_y[inside] * ay + surface.normal_z[inside] * az
    return (alpha[inside] + along * (ax * ax + ay * ay + az * az + _TINY).rsqrt()).mean()
