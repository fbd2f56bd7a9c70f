"""One step on several views, of which each rank draws one."""

from dataclasses import dataclass

import torch
from nerfstudio.engine.optimizers import Optimizers
from torch import Tensor

from lpm_nerfstudio.density.population import Population
from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.plugin.pipeline import LpmPipeline
from lpm_nerfstudio.plugin.ranks.group import Group
from lpm_nerfstudio.plugin.ranks.replica import Replica
from lpm_nerfstudio.plugin.runs.files import mapped_tensors
from lpm_nerfstudio.plugin.runs.step import Outcome, Stepper, if_memory_allows
from lpm_nerfstudio.zones.error_maps import latest_of_each_view

_MAXIMA = ("radii",)
_FROM_SHARED_GRADIENTS = ("saliency", "visits")
"""Every other statistic of the strategy is a sum over views."""


@dataclass(frozen=True)
class _Contribution:
    """What a rank has from its view."""

    outcome: Outcome
    sums: Tensor
    """All that is added up, end to end, so that it takes one collective."""
    parts: dict[tuple[str, str], Tensor]
    """Views of `sums`, by kind and name."""
    maxima: dict[str, Tensor]


class SharedStepper(Stepper):
    """After each step the first rank holds all that the others have learnt, so its checkpoint is the whole job's."""

    def __init__(self, pipeline: LpmPipeline, optimizers: Optimizers, ranks: Group, replica: Replica) -> None:
        super().__init__(pipeline, optimizers)
        self._ranks, self._replica = ranks, replica
        self._has_moments = False

    def _choose_shortcuts(self) -> None:
        """None, because the ranks add up whole gradients."""

    def _drop_gaussians(self) -> None:
        self._replica.drop_gaussians()
        self._replica.copy_first()

    def _attempt(self, step: int) -> Outcome:
        """If one rank runs out of memory, all of them do."""
        ranks, state = self._ranks, self._model.strategy_state
        own = if_memory_allows(lambda: self._draw(step))
        size, has_maps = len(own.sums) if own else 0, not ranks.is_first and bool(state["error_maps"])
        any_failed, most, negated_least, any_has_maps = ranks.highest(own is None, size, -size, has_maps)
        # The sizes differ if a rank's strategy has had to drop Gaussians.
        if own is None or any_failed or most != -negated_least:
            raise MemoryError
        ranks.add_up(own.sums)
        for values in own.maxima.values():
            ranks.keep_largest(values)
        if any_has_maps:
            self._collect_error_maps()
        self._set_rates(step)
        failed = if_memory_allows(lambda: self._apply(own)) is None
        # Only Adam's first update allocates, so later ones are not worth a message.
        if not self._has_moments and any(ranks.highest(failed)):
            raise MemoryError
        if failed:
            raise UserError(f"Memory ran out in step {step:,}. Free some, or lower --pipeline.model.max-gs-num.")
        self._has_moments = True
        return own.outcome

    def _draw(self, step: int) -> _Contribution:
        model, ranks = self._model, self._ranks
        outcome = self._backpropagate(step * ranks.count + ranks.rank)  # the views that one process would take in turn
        with torch.no_grad():
            statistics = self._statistics(step)
            maxima = {name: statistics.pop(name) for name in _MAXIMA if name in statistics}
            parts = {("gradient", name): each.grad for name, each in model.named_parameters() if each.grad is not None}
            parts |= {("statistic", name): values for name, values in statistics.items()}
            sums = torch.cat([values.flatten().float() for values in parts.values()])
        pieces = zip(parts.items(), sums.split([values.numel() for values in parts.values()]), strict=True)
        return _Contribution(outcome, sums, {key: piece.view(like.shape) for (key, like), piece in pieces}, maxima)

    def _statistics(self, step: int) -> dict[str, Tensor]:
        """Of this view alone, from gradients that are not yet averaged: so the threshold of growth means the same."""
        model, strategy = self._model, self._model.strategy
        if step >= strategy.refine_stop_iter:
            return {}
        fresh = {name: None if torch.is_tensor(value) else value for name, value in model.strategy_state.items()}
        strategy.add_statistics(Population(model.gauss_params, {}, fresh), model.info)
        found = {name: values for name in sorted(fresh) if isinstance(values := fresh[name], Tensor)}
        found = {name: values for name, values in found.items() if name not in _FROM_SHARED_GRADIENTS}
        # The first rank's strategy counts its own view, as it does alone.
        return mapped_tensors(found, torch.Tensor.zero_) if self._ranks.is_first else found

    @torch.no_grad()
    def _apply(self, total: _Contribution) -> bool:
        state, count = self._model.strategy_state, self._ranks.count
        for (kind, name), values in total.parts.items():
            if kind == "gradient":
                self._model.get_parameter(name).grad = values.div_(count)
            elif self._ranks.is_first:
                state[name] = values.clone() if state.get(name) is None else state[name].add_(values)
        for name, values in total.maxima.items():
            state[name] = values if state.get(name) is None else torch.maximum(state[name], values, out=values)
        self._update()
        return True

    def _collect_error_maps(self) -> None:
        """A round has as many as on one device: the latest, whichever rank drew them."""
        ranks, state = self._ranks, self._model.strategy_state
        own, state["error_maps"] = state["error_maps"], []
        by_rank: list[list[dict]] = ranks.messages([] if ranks.is_first else own)
        theirs = [each for maps in by_rank for each in maps]
        if ranks.is_first:
            maps = own + mapped_tensors(theirs, lambda values: values.to(self._model.device))
            state["error_maps"] = latest_of_each_view(maps, self._model.config.lpm.views_per_round)
