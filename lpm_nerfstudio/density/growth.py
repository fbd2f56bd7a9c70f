"""What the growth rules share: statistics, the budget, recovery from faults, and a place for LPM."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

import torch
from gsplat.strategy import Strategy
from jaxtyping import Float
from torch import Tensor

from lpm_nerfstudio.density.dome import Dome
from lpm_nerfstudio.density.lpm import Lpm, Round, RoundContext
from lpm_nerfstudio.density.operations import Offspring, clone_or_split
from lpm_nerfstudio.density.population import Marked, Optimizers, Population, State, finite_rows
from lpm_nerfstudio.density.priors import penalised_where_drawn
from lpm_nerfstudio.density.statistics import add_saliency, add_screen_statistics
from lpm_nerfstudio.density.visibility import sort_by_position
from lpm_nerfstudio.errors import is_out_of_memory
from lpm_nerfstudio.hosts.host import Params
from lpm_nerfstudio.machine import total_memory
from lpm_nerfstudio.render.scratch import release_scratch
from lpm_nerfstudio.schedule import free_space_steps, scaled
from lpm_nerfstudio.views import Views

_RESET_OPACITY = 0.2  # Splatfacto's
_SHED = 0.1  # of the Gaussians, when memory runs out
_PIXELS_EACH = 24  # or as many as there are views of a place, if that is fewer
_SMALLEST_BUDGET = 100_000
_BYTES_EACH = 2500  # 944 for parameters, gradients and moments; the rest for drawing, images and the system


@dataclass
class GrowthRule(Strategy):
    """A gsplat strategy that keeps to a budget and can hold LPM. Settings that gsplat also has keep its names.

    `step_post_backward` is `refine`, `run_lpm` and `end_step`, which a trainer may also call one by one.
    """

    prune_opa: float = 0.005
    grow_grad2d: float = 0.0002
    refine_start_iter: int = 500
    refine_stop_iter: int = 15_000
    refine_every: int = 100
    refinements_per_reset: int | None = None
    """Between global opacity resets. It overrides gsplat's `reset_every`."""
    absgrad: bool = False
    opacity_penalty: float = 0.0
    scale_penalty: float = 0.0
    max_gaussians: int | None = None
    lpm: Lpm | None = None
    dome: Dome | None = None
    views_per_step: int = field(default=1, init=False)

    RESOLUTION_STEPS: ClassVar[int] = 3_000
    """How long a run of 30,000 steps stays at each reduced resolution."""
    UPDATES_VISIBLE_ONLY: ClassVar[bool] = False
    """Whether neighbours are kept together in memory, and a step may leave alone what its view does not see."""

    @classmethod
    def defaults(cls, run_length: int) -> dict[str, float]:
        """The settings that suit a run of this many steps, with Splatfacto's loss and scale."""
        start, stop = scaled(500, run_length), scaled(15_000, run_length)
        penalties = {"opacity_penalty": 0.0, "scale_penalty": 0.0}
        return {"refine_start_iter": start, "refine_stop_iter": stop, "refine_every": 100, **penalties}

    def use_views(self, views: Views, ranks: int = 1) -> None:
        """Fits the rule to the training cameras, of which each step draws `ranks`."""
        self.views_per_step = ranks

    def default_budget(self, views: Views, share_in_view: float) -> int:
        """The most that their device can hold and the views' pixels justify, if that share of them see a place."""
        overlap = min(max(len(views) * share_in_view, 2), _PIXELS_EACH)
        justified = max(_SMALLEST_BUDGET, int(views.sizes.prod(-1).sum() / overlap))
        return min(memory_budget(views.sizes.device), justified)

    def initialize_state(self, scene_scale: float = 1.0) -> State:
        running: State = {"grad2d": None, "count": None, "error_maps": [], "last_round": {}}
        return running | {"scene_scale": scene_scale, "budget": sys.maxsize, "non_finite": 0, "is_sorted": False}

    def penalties(self, params: Params, drawn_opacities: Tensor, axes: int = 3) -> dict[str, Tensor]:
        """Terms for the loss. The opacity penalty is instead added to the gradient of `drawn_opacities`."""
        if self.opacity_penalty:
            drawn_opacities.register_hook(partial(penalised_where_drawn, weight=self.opacity_penalty))
        return self._scale_penalty(params, axes)

    def observe(
        self,
        state: State,
        step: int,
        view_id: int,
        world_to_camera: Float[Tensor, "4 4"],
        intrinsics: Float[Tensor, "3 3"],
        rendered: Float[Tensor, "height width 3"],
        photograph: Float[Tensor, "height width 3"],
        mask: Float[Tensor, "height width 1"] | None = None,
    ) -> None:
        """Shows LPM this step's picture if a round is near, so that a round need render nothing of its own."""
        steps_to_round = -step % self.refine_every
        if self.lpm is not None and self.refines_at(step + steps_to_round):
            self.lpm.observe(state, steps_to_round, view_id, world_to_camera, intrinsics, rendered, photograph, mask)

    def step_pre_backward(self, params: Params, optimizers: Optimizers, state: State, step: int, info: dict) -> None:
        """Keeps the gradients on screen, and those of the opacities, which a loop may clear too early."""
        info["means2d"].retain_grad()

        def keep(logits: Tensor) -> None:
            info["opacity_gradient"] = logits.grad
            hook.remove()

        hook = params["opacities"].register_post_accumulate_grad_hook(keep)

    def step_post_backward(
        self, params: Params, optimizers: Optimizers, state: State, step: int, info: dict, packed: bool = False
    ) -> None:
        population = Population(params, optimizers, state)
        self.refine(population, step, info)
        self.run_lpm(population, step)
        self.end_step(population, step)

    def refine(self, population: Population, step: int, info: dict) -> None:
        """Gathers this step's statistics and, when a refinement is due, adds and culls Gaussians."""
        if step < self.refine_stop_iter:
            self._within_memory(self.add_statistics, population, info)
            population.state["steps_gathered"] = population.state.get("steps_gathered", 0) + 1
        if self.refines_at(step):
            release_scratch()
            self._within_memory(self._grow_and_cull, population, step)

    def run_lpm(self, population: Population, step: int) -> None:
        """A round follows each refinement, so what it fades has until the next cull to recover."""
        if self.lpm is not None and self.refines_at(step):
            drawn = self.refine_every * self.views_per_step, step * self.views_per_step
            rule = RoundContext(self.grow_grad2d, self._densify_in_zones, self.room(population), *drawn, self.dome)
            self._within_memory(self.lpm.run_round, population, rule)

    def reset_free_space(self, population: Population, step: int, last: int) -> None:
        """Up to step `last`, which a timed run moves as it goes. Like a round, it follows a refinement's cull."""
        if self.lpm is None or step % self.refine_every or not len(population):
            return
        planned = free_space_steps(self.lpm.config.free_space_resets, last)
        due = sum(each < step + self.refine_every for each in planned)
        if due > population.state.get("free_space_resets", due):
            self._within_memory(self.lpm.reset_free_space, population)
        population.state["free_space_resets"] = due

    def end_step(self, population: Population, step: int) -> None:
        if self.refines_at(step):
            for name in "grad2d", "count", "radii":
                if population.state.get(name) is not None:
                    population.state[name].zero_()
            population.state["steps_gathered"] = 0
            torch.cuda.empty_cache()
        if step % self.refine_every == 0:
            self._within_memory(remove_non_finite, population)
        self._within_memory(self._perturb, population, step)
        if self.UPDATES_VISIBLE_ONLY and (self.refines_at(step) or not population.state["is_sorted"]):
            release_scratch()
            self._within_memory(sort_by_position, population)

    def refines_at(self, step: int) -> bool:
        return self.refine_start_iter < step < self.refine_stop_iter and step % self.refine_every == 0

    def may_resize_at(self, step: int) -> bool:
        """Whether Gaussians may be added or removed after this step."""
        return step % self.refine_every == 0

    @property
    def last_round(self) -> Round | None:
        return None if self.lpm is None else self.lpm.last_round

    def budget(self, state: State) -> int:
        return min(state["budget"], self.max_gaussians or sys.maxsize)

    def room(self, population: Population) -> int:
        return max(0, self.budget(population.state) - len(population))

    def add_statistics(self, population: Population, info: dict) -> None:
        add_screen_statistics(population.state, info, self.absgrad, len(population))
        if self.lpm is not None:
            add_saliency(population.state, info, info.get("params", population.params)["opacities"], len(population))

    @torch.no_grad()
    def lower_budget(self, params: Params, optimizers: Optimizers, state: State) -> int:
        """For when memory has run out: drops the faintest Gaussians, and allows no more than are left."""
        population = Population(params, optimizers, state)
        for name, values in params.items():
            values.grad = None
            if len(population.moments(name)) < 2:  # Adam was interrupted while it made them.
                optimizers[name].state.pop(values, None)
        population.keep_at_most(len(population) - int(_SHED * len(population)))
        state["budget"] = len(population)
        print(f"Memory ran out, so training goes on with at most {len(population):,} Gaussians.")
        return len(population)

    def _grow_and_cull(self, population: Population, step: int) -> None:
        """What a rule does in a refinement."""

    def _without_sky(self, population: Population, culled: Marked) -> Marked:
        """The dome's Gaussians are huge, and some are never seen."""
        return culled if self.dome is None else culled & ~self.dome.contains(population.params["means"])

    def _perturb(self, population: Population, step: int) -> None:
        """What a rule does outside its refinements, such as resetting opacities or adding noise."""
        due = self.refinements_per_reset and step % (self.refinements_per_reset * self.refine_every) == 0
        if due and self.refines_at(step):
            population.fade(population.opacities > 0, max(_RESET_OPACITY, 2 * self.prune_opa))

    def _densify_in_zones(self, population: Population, chosen: Marked) -> Offspring:
        return clone_or_split(population, chosen, largest_cloned=0.01 * population.state["scene_scale"])

    def _scale_penalty(self, params: Params, axes: int) -> dict[str, Tensor]:
        if not self.scale_penalty:
            return {}
        return {"scale_penalty": self.scale_penalty * params["scales"][:, :axes].exp().mean()}

    @torch.no_grad()
    def _within_memory(self, operation: Callable[..., None], population: Population, *arguments: object) -> None:
        try:
            return operation(population, *arguments)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
        # Out here, the exception no longer holds the failed copies.
        self.lower_budget(population.params, population.optimizers, population.state)


def memory_budget(device: torch.device) -> int:
    size = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else total_memory()
    return size // _BYTES_EACH


def remove_non_finite(population: Population) -> None:
    broken = ~finite_rows(population.params.values())
    if count := int(broken.sum()):
        population.replace(broken, [])
        population.state["non_finite"] += count


def add_offspring(population: Population, children: Offspring) -> None:
    population.state["grad2d"][children.parents] = 0  # so that LPM does not densify them again
    population.replace(children.replaced, children.rows, children.parents)
