"""The default growth rule: it spends a budget where the error is, a little at a time, and resets no opacities."""

from dataclasses import dataclass, field

import torch

from lpm_nerfstudio.density.growth import GrowthRule, add_offspring, remove_non_finite
from lpm_nerfstudio.density.operations import Offspring, split_lengthwise
from lpm_nerfstudio.density.population import Marked, Population, State, highest
from lpm_nerfstudio.views import Views


@dataclass
class SampledStrategy(GrowthRule):
    """The threshold says how many Gaussians are added. Those to split are sampled by squared gradient."""

    growth_share: float = 0.15
    """New Gaussians in a refinement, for each whose gradient is above the threshold."""
    prune_scale3d: float | None = None
    """Culls Gaussians that are longer than this share of the scene's scale."""
    prune_scale2d: float | None = None
    """Culls Gaussians whose radius on screen is more than this share of the image."""
    _steps_per_pass: float | None = field(default=None, init=False)

    RESOLUTION_STEPS = 1_500
    UPDATES_VISIBLE_ONLY = True

    @classmethod
    def defaults(cls, run_length: int) -> dict[str, float]:
        own = {"refine_every": max(20, run_length // 60), "prune_opa": 0.01, "opacity_penalty": 0.01}
        return super().defaults(run_length) | own | {"growth_share": cls.growth_share}

    def use_views(self, views: Views, ranks: int = 1) -> None:
        super().use_views(views, ranks)
        self._steps_per_pass = len(views) / ranks

    def initialize_state(self, scene_scale: float = 1.0) -> State:
        return super().initialize_state(scene_scale) | ({} if self.prune_scale2d is None else {"radii": None})

    def _grow_and_cull(self, population: Population, step: int) -> None:
        remove_non_finite(population)
        state = population.state
        state["idle"] = (state["grad2d"] == 0) * (state.get("idle", 0) + state["steps_gathered"])
        add_offspring(population, self._offspring(population, step))
        population.replace(self._culled(population), [])

    def _offspring(self, population: Population, step: int) -> Offspring:
        gradients, culled = population.gradients.nan_to_num(0.0), self._culled(population)
        wanted = round(self.growth_share * int((gradients > self.grow_grad2d).sum()))
        # Spent at this pace, the budget lasts until the last refinement, and most of it is in use early.
        refinements_left = (self.refine_stop_iter - 1 - step) // self.refine_every + 1
        allowed = 2 * (self.room(population) + int(culled.sum())) // (refinements_left + 1)
        # The highest of these are a sample with probability proportional to the squared gradient.
        sampling_keys = gradients.square() / torch.empty_like(gradients).exponential_()
        return split_lengthwise(population, highest(sampling_keys, (gradients > 0) & ~culled, min(wanted, allowed)))

    def _culled(self, population: Population) -> Marked:
        culled = torch.zeros_like(population.opacities, dtype=torch.bool)
        if self._steps_per_pass is not None:  # What no view has drawn for two passes would show only from elsewhere.
            culled |= population.state["idle"] > 2 * self._steps_per_pass
        if self.prune_scale3d is not None:
            culled |= population.sizes > self.prune_scale3d * population.state["scene_scale"]
        if self.prune_scale2d is not None:
            culled |= population.state["radii"] > self.prune_scale2d
        return self._without_sky(population, culled) | (population.opacities < self.prune_opa)

    def _densify_in_zones(self, population: Population, chosen: Marked) -> Offspring:
        return split_lengthwise(population, chosen)
