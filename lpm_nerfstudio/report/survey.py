"""Renders every view once, and keeps a coarse record of it for the checks."""

from collections.abc import Callable
from dataclasses import dataclass, fields

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn import functional

from lpm_nerfstudio.capture.progress import shown
from lpm_nerfstudio.matching.neighbours import in_frame
from lpm_nerfstudio.plugin.posed_images import PosedImages
from lpm_nerfstudio.render.loss import Image
from lpm_nerfstudio.render.types import Gaussians
from lpm_nerfstudio.report.blur import fine_detail
from lpm_nerfstudio.views import Views

CELLS = 48
"""Along each side of a view, whatever its shape."""
_DEPTH_TOLERANCE = 1.15


@dataclass(frozen=True)
class Scene:
    """A run's Gaussians with all its photographs, those that it was trained on first."""

    gaussians: Callable[[Views], Gaussians]
    """As they are in a view."""
    shots: PosedImages
    trained: int
    expose: Callable[[Image, int], Image]

    def compare(self, index: int) -> "Comparison":
        rendering = self.shots.draw(self.gaussians(self.shots.views[index]), index, with_depth=True)
        assert rendering.depth is not None
        rendered = self.expose(rendering.colour, index) if index < self.trained else rendering.colour
        depth = rendering.depth.where(rendering.alpha > 0.5, torch.inf)[..., 0]
        return Comparison(*(image.cpu() for image in (rendered, *self.shots.photograph(index), depth)))


@dataclass(frozen=True)
class Comparison:
    rendered: Image
    photograph: Image
    mask: Float[Tensor, "height width 1"]
    depth: Float[Tensor, "height width"]
    """Infinite where nothing was drawn."""

    @property
    def errors(self) -> Float[Tensor, "height width"]:
        return ((self.rendered - self.photograph).abs() * self.mask).mean(-1)

    @property
    def exposure(self) -> float:
        """How bright the photograph is, where the rendering is 1."""
        return float((self.photograph * self.mask).sum() / (self.rendered * self.mask).sum().clamp(min=1e-6))


@dataclass(frozen=True)
class Survey:
    views: Views
    errors: Float[Tensor, "views cells cells"]
    depths: Float[Tensor, "views cells cells"]
    """At each cell's middle. NaN where it is masked."""
    furthest: Float[Tensor, "views cells cells"]
    """The greatest depth in each cell."""
    photograph_detail: Float[Tensor, "views directions"]
    rendered_detail: Float[Tensor, "views directions"]

    def look(self, view: int, points: Float[Tensor, "points 3"]) -> tuple[Bool[Tensor, " points"], Tensor]:
        """Which points a view sees, in frame and neither hidden nor masked, and its error there."""
        camera = self.views[view]
        local = camera.to_camera(points)
        rows, columns = self.cells(view, local)
        unhidden = local[:, 2] < _DEPTH_TOLERANCE * self.furthest[view, rows, columns]
        unmasked = ~self.depths[view, rows, columns].isnan()
        return in_frame(camera, local) & unhidden & unmasked, self.errors[view, rows, columns]

    def cells(self, view: int, in_camera: Float[Tensor, "points 3"]) -> tuple[Tensor, Tensor]:
        """The row and column of the cell nearest to each point."""
        camera = self.views[view]
        fractions = camera.to_pixels(in_camera[:, :2] / in_camera[:, 2:]) / camera.sizes
        columns, rows = (fractions * CELLS).nan_to_num().clamp(0, CELLS - 1).long().unbind(-1)
        return rows, columns

    def surface(self, view: int) -> Float[Tensor, "cells cells 3"]:
        """The point of the world that each cell shows. Not finite where it shows none."""
        camera, steps = self.views[view], (torch.arange(CELLS) + 0.5) / CELLS
        fractions = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), dim=-1)
        rays = camera.directions(camera.to_plane(fractions * camera.sizes))
        return camera.centres + rays * (self.depths[view] / (rays @ camera.rotations[2]))[..., None]


def take_survey(scene: Scene) -> Survey:
    count = len(scene.shots)
    records = [_record(scene.compare(index)) for index in shown(range(count), "Rendering every view", count)]
    columns = {field.name: torch.stack([one[field.name] for one in records]) for field in fields(Survey)[1:]}
    return Survey(scene.shots.views.to("cpu"), **columns)


def _record(view: Comparison) -> dict[str, Tensor]:
    depth = view.depth.where(view.mask[..., 0] > 0, torch.nan)
    return {
        "errors": functional.adaptive_avg_pool2d(view.errors[None], CELLS)[0],
        "depths": functional.interpolate(depth[None, None], CELLS, mode="nearest-exact")[0, 0],
        "furthest": functional.adaptive_max_pool2d(view.depth[None], CELLS)[0],
        "photograph_detail": fine_detail(view.photograph, view.mask),
        "rendered_detail": fine_detail(view.rendered, view.mask),
    }
