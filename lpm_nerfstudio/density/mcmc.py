"""gsplat's `MCMCStrategy` (Kheradmand et al., NeurIPS 2024) in plain torch, since two of its functions need CUDA."""

import math
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lpm_nerfstudio.density.growth import GrowthRule, remove_non_finite
from lpm_nerfstudio.density.operations import axes
from lpm_nerfstudio.density.population import Population, indices
from lpm_nerfstudio.hosts.host import Params
from lpm_nerfstudio.schedule import scaled

_GROWTH = 0.05
_MOST_COPIES = 51


def shared_among(opacities: Float[Tensor, " parents"], copies: Int[Tensor, " parents"]) -> tuple[Tensor, Tensor]:
    """The opacity and the factor on size with which that many copies look like the one Gaussian (equation 9)."""
    copies = copies.clamp(max=_MOST_COPIES).double()[:, None]
    shared = 1 - (1 - opacities.double()[:, None]) ** (1 / copies)
    k = torch.arange(1, _MOST_COPIES + 1, device=copies.device)
    terms = -(-shared * (copies - k + 1) / k).cumprod(-1)  # -C(copies, k) (-shared)ᵏ
    return shared[:, 0].float(), opacities / (terms / k.sqrt()).sum(-1).float()


@dataclass
class McmcStrategy(GrowthRule):
    """Moves dead Gaussians onto live ones and grows to the budget. `refine_every` is only LPM's interval."""

    relocate_every: int = 100
    noise_lr: float = 5e5

    @classmethod
    def defaults(cls, run_length: int) -> dict[str, float]:
        steps = {"refine_stop_iter": scaled(25_000, run_length), "relocate_every": max(10, scaled(100, run_length))}
        weights = {"prune_opa": 0.005, "opacity_penalty": 0.01, "scale_penalty": 0.01, "noise_lr": cls.noise_lr}
        return super().defaults(run_length) | steps | weights

    def penalties(self, params: Params, drawn_opacities: Tensor, axes: int = 3) -> dict[str, Tensor]:
        """Every Gaussian pays, in view or not, since those that fade are moved to where they are needed."""
        opacity = self.opacity_penalty * params["opacities"].sigmoid().mean()
        return {"opacity_penalty": opacity} | self._scale_penalty(params, axes)

    def may_resize_at(self, step: int) -> bool:
        return super().may_resize_at(step) or self._relocates_at(step)

    def _relocates_at(self, step: int) -> bool:
        return self.refine_start_iter < step < self.refine_stop_iter and step % self.relocate_every == 0

    def _perturb(self, population: Population, step: int) -> None:
        super()._perturb(population, step)
        if self._relocates_at(step):
            remove_non_finite(population)
            dead = population.opacities <= self.prune_opa
            self._copy_by_opacity(population, int(dead.sum()), dead)
            growth = min(self.room(population), math.floor(_GROWTH * len(population)))
            self._copy_by_opacity(population, growth, torch.zeros_like(population.opacities, dtype=torch.bool))
        self._add_noise(population)

    def _copy_by_opacity(self, population: Population, count: int, removed: Tensor) -> None:
        alive = indices(~removed)
        if count == 0 or len(alive) == 0:
            return
        ladder = population.opacities[alive].double().cumsum(0)  # `multinomial` stops at 2²⁴ Gaussians
        draws = alive[torch.searchsorted(ladder, ladder[-1] * torch.rand(count, device=alive.device))]
        parents, copies = draws.unique(return_counts=True)
        opacities, factors = shared_among(population.opacities[parents], copies + 1)
        logits = population.params["opacities"]
        logits[parents] = opacities.clamp(min=self.prune_opa).logit(eps=1e-7).view(-1, *logits.shape[1:])
        population.params["scales"][parents] += factors.log()[:, None]
        if removed.any():  # as in gsplat, only moving the dead restarts the parents' moments
            for name in population.params:
                for moment in population.moments(name).values():
                    moment[parents] = 0
        population.replace(removed, [population.rows(draws)], draws)

    def _add_noise(self, population: Population) -> None:
        """Noise with each Gaussian's own covariance, which dies away above the opacity at which it is moved."""
        rate = population.optimizers["means"].param_groups[0]["lr"] * self.noise_lr
        strength = rate * (100 * (0.005 - population.opacities)).sigmoid()
        means, frames = population.params["means"], axes(population.params)
        along_axes = (frames * (torch.randn_like(means) * strength[:, None])[..., None]).sum(-2)
        means.add_((frames * along_axes[:, None]).sum(-1))
