"""Plain 3DGS. Every other host overrides what it changes, and none knows how Gaussians are added or removed."""

import math
from typing import Any

import torch
from torch import Tensor

from lpm_nerfstudio.render.rasterise import rasterise
from lpm_nerfstudio.render.types import Gaussians, Rendering
from lpm_nerfstudio.views import Matches, Views

Rows = dict[str, Tensor]
"""The value of every parameter for some Gaussians."""
Params = Rows | torch.nn.ParameterDict
"""The parameters being trained."""


class Host:
    """`params` are Splatfacto's six parameters and the host's own, each with a row for every Gaussian."""

    axes = 3
    """How many of a Gaussian's axes, from the first, are drawn."""
    moves = False
    """Whether the Gaussians depend on time."""
    views: Views

    def use_views(self, views: Views, depth: float = math.inf) -> None:
        """Takes the training cameras, at full resolution, and the scene's typical depth. Only training calls it."""
        self.views = views

    def with_own_parameters(self, rows: Rows) -> Rows:
        """The first Gaussians, with the host's own parameters added."""
        return rows

    def use_matches(self, params: Params, matches: Matches) -> None:
        """Called once, with the first Gaussians and the training views' matches."""

    def appearing_at(self, rows: Rows, times: Tensor | None) -> Rows:
        """New Gaussians, whose own parameters are zeros, made to show at these times."""
        return rows

    def from_checkpoint(self, rows: Rows) -> Rows:
        """Gaussians from a checkpoint, which may be Splatfacto's. The host's own must come back unchanged."""
        return rows

    def shapes(self, params: Params, time: Tensor | None = None) -> Rows:
        """The means, quats, scales and opacities that are drawn and exported: sizes and shares, not their logs."""
        scales, opacities = params["scales"].exp(), params["opacities"].sigmoid().squeeze(-1)
        return {"means": params["means"], "quats": params["quats"], "scales": scales, "opacities": opacities}

    def positions(self, params: Params, time: Tensor | None) -> Tensor:
        """The centres at an instant, with NaN for Gaussians that are absent then."""
        return params["means"]

    def draw(self, gaussians: Gaussians, *camera: Any, **options: Any) -> Rendering:
        """Takes the arguments of `rasterise`."""
        return rasterise(gaussians, *camera, **options)

    def needs_depth(self, step: int) -> bool:
        """Whether this step's `losses` do."""
        return False

    def losses(self, rendering: Rendering, intrinsics: Tensor, step: int) -> dict[str, Tensor]:
        """The host's own terms in training's loss."""
        return {}

    def outputs(self, rendering: Rendering, world_to_camera: Tensor) -> dict[str, Tensor]:
        """Further or better pictures, for the viewer and `ns-render`."""
        return {}

    def on_step_end(self, params: Params, step: int) -> None:
        """Called without gradients after each step, once Gaussians have been added and removed."""
