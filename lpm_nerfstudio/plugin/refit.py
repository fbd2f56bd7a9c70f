"""A short run of training with no growth, drawn as an ordinary viewer draws.

It lets the Gaussians that are left cover for those that were pruned, and converts those of a host that draws in its
own way (2DGS, Mip-Splatting).
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from jaxtyping import Int
from nerfstudio.models.splatfacto import SH2RGB
from torch import Tensor

from lpm_nerfstudio.capture.progress import shown
from lpm_nerfstudio.density.population import Population
from lpm_nerfstudio.hosts.host import Host
from lpm_nerfstudio.plugin.posed_images import PosedImages
from lpm_nerfstudio.plugin.scores import psnr
from lpm_nerfstudio.plugin.stored_run import StoredRun
from lpm_nerfstudio.render.adam import FusedAdam
from lpm_nerfstudio.render.loss import Image, photometric_loss
from lpm_nerfstudio.render.rasterise import rasterise
from lpm_nerfstudio.render.types import Gaussians
from lpm_nerfstudio.schedule import is_worth_subsampling
from lpm_nerfstudio.view_order import spread_passes

FAINTEST_DRAWN = 1 / 255

_RATES = {"means": 4e-4, "quats": 5e-3, "scales": 2e-2, "opacities": 5e-2, "base_colours": 1e-2, "harmonics": 1e-3}
_BETAS = 0.8, 0.99
_LAST_RATE = 0.05
"""As a share of the first."""
_SUBSAMPLED_SHARE = 0.8
_SHARE_OF_RUN, _FEWEST_STEPS, _MOST_STEPS = 1 / 3, 500, 5000
_WHITE = math.sqrt(math.pi)
"""As a coefficient. Training may make a Gaussian brighter, which web viewers do not draw."""
_MOST_RENDERED_VIEWS = 300
_COMPARED_VIEWS, _ALIKE_PSNR = 6, 50.0


@dataclass(frozen=True)
class Objective:
    """What a refit must match."""

    run: StoredRun
    images: PosedImages
    are_photographs: bool = False
    """The run's own are corrected as they were in training, and their passers-by are left out."""

    @staticmethod
    def photographs(run: StoredRun, antialiased: bool = False) -> "Objective":
        """The training photographs. An instant has few or none, so there the run's own pictures stand in."""
        if run.time is not None:
            return Objective.renderings(run, run.gaussians, antialiased)
        return Objective(run, run.training.as_viewer(antialiased), are_photographs=True)

    @staticmethod
    def renderings(run: StoredRun, gaussians: Gaussians, antialiased: bool = False) -> "Objective":
        """The host's pictures of some Gaussians, from the capture's cameras. It reads no photograph."""
        images = _cameras(run).sample(_MOST_RENDERED_VIEWS).of(gaussians)
        return Objective(run, images.as_viewer(antialiased))

    def compared(self, rendered: Image, index: int, pixels: tuple[slice, ...] = ()) -> tuple[Image, Image]:
        """A rendering of some pixels and what it should be, both black where they do not count."""
        image, mask = self.images.read(index)
        target = image[pixels].to(rendered.device) / 255
        kept = None if mask is None else mask[pixels][..., None].to(rendered)
        if self.are_photographs:
            rendered = self.run.through_bilateral_grid(rendered, index)
            rendered, target, kept = self.run.model.corrections.correct(index, rendered, target, kept)
        target = self.images.over_background(target)
        return (rendered, target) if kept is None else (rendered * kept, target * kept)

    def loss(self, gaussians: Gaussians, index: int, random: torch.Generator, turn: int | None = None) -> Tensor:
        """Given a `turn`, the view is subsampled as in training, unless a host draws it or it is to be blurred."""
        images, model, pinhole = self.images, self.run.model, self.images.pinhole(index)
        config, is_blurred = model.config, self.are_photographs and model.corrections.is_blurred(index)
        must_be_whole = is_blurred or images.rasterise is not rasterise
        if config.background_color == "random" or not self.are_photographs:
            images = replace(images, background=torch.rand(3, generator=random).to(images.background))
        if turn is not None and is_worth_subsampling(pinhole.width, pinhole.height) and not must_be_whole:
            pinhole = pinhole.subsampled(turn)
        rendered = images.draw_from(gaussians, pinhole, least_weight=config.least_weight).colour
        pair = replace(self, images=images).compared(rendered, index, pinhole.pixels)
        return photometric_loss(*pair, config.ssim_lambda, config.large_error_weight)


def _cameras(run: StoredRun) -> PosedImages:
    """To draw from. A rig has one for each of its places, however many instants were filmed there."""
    if (rig := run.model.rig) is None:
        return run.training
    return replace(run.training, paths=[Path()] * len(rig.cameras), views=rig.cameras)


def default_steps(run: StoredRun) -> int:
    return min(max(round(_SHARE_OF_RUN * run.steps), _FEWEST_STEPS), _MOST_STEPS, run.steps)


