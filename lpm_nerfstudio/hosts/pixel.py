"""Pixel-GS (Zhang et al., ECCV 2024): a view counts towards a Gaussian's growth by the pixels that it covers there."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from lpm_nerfstudio.hosts.config import PixelConfig
from lpm_nerfstudio.hosts.host import Host
from lpm_nerfstudio.render.types import Gaussians, Rendering
from lpm_nerfstudio.views import Views

_EXTENT_MARGIN = 1.1
_LONGEST_EXTENT = 2  # typical depths; along a street, everything would count as near


@dataclass
class PixelHost(Host):
    """The pictures are the plain host's."""

    config: PixelConfig
    near: float | None = None
    """The depth below which gradients are damped. Only training knows it."""

    def use_views(self, views: Views, depth: float = math.inf) -> None:
        super().use_views(views)
        extent = _EXTENT_MARGIN * float((views.centres - views.centres.mean(0)).norm(dim=-1).max())
        self.near = self.config.near_share * min(extent, _LONGEST_EXTENT * depth)

    def draw(self, gaussians: Gaussians, *camera: Any, **options: Any) -> Rendering:
        if self.near is None or not torch.is_grad_enabled():
            return super().draw(gaussians, *camera, **options)
        rendering = super().draw(gaussians, *camera, **options, with_coverage=True)
        info = rendering.info
        info["view_weights"] = info["coverage"]
        # The depth of a Gaussian that is not drawn may be anything.
        info["gradient_factors"] = (info["depths"].detach() / self.near).square_().clamp_(max=1).nan_to_num_(0)
        return rendering
