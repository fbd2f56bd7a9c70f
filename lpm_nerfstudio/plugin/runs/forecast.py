"""How long the rest of a run will take, and how many steps fit in the time that is left.

Steps get slower as the resolution and the number of Gaussians rise. So the forecast starts from the recent pace, times
a few views at the resolutions still to come, and extrapolates growth.
"""

import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
import torch

from lpm_nerfstudio.plugin.corrections import planned_surveys
from lpm_nerfstudio.plugin.pipeline import LpmPipeline
from lpm_nerfstudio.plugin.runs.step import if_memory_allows
from lpm_nerfstudio.render.loss import photometric_loss
from lpm_nerfstudio.render.types import Gaussians

_RECENT_STEPS, _FEWEST_STEPS = 200, 5
_TIMED_VIEWS, _THINNED_BY = 4, 4
_OUTLIER = 4
_SURVEY_COST = 0.4  # for each view, in steps at full resolution
_POINTS = 60  # at which the rest of the run is evaluated
_GROWTH_WITH_RESOLUTION = 0.67  # Growth speeds up with the images' width to this power.
_LEAST_GROWTH = 0.5  # over the whole phase of growth, as a share of the Gaussians
_GROWING_REFINEMENTS = 20  # Growth is extrapolated no further ahead, since it flattens however long the run.
_SECONDS_TO_EXIT = 1.5
_SHORTEST_RUN = 10
_STEPS_PER_MINUTE = 1000


@dataclass(frozen=True)
class _Trial:
    """What drawing a view and its backward pass cost, on the forecast's clock."""

    step: int
    by_downscale: dict[int, float]
    each_gaussian: float
    """What one more costs, when the Gaussians cover the same area between them."""


