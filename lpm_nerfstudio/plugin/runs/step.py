"""One step of optimisation, and the checks that it has not ruined the scene."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from nerfstudio.engine.optimizers import Optimizers
from torch import Tensor

from lpm_nerfstudio.density.population import finite_rows
from lpm_nerfstudio.density.visibility import BlockIndex
from lpm_nerfstudio.errors import UserError, is_out_of_memory
from lpm_nerfstudio.plugin.model_config import AnnealConfig
from lpm_nerfstudio.plugin.pipeline import LpmPipeline
from lpm_nerfstudio.plugin.runs.files import mapped_tensors

MEMORY_ATTEMPTS = 10
_VIEWS_TRIED = 8
_LENGTHS = ("means", "motions")
_STEPS_PER_VISIT = 3
"""A local step stands for this many, since Adam would otherwise have gone on moving them while they are out of view."""

Result = TypeVar("Result")
Outcome = tuple[Tensor, dict[str, Tensor], dict[str, Any]]
"""The loss, its terms, and the metrics."""
Figures = dict[str, dict[str, float]]
"""Numbers to log, under nerfstudio's headings."""


def if_memory_allows(work: Callable[[], Result]) -> Result | None:
    """Its result, or None. By then the exception no longer holds the failed attempt's tensors."""
    try:
        return work()
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
    return None


def fit_to_batch(optimizers: Optimizers, steps: int, names: Iterable[str] | None = None) -> None:
    """Makes one step of Adam like that many, of which each has a part of its gradient."""
    for name in names or optimizers.optimizers:
        (group,) = optimizers.optimizers[name].param_groups
        factor = math.sqrt(steps)
        group["lr"] *= factor
        group["betas"] = tuple(beta**steps for beta in group["betas"])
        if name in optimizers.schedulers:
            optimizers.schedulers[name].base_lrs[0] *= factor


class Stepper:
    """Nerfstudio's `train_iteration`, without mixed precision, and able to repeat a step that ran out of memory."""

    def __init__(self, pipeline: LpmPipeline, optimizers: Optimizers, keeps_gradients: bool = False) -> None:
        self._pipeline, self._model, self._optimizers = pipeline, pipeline.model, optimizers
        self._keeps_gradients = keeps_gradients
        self._block_index: BlockIndex | None = None
        self._harmonics_optimizer: Any = None
        self._choose_shortcuts()

    def _choose_shortcuts(self) -> None:
        """From the cameras and the settings alone, so that a resumed run chooses the same."""
        model, optimizers = self._model, self._optimizers
        if any(optimizers.config[name]["optimizer"].max_norm is not None for name in model.gauss_params):
            return  # Clipping needs whole gradients.
        if model.steps_are_local:
            self._block_index = BlockIndex()
            fit_to_batch(optimizers, _STEPS_PER_VISIT, model.gauss_params)
        elif not self._keeps_gradients:
            self._harmonics_optimizer = optimizers.optimizers["features_rest"]

    def __call__(self, step: int) -> Outcome:
        for _ in range(MEMORY_ATTEMPTS):
            if outcome := if_memory_allows(lambda: self._attempt(step)):
                return outcome
            self._drop_gaussians()
        raise UserError(
            f"Step {step:,} runs out of memory even with {self._model.num_points:,} Gaussians. Free some memory, or "
            "train on smaller images with: capture --downscale-factor N."
        )

    @torch.no_grad()
    def figures(self, losses: dict[str, Tensor], metrics: dict[str, Any], with_gradients: bool) -> Figures:
        """Of the last step. This is the only place where the loop waits for a GPU."""
        model, schedulers = self._model, self._optimizers.schedulers
        counts = {"gaussian_count": model.num_points, "non_finite": model.strategy_state["non_finite"]}
        rates = {name: scheduler.optimizer.param_groups[0]["lr"] for name, scheduler in schedulers.items()}
        groups = {"Train Loss Dict": losses, "Train Metrics Dict": metrics | counts, "learning_rate": rates}
        if with_gradients:
            drawn = {f"gauss_params.{name}": values for name, values in model.info["params"].items()}
            parameters = dict(model.named_parameters()) | drawn
            groups["Gradients"] = {name: p.grad.norm() for name, p in parameters.items() if p.grad is not None}
        return mapped_tensors(groups, Tensor.item)

    def follow_schedules(self) -> None:
        """For when the schedulers' configs have been fitted to another length."""
        for name, scheduler in self._optimizers.schedulers.items():
            config = self._optimizers.config[name]
            refitted = config["scheduler"].setup().get_scheduler(scheduler.optimizer, config["optimizer"].lr)
            scheduler.lr_lambdas = refitted.lr_lambdas

    def _drop_gaussians(self) -> None:
        self._model.strategy.lower_budget(self._model.gauss_params, self._model.optimizers, self._model.strategy_state)

    def _attempt(self, step: int) -> Outcome:
        model = self._model
        self._set_rates(step)
        model.block_index, model.harmonics_optimizer = self._block_index, self._harmonics_optimizer
        try:
            outcome = self._backpropagate(step)
        finally:
            model.block_index = model.harmonics_optimizer = None
        self._update()
        return outcome

    def _backpropagate(self, turn: int) -> Outcome:
        """`turn` is the place in the order of views."""
        self._optimizers.zero_grad_all()
        _, losses, metrics = self._pipeline.get_train_loss_dict(step=turn)
        loss = functools.reduce(torch.add, losses.values())
        loss.backward()
        return loss, losses, metrics

    def _set_rates(self, step: int) -> None:
        """From the step alone, so that a scheduler has no state to save."""
        for name, scheduler in self._optimizers.schedulers.items():
            rate = scheduler.base_lrs[0] * scheduler.lr_lambdas[0](step)
            if isinstance(config := self._optimizers.config[name]["scheduler"], AnnealConfig):
                rate *= config.factor(self._model.num_train_data)
                rate *= self._model.scene_depth if name in _LENGTHS else 1
            scheduler.optimizer.param_groups[0]["lr"] = float(rate)

    @torch.no_grad()
    def _update(self) -> None:
        optimizers = self._optimizers
        # Growth replaces the tensors that nerfstudio noted for clipping.
        optimizers.parameters = {name: each.param_groups[0]["params"] for name, each in optimizers.optimizers.items()}
        optimizers.optimizer_step_all()


