"""The growth rule of 3DGS and Splatfacto: a threshold on the gradient, and a global opacity reset."""

import math
from dataclasses import dataclass

import torch
from gsplat.strategy import DefaultStrategy
from gsplat.strategy.ops import reset_opa

from lpm_nerfstudio.density.growth import GrowthRule, add_offspring, memory_budget, remove_non_finite
from lpm_nerfstudio.density.lpm import Lpm
from lpm_nerfstudio.density.operations import Offspring, clone_or_split, cloned_and_split
from lpm_nerfstudio.density.population import Marked, Population, State, highest, indices
from lpm_nerfstudio.schedule import scaled
from lpm_nerfstudio.views import Matches, Views


@dataclass
class ThresholdStrategy(GrowthRule, DefaultStrategy):
    """gsplat's `DefaultStrategy`, with its settings, within a budget."""

    def __post_init__(self) -> None:
        self._count_reset_in_steps()

    @classmethod
    def defaults(cls, run_length: int) -> dict[str, float]:
        sizes = {"grow_scale3d": 0.01, "grow_scale2d": 0.05, "prune_scale3d": 0.5, "prune_scale2d": 0.15}
        resets = {"refinements_per_reset": 30, "refine_scale2d_stop_iter": scaled(4_000, run_length)}
        return super().defaults(run_length) | sizes | resets | {"prune_opa": 0.1}

    def use_views(self, views: Views, ranks: int = 1) -> None:
        """After a reset Splatfacto waits until it has seen every view, which with thousands would be for ever."""
        super().use_views(views, ranks)
        self._count_reset_in_steps()
        one_pass = math.ceil(len(views) / ranks) + self.refine_every
        self.pause_refine_after_reset = min(one_pass, self.reset_every // 2, self.refine_stop_iter // 2)

    def default_budget(self, views: Views, share_in_view: float) -> int:
        return memory_budget(views.sizes.device)

    def initialize_state(self, scene_scale: float = 1.0) -> State:
        return super().initialize_state(scene_scale) | ({"radii": None} if self.refine_scale2d_stop_iter else {})

    def refines_at(self, step: int) -> bool:
        return super().refines_at(step) and step % self.reset_every >= self.pause_refine_after_reset

    def _count_reset_in_steps(self) -> None:
        if self.refinements_per_reset is not None:
            self.reset_every = self.refinements_per_reset * self.refine_every

    def _grow_and_cull(self, population: Population, step: int) -> None:
        remove_non_finite(population)
        add_offspring(population, self._offspring(population, step))
        population.replace(self._culled(population, step), [])

    def _offspring(self, population: Population, step: int) -> Offspring:
        """If the budget is short, the highest gradients go first."""
        gradients = population.gradients
        small = population.sizes <= self.grow_scale3d * population.state["scene_scale"]
        cloned, split = (gradients > self.grow_grad2d) & small, (gradients > self.grow_grad2d) & ~small
        if step < self.refine_scale2d_stop_iter:
            split |= population.state["radii"] > self.grow_scale2d
        cloned, split = highest(gradients.repeat(2), torch.cat([cloned, split]), self.room(population)).view(2, -1)
        return cloned_and_split(population, population.rows(indices(cloned)), indices(cloned), split)

    def _culled(self, population: Population, step: int) -> Marked:
        faint = population.opacities < self.prune_opa
        if step <= self.reset_every:
            return faint
        large = population.sizes > self.prune_scale3d * population.state["scene_scale"]
        if step < self.refine_scale2d_stop_iter:
            large |= population.state["radii"] > self.prune_scale2d
        return faint | self._without_sky(population, large)

    def _perturb(self, population: Population, step: int) -> None:
        if step % self.reset_every == 0 and step < self.refine_stop_iter:
            reset_opa(population.params, population.optimizers, population.state, value=2 * self.prune_opa)

    def _densify_in_zones(self, population: Population, chosen: Marked) -> Offspring:
        return clone_or_split(population, chosen, largest_cloned=self.grow_scale3d * population.state["scene_scale"])


@dataclass
class LpmStrategy(ThresholdStrategy):
    """The paper's method, in place of gsplat's `DefaultStrategy`. Call `observe` on every step."""

    views: Views | None = None
    """The training cameras."""
    matches: Matches | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.views is not None and self.matches is not None:
            self.lpm = Lpm(self.views, self.matches)
