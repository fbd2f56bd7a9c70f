"""A short run of training with no growth, which lets the Gaussians that are left cover for those that went."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from lpm_nerfstudio.density.population import Population
from lpm_nerfstudio.export.splats import Splats
from lpm_nerfstudio.plugin.posed_images import PosedImages
from lpm_nerfstudio.render.adam import FusedAdam
from lpm_nerfstudio.render.loss import Image, photometric_loss

if TYPE_CHECKING:
    from lpm_nerfstudio.plugin.stored_run import StoredRun

_MOST_IMITATED_VIEWS = 100
_RATES = {
    "means": 1.6e-4,
    "quats": 5e-3,
    "log_scales": 2e-2,
    "opacity_logits": 5e-2,
    "base_colours": 1e-2,
    "harmonics": 1e-3,
}
_LAST_RATE = 0.05
"""As a share of the first."""
_WHITE = math.sqrt(math.pi)
"""As a coefficient. Training may make a Gaussian brighter, which web viewers do not draw."""


@dataclass(frozen=True)
class Objective:
    """What the run was trained to match."""

    images: PosedImages
    ssim_weight: float
    has_random_background: bool
    expose: Callable[[Image, int], Image]
    """Gives a rendering the exposure that training learnt for a view."""

    @staticmethod
    def of(run: "StoredRun") -> "Objective":
        """An instant has few photographs or none, so there the run's own pictures stand in for them."""
        config, images, expose = run.model.config, run.training, run.expose
        if run.time is not None:
            _, distinct = np.unique(images.views.world_to_camera.flatten(1).cpu().numpy(), return_index=True, axis=0)
            spread = np.sort(distinct)[:: math.ceil(len(distinct) / _MOST_IMITATED_VIEWS)]
            images, expose = images.only(spread.tolist()).of(run.gaussians), lambda rendered, training_view: rendered
        return Objective(images, config.ssim_lambda, config.background_color == "random", expose)

    def loss(self, splats: Splats, index: int, random: torch.Generator) -> Tensor:
        images = self.images
        if self.has_random_background:
            images = replace(images, background=torch.rand(3, generator=random).to(images.background))
        photograph, mask = images.photograph(index)
        rendered = self.expose(images.draw(splats.activated(), index).colour, index)
        return photometric_loss(rendered * mask, photograph * mask, self.ssim_weight)


class Refit:
    """Works on a copy of the Gaussians. The same inputs give the same result."""

    def __init__(self, splats: Splats, objective: Objective) -> None:
        params = {name: torch.nn.Parameter(values.clone()) for name, values in vars(splats).items()}
        optimizers: dict = {name: FusedAdam([values], _RATES[name], eps=1e-15) for name, values in params.items()}
        self._population = Population(params, optimizers, {})
        self._objective, self._random = objective, torch.Generator().manual_seed(0)
        self._views = self._shuffled_views()

    @property
    def splats(self) -> Splats:
        return Splats(**{name: values.detach() for name, values in self._population.params.items()})

    def keep(self, chosen: Int[Tensor, " kept"]) -> None:
        removed = torch.ones(len(self._population), dtype=torch.bool, device=chosen.device)
        self._population.replace(removed.index_fill_(0, chosen, False), [])

    def step(self, progress: float) -> None:
        """`progress` goes from 0 to 1. The rates hold for the first half, and then fall."""
        self._objective.loss(Splats(**self._population.params), next(self._views), self._random).backward()
        for name, optimizer in self._population.optimizers.items():
            optimizer.param_groups[0]["lr"] = _RATES[name] * _LAST_RATE ** max(0, 2 * progress - 1)
            optimizer.step()
            optimizer.zero_grad()
        self.splats.base_colours.clamp_(max=_WHITE)

    def _shuffled_views(self) -> Iterator[int]:
        while True:
            yield from torch.randperm(len(self._objective.images), generator=self._random).tolist()