class DivergenceCheck:
    """Stops a ruined run before it is saved over a good checkpoint."""

    def __init__(self, pipeline: LpmPipeline, raised_rates: list[str]) -> None:
        """`raised_rates` are the flags of the learning rates that the user has set above their defaults."""
        self._pipeline, self._model, self._raised_rates = pipeline, pipeline.model, raised_rates
        self._removed_earlier = self._removed

    @property
    def _removed(self) -> int:
        return self._model.strategy_state["non_finite"]

    def check_count(self, step: int) -> None:
        if self._model.num_points > 0:
            return
        if self._removed:
            raise self._diverged(step, f"no Gaussians are left, and {self._removed:,} were NaN or infinite")
        raise UserError(
            f"No Gaussians are left at step {step:,}: all were culled as faint or too large. Check that the poses fit "
            "the photographs and that masks leave something, or lower --pipeline.model.cull-alpha-thresh."
        )

    def check_loss(self, loss: float, step: int) -> None:
        if not math.isfinite(loss):
            raise self._diverged(step, f"the loss is {loss}")

    @torch.no_grad()
    def check_scene(self, step: int) -> None:
        model, views = self._model, len(self._pipeline.datamanager.train_dataset)
        finite = int(finite_rows(model.gauss_params.values()).sum())
        lost = model.num_points - finite + self._removed - self._removed_earlier
        if lost > finite:
            raise self._diverged(step, f"{lost:,} of {lost + finite:,} Gaussians became NaN or infinite")
        for name, values in model.named_parameters():
            if not name.startswith("gauss_params.") and not values.isfinite().all():
                raise self._diverged(step, f"{name} is NaN or infinite")
        tried = range(0, views, math.ceil(views / _VIEWS_TRIED))
        if not any(self._pipeline.render_training_view(index)["accumulation"].gt(0).any() for index in tried):
            raise self._diverged(step, "no Gaussian is in view of the training cameras")
        self._removed_earlier = self._removed

    def _diverged(self, step: int, sign: str) -> UserError:
        remedy = "Check that the poses and seed points fit the photographs, and that masks leave something."
        if self._raised_rates:
            remedy = f"Lower {' and '.join(self._raised_rates)}, which you raised."
        return UserError(f"Training diverged by step {step:,}: {sign}. {remedy}")
