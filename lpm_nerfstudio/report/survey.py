"""Renders every training view once, and keeps a coarse record of how well it fits and how many cameras see it."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn import functional

from lpm_nerfstudio.capture.progress import shown
from lpm_nerfstudio.matching.instants import groups_to_match, instants
from lpm_nerfstudio.matching.neighbours import in_frame
from lpm_nerfstudio.photographs.passers_by import kept_pixels
from lpm_nerfstudio.plugin.pictures import blanked
from lpm_nerfstudio.plugin.scores import gain_fitted, psnr
from lpm_nerfstudio.plugin.stored_run import StoredRun
from lpm_nerfstudio.render.loss import Image
from lpm_nerfstudio.views import Views

ENOUGH_CAMERAS = 3
"""Gaussians can satisfy two photographs from almost any depth."""
SAME_SIDE = 60
"""Degrees. A camera further round says little about how a surface looks from here."""

_CELLS = 48  # along each side of a view, whatever its shape
_DEPTH_TOLERANCE = 1.15


@dataclass(frozen=True)
class Comparison:
    """A photograph and its rendering, both grey where the photograph is masked."""

    rendered: Image
    photograph: Image
    mask: Float[Tensor, "height width 1"]
    depth: Float[Tensor, "height width"]
    """Infinite where nothing was drawn, and in the sky."""

    @staticmethod
    def of(run: StoredRun, index: int, *, held_out: bool = False) -> "Comparison":
        """With the exposure that was found for a training view, or predicted for a held-out one."""
        images = run.held_out if held_out else run.training
        drawn = images.draw(run.gaussians_in(images.views[index]), index, with_depth=True)
        if held_out:
            rendered = run.model.corrections.held_out_exposure(index).apply(
                drawn.colour, drawn.alpha, images.background
            )
        else:
            rendered = run.expose(drawn.colour, index)
        assert drawn.depth is not None
        is_surface = (drawn.alpha > 0.5) & (drawn.depth < run.dome.radius)
        (photograph, mask), depth = images.photograph(index), drawn.depth.where(is_surface, torch.inf)[..., 0]
        return Comparison(rendered.cpu(), photograph.cpu(), mask.cpu(), depth.cpu()).within(mask.cpu())

    def within(self, mask: Float[Tensor, "height width 1"]) -> "Comparison":
        mask = self.mask * mask
        return Comparison(blanked(self.rendered, mask), blanked(self.photograph, mask), mask, self.depth)

    @property
    def errors(self) -> Float[Tensor, "height width"]:
        return (self.rendered - self.photograph).abs().mean(-1)

    @property
    def fitted_psnr(self) -> float:
        """With a gain fitted to each channel, so that exposure plays no part. NaN if all is masked."""
        rendered, photograph = self.rendered * self.mask, self.photograph * self.mask
        return float(psnr(gain_fitted(rendered, photograph), photograph) + 10 * self.mask.mean().log10())


@dataclass(frozen=True)
class Survey:
    """Of the training views. Of a long recording, only as many as matching would take."""

    view_ids: list[int]
    views: Views
    psnrs: Float[Tensor, " views"]
    errors: Float[Tensor, "views cells cells"]
    depths: Float[Tensor, "views cells cells"]
    """At each cell's middle. NaN where it is masked."""
    furthest: Float[Tensor, "views cells cells"]
    """The greatest depth in each cell."""

    @staticmethod
    def of(run: StoredRun) -> "Survey":
        views = run.training.views.to("cpu")
        chosen = torch.cat(groups_to_match(views)).sort().values
        indices = shown(chosen.tolist(), "Rendering the training views", len(chosen))
        records = [_record(run, index) for index in indices]
        return Survey(chosen.tolist(), views[chosen], *map(torch.stack, zip(*records, strict=True)))

    def look(self, view: int, points: Float[Tensor, "points 3"]) -> tuple[Bool[Tensor, " points"], Tensor]:
        """Which points a view sees, in frame and neither hidden nor masked, and its error there."""
        camera = self.views[view]
        local = camera.to_camera(points)
        fractions = camera.to_pixels(local[:, :2] / local[:, 2:]) / camera.sizes
        columns, rows = (fractions * _CELLS).nan_to_num().clamp(0, _CELLS - 1).long().unbind(-1)
        unhidden = local[:, 2] < _DEPTH_TOLERANCE * self.furthest[view, rows, columns]
        unmasked = ~self.depths[view, rows, columns].isnan()
        return in_frame(camera, local) & unhidden & unmasked, self.errors[view, rows, columns]

    def sees(self, points: Float[Tensor, "points 3"]) -> Bool[Tensor, " points"]:
        seen = torch.zeros(len(points), dtype=torch.bool)
        for view in range(len(self.views)):
            rows = (~seen).nonzero()[:, 0]
            seen[rows] = self.look(view, points[rows])[0]
        return seen

    @cached_property
    def surfaces(self) -> Float[Tensor, "views cells cells 3"]:
        """The point of the world that each cell shows. Not finite where it shows none."""
        cameras, steps = self.views[:, None, None], (torch.arange(_CELLS) + 0.5) / _CELLS
        fractions = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), dim=-1)
        rays = cameras.directions(cameras.to_plane(fractions * cameras.sizes))
        return cameras.centres + rays * (self.depths / (rays * cameras.rotations[..., 2, :]).sum(-1))[..., None]

    @cached_property
    def thin(self) -> Bool[Tensor, "views cells cells"]:
        """What too few cameras see. Error would not tell: what one photograph alone shows is fitted perfectly."""
        rays, drawn = self.surfaces - self.views.centres[:, None, None], self.depths.isfinite()
        thin, numbers = torch.zeros_like(drawn), instants(self.views)  # A rig's camera counts once, not once a frame.
        for number in numbers.unique():
            cells, cameras = drawn & (numbers == number)[:, None, None], (numbers == number).nonzero()[:, 0]
            thin[cells] = self._cameras_up_to_enough(self.surfaces[cells], rays[cells], cameras) < ENOUGH_CAMERAS
        # A lone cell lies on an outline, where the rendered depth falls between two surfaces.
        return thin & (functional.avg_pool2d(thin.float(), 3, stride=1, padding=1, count_include_pad=False) > 0.5)

    def _cameras_up_to_enough(self, points: Tensor, rays: Tensor, cameras: Tensor) -> Int[Tensor, " points"]:
        """Points drop out as they reach enough, and soonest if the views come in no order."""
        counts, rows = torch.zeros(len(points), dtype=torch.long), torch.arange(len(points))
        for view in cameras[torch.randperm(len(cameras), generator=torch.Generator().manual_seed(0))].tolist():
            alike = torch.cosine_similarity(points - self.views[view].centres, rays) > math.cos(math.radians(SAME_SIDE))
            counts[rows] += self.look(view, points)[0] & alike
            wanting = counts[rows] < ENOUGH_CAMERAS
            rows, points, rays = rows[wanting], points[wanting], rays[wanting]
        return counts


def _record(run: StoredRun, index: int) -> tuple[Tensor, ...]:
    """Passers-by that training left out are no error of the scene."""
    view = Comparison.of(run, index)
    view = view.within(kept_pixels(run.model.corrections.hidden[index], *view.depth.shape).cpu())
    depth = view.depth.where(view.mask[..., 0] > 0, torch.nan)
    return (
        torch.tensor(view.fitted_psnr),
        functional.adaptive_avg_pool2d(view.errors[None], _CELLS)[0],
        functional.interpolate(depth[None, None], _CELLS, mode="nearest-exact")[0, 0],
        functional.adaptive_max_pool2d(view.depth[None], _CELLS)[0],
    )
