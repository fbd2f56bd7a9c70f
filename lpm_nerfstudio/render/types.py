"""What both back ends take and give."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from lpm_nerfstudio.render.adam import FusedAdam

Info = dict[str, Any]
"""What gsplat calls `meta` or `info`: tensors with a row for each Gaussian, and the size of the image."""

NEAR_PLANE = 0.01
FAR_PLANE = 1e10
BLUR = 0.3
"""The variance added to every Gaussian on screen, in square pixels."""
LEAST_FACING = 0.1
"""A surfel's depth changes across it no faster than if the cosine of its tilt from the camera were this."""


@dataclass(frozen=True)
class Gaussians:
    """As `gsplat.rasterization` takes them, but with the harmonics in the two parts that are trained."""

    means: Float[Tensor, "gaussians 3"]
    quats: Float[Tensor, "gaussians 4"]
    """w, x, y, z, of any length."""
    scales: Float[Tensor, "gaussians 3"]
    opacities: Float[Tensor, " gaussians"]
    base_colours: Float[Tensor, "gaussians 3"]
    """The coefficient of the constant harmonic."""
    harmonics: Float[Tensor, "gaussians coefficients 3"]
    """The coefficients of the others."""

    def __len__(self) -> int:
        return len(self.means)

    def __getitem__(self, index: Tensor | slice) -> "Gaussians":
        return Gaussians(*(values[index] for values in vars(self).values()))

    def to(self, device: torch.device | str) -> "Gaussians":
        return Gaussians(*(values.to(device) for values in vars(self).values()))

    @property
    def sh_degree(self) -> int:
        return math.isqrt(self.harmonics.shape[1] + 1) - 1

    @property
    def log_scales(self) -> Float[Tensor, "gaussians 3"]:
        return self.scales.clamp(min=1e-30).log()

    @property
    def opacity_logits(self) -> Float[Tensor, " gaussians"]:
        return self.opacities.logit(eps=1e-7)

    def up_to_degree(self, degree: int) -> "Gaussians":
        return replace(self, harmonics=self.harmonics[:, : degree * (degree + 2)].contiguous())


@dataclass(frozen=True)
class Request:
    """The arguments of `rasterise`, as the back ends take them."""

    world_to_camera: Float[Tensor, "4 4"]
    intrinsics: Float[Tensor, "3 3"]
    width: int
    height: int
    background: Float[Tensor, "3"]
    sh_degree: int
    with_depth: bool
    near_plane: float = NEAR_PLANE
    antialiased: bool = False
    blur: float = BLUR
    with_coverage: bool = False
    absgrad: bool = False
    harmonics_optimizer: FusedAdam | None = None
    least_weight: float = 0.0


class Surface(NamedTuple):
    """What each pixel's ray meets, in the camera's frame. All but the last are sums, weighted as colour is.

    Nearness is the inverse of the depth at which the ray meets a surfel. Normals face the camera.
    """

    normal_x: Float[Tensor, "height width"]
    normal_y: Float[Tensor, "height width"]
    normal_z: Float[Tensor, "height width"]
    nearness: Float[Tensor, "height width"]
    squared_nearness: Float[Tensor, "height width"]
    median_nearness: Float[Tensor, "height width"]
    """That of the last surfel that over half of the light reaches. It is not differentiable."""


@dataclass(frozen=True)
class Rendering:
    """One view of some Gaussians."""

    colour: Float[Tensor, "height width 3"]
    """Over the background, and clamped to [0, 1]."""
    alpha: Float[Tensor, "height width 1"]
    depth: Float[Tensor, "height width 1"] | None
    """The expected depth, if it was asked for."""
    info: Info
    """What gsplat's strategies read. The backward pass sets `.grad` and `.absgrad` on its `means2d`."""
    surface: Surface | None = None
    """Of surfels, if depth was asked for."""