@torch.no_grad()
def viewers_differ(run: StoredRun, gaussians: Gaussians, antialiased: bool = False) -> bool:
    """Whether an ordinary viewer would draw these Gaussians otherwise than the run's host does."""
    host = _cameras(run).sample(_COMPARED_VIEWS if run.model.rig is None else _MOST_RENDERED_VIEWS)
    viewer = host.as_viewer(antialiased)
    pictures = ((host.draw(gaussians, i).colour, viewer.draw(gaussians, i).colour) for i in range(len(host)))
    return any(psnr(*pair) < _ALIKE_PSNR for pair in pictures)


def convert_for_viewers(run: StoredRun) -> None:
    """Gives the run's model plain Gaussians that look as its host's did, for `ns-export` to write."""
    gaussians = run.gaussians[run.gaussians.opacities >= FAINTEST_DRAWN]
    if not viewers_differ(run, gaussians):
        return
    refit, steps = Refit(gaussians, Objective.renderings(run, gaussians)), default_steps(run)
    print(f"Converting the Gaussians to those that viewers draw, with a refit of {steps:,} steps.", flush=True)
    for step in shown(range(steps), "Refitting", steps):
        refit.step(step / steps)
    model, fitted = run.model, refit.gaussians
    model.host, harmonics = Host(), fitted.means.new_zeros(len(fitted), *model.features_rest.shape[1:])
    harmonics[:, : fitted.harmonics.shape[1]] = fitted.harmonics
    colours = fitted.base_colours if model.config.sh_degree else SH2RGB(fitted.base_colours).logit(eps=1e-7)
    shapes = {"means": fitted.means, "quats": fitted.quats, "scales": fitted.log_scales}
    looks = {"opacities": fitted.opacity_logits[:, None], "features_dc": colours, "features_rest": harmonics}
    model.gauss_params.update(shapes | looks)


class Refit:
    """Works on a copy of the Gaussians. The same inputs give the same result."""

    def __init__(self, gaussians: Gaussians, objective: Objective, max_scale: float = math.inf) -> None:
        raw = vars(gaussians) | {"scales": gaussians.log_scales, "opacities": gaussians.opacity_logits}
        params: dict = {name: torch.nn.Parameter(values.detach().clone()) for name, values in raw.items()}
        optimizers: dict = {
            name: FusedAdam([values], _RATES[name], 1e-15, betas=_BETAS) for name, values in params.items()
        }
        self._population, self._max_scale = Population(params, optimizers, {}), max_scale
        self._objective, self._random = objective, torch.Generator().manual_seed(0)
        self._rates = _RATES | {"means": _RATES["means"] * objective.run.model.scene_depth}
        passes = enumerate(spread_passes(objective.images.views, seed=0))
        self._visits = ((visit, view) for visit, views in passes for view in views)
        self._clear_near_plane()

    @property
    def gaussians(self) -> Gaussians:
        return Gaussians(*(values.detach() for values in vars(self._activated()).values()))

    def keep(self, chosen: Int[Tensor, " kept"]) -> None:
        removed = torch.ones(len(self._population), dtype=torch.bool, device=chosen.device)
        self._population.replace(removed.index_fill_(0, chosen, False), [])

    def step(self, progress: float) -> None:
        """`progress` goes from 0 to 1. The rates hold for the first half, and then fall."""
        visit, view = next(self._visits)
        turn = view + visit if progress < _SUBSAMPLED_SHARE else None
        self._objective.loss(self._activated(), view, self._random, turn).backward()
        self._hold_unseen_sky()
        for name, optimizer in self._population.optimizers.items():
            optimizer.param_groups[0]["lr"] = self._rates[name] * _LAST_RATE ** max(0, 2 * progress - 1)
            optimizer.step()
            optimizer.zero_grad()
        self._population.params["base_colours"].data.clamp_(max=_WHITE)
        self._population.params["scales"].data.clamp_(max=math.log(self._max_scale))
        self._clear_near_plane()

    def _hold_unseen_sky(self) -> None:
        """It shows only through walls, whose colours it would learn."""
        dome, params = self._objective.run.dome, self._population.params
        if dome.exists:
            rows = dome.is_unseen(params["means"]).nonzero()[:, 0]
            for values in params.values():
                if values.grad is not None:
                    values.grad.index_fill_(0, rows, 0)

    def _clear_near_plane(self) -> None:
        """Training clears a rig's by where Gaussians are at their own times, and a file is of one instant."""
        if (rig := self._objective.run.model.rig) is not None:
            rows = {name: values.data for name, values in self._population.params.items()}
            rig.clear_near_plane(rows | {"opacities": rows["opacities"][:, None]})

    def _activated(self) -> Gaussians:
        raw = Gaussians(**self._population.params)
        return replace(raw, scales=raw.scales.exp(), opacities=raw.opacities.sigmoid())