class Forecast:
    def __init__(self, pipeline: LpmPipeline) -> None:
        self._pipeline, self._model = pipeline, pipeline.model
        self._recent: deque[tuple[float, float]] = deque(maxlen=_RECENT_STEPS)
        """The seconds that steps at the present resolution took, by the wall and by `_clock`."""
        self._newer: list[tuple[float, float]] = []
        self._counts: list[int] = []
        self._step, self._downscale = 0, 0
        self._trial: _Trial | None = None
        self._first_view = pipeline.training_pinhole(0)

    def _clock(self) -> float:
        """Costs on a CPU are compared in processor time, which other programs do not disturb."""
        return time.perf_counter() if self._model.device.type == "cuda" else time.process_time()

    @contextmanager
    def timing(self, step: int) -> Iterator[None]:
        started, cost = time.perf_counter(), self._clock()
        yield
        if self._counts:  # The first step also loads or compiles the kernels.
            self._add(self._downscale_at(step), (time.perf_counter() - started, self._clock() - cost))
        self._step = step
        self._counts.append(self._model.num_points)

    def _add(self, downscale: int, timing: tuple[float, float]) -> None:
        """A new resolution takes over once enough of its steps have been timed."""
        (self._recent if downscale == self._downscale else self._newer).append(timing)
        if len(self._newer) == _FEWEST_STEPS:
            self._recent, self._newer, self._downscale = deque(self._newer, _RECENT_STEPS), [], downscale

    def seconds_left(self, length: int) -> float | None:
        """Including the surveys and the final scoring. None until enough steps have been timed."""
        if len(self._recent) < _FEWEST_STEPS:
            return None
        recent = np.array(self._recent)
        # A survey of the photographs takes as long as many steps, and is counted apart.
        seconds, cost = recent[recent[:, 1] <= _OUTLIER * np.percentile(recent[:, 1], 75)].mean(0)
        steps = np.linspace(self._step + 1, length, _POINTS, endpoint=False)
        downscales = np.array([self._downscale_at(int(step)) for step in steps])
        counts = self._model.num_points + self._growth(steps)
        slowdown = np.ones(_POINTS)
        if (counts[-1] > counts[0] or self._downscale > 1) and (trial := self._current_trial(set(downscales))):
            pixels = np.array([trial.by_downscale[each] - trial.by_downscale[self._downscale] for each in downscales])
            gaussians = trial.each_gaussian * (counts - fmean(self._counts[-len(self._recent) :]))
            slowdown += (pixels + gaussians).clip(0) / max(cost, 1e-4)
        surveys = sum(step > self._step for step in planned_surveys(self._pipeline, length))
        views = len(self._pipeline.datamanager.eval_dataset) + _SURVEY_COST * surveys * self._model.num_train_data
        return float(seconds * ((length - self._step - 1) * slowdown.mean() + views * slowdown[-1]))

    def _downscale_at(self, step: int) -> int:
        """Subsampled steps cost what those at a reduced size do."""
        return self._model.config.downscale_at(step) * self._model.config.stride_at(step, self._first_view)

    def _growth(self, steps: np.ndarray) -> np.ndarray:
        """The Gaussians that will have been added by each of these evenly spaced steps."""
        model, rule = self._model, self._model.strategy
        start, stop = rule.refine_start_iter, rule.refine_stop_iter
        span = rule.refine_every * max(1, (self._step - start) // (2 * rule.refine_every))
        earlier = self._counts[max(0, len(self._counts) - 1 - span)]
        rate = max((model.num_points - earlier) / span, _LEAST_GROWTH * model.num_points / max(1, stop - start))
        downscale_at = model.config.downscale_at
        zooms = np.array([downscale_at(max(0, self._step - span // 2)) / downscale_at(int(step)) for step in steps])
        stop = min(stop, self._step + _GROWING_REFINEMENTS * rule.refine_every)
        rates = rate * zooms**_GROWTH_WITH_RESOLUTION * ((start < steps) & (steps < stop))
        return np.minimum(rates.cumsum() * (steps[1] - steps[0]), rule.room(model.population))

    def _current_trial(self, downscales: set[int]) -> _Trial | None:
        trial, downscales = self._trial, downscales | {self._downscale}
        if trial is None or self._step > 3 * trial.step or not downscales <= trial.by_downscale.keys():
            self._trial = if_memory_allows(lambda: self._try(downscales))
        return self._trial

    def _try(self, downscales: set[int]) -> _Trial:
        with self._model.drawing_every_view() if self._model.steps_are_local else nullcontext():
            costs = {downscale: self._cost(int(downscale)) for downscale in sorted(downscales)}
            saved = costs[self._downscale] - self._cost(self._downscale, _THINNED_BY)
        return _Trial(self._step, costs, max(0, saved) / (self._model.num_points * (1 - 1 / _THINNED_BY)))

    def _cost(self, downscale: int, every: int = 1) -> float:
        """Of every so many Gaussians, enlarged to cover the same area. It changes nothing that training uses."""
        model, views, costs = self._model, len(self._pipeline.datamanager.train_dataset), []
        for index in range(0, views, math.ceil(views / _TIMED_VIEWS)):
            camera = self._pipeline.training_pinhole(index).reduced(downscale)
            with torch.no_grad():
                drawn = model._gaussians(camera.time, model._selection(camera)[0])[::every]
                drawn = replace(drawn, scales=drawn.scales * every**0.5)
            gaussians = Gaussians(*(values.detach().contiguous().requires_grad_() for values in vars(drawn).values()))
            started, size = self._synchronised_clock(), (camera.width, camera.height)
            options = {"background": torch.zeros(3, device=model.device), "sh_degree": model.config.sh_degree}
            options["least_weight"] = model.config.least_weight
            colour = model.draw(gaussians, camera.world_to_camera, camera.intrinsics, *size, **options).colour
            photometric_loss(colour, torch.zeros_like(colour), model.config.ssim_lambda).backward()
            costs.append(self._synchronised_clock() - started)
        return fmean(costs)

    def _synchronised_clock(self) -> float:
        if self._model.device.type == "cuda":
            torch.cuda.synchronize(self._model.device)
        return self._clock()


def first_guess(minutes: float) -> int:
    """The steps that fit, before any has been timed."""
    return max(_STEPS_PER_MINUTE // 10, round(_STEPS_PER_MINUTE * minutes))


class Deadline:
    """For `--max-minutes`. It corrects the run's length now and then, so that the run ends on time."""

    def __init__(self, forecast: Forecast, seconds: float, longest: int) -> None:
        self._forecast, self._longest = forecast, longest
        self._started = self._next_plan = time.perf_counter()
        self._end = self._started + seconds - _SECONDS_TO_EXIT

    def postpone(self, seconds: float) -> None:
        self._end += seconds

    def length(self, steps_done: int, length: int) -> int:
        """The run's length from now on."""
        now = time.perf_counter()
        if now >= self._end:
            return min(max(steps_done + 1, _SHORTEST_RUN), length)
        if now < self._next_plan or (needed := self._forecast.seconds_left(length)) is None:
            return length
        self._next_plan = now + min((now - self._started) / 2, (self._end - now) / 6)
        steps_left = round((length - steps_done) * (self._end - now) / needed)
        return min(max(steps_done + max(1, steps_left), _SHORTEST_RUN), self._longest)
