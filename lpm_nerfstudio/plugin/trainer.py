"""Nerfstudio's trainer, with a loop that can be stopped at any step and resumed exactly.

Nerfstudio's own loop cannot be used: it adds a resumed run's steps on top, and cannot change its length as it goes.
"""

import gc
import signal
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Literal

import torch
from nerfstudio.engine.callbacks import TrainingCallbackAttributes, TrainingCallbackLocation
from nerfstudio.engine.trainer import Trainer
from nerfstudio.utils import writer
from nerfstudio.utils.misc import step_check
from nerfstudio.utils.rich_utils import CONSOLE

from lpm_nerfstudio import schedule
from lpm_nerfstudio.density.population import Population
from lpm_nerfstudio.errors import exit_on_user_error
from lpm_nerfstudio.health import describe_device
from lpm_nerfstudio.plugin.flags import raised_rates
from lpm_nerfstudio.plugin.pipeline import LpmPipeline
from lpm_nerfstudio.plugin.ranks.job import Ranks, SeveralRanks
from lpm_nerfstudio.plugin.run_config import LpmTrainerConfig
from lpm_nerfstudio.plugin.runs.checkpoints import Checkpoint, restore_training_state, training_state
from lpm_nerfstudio.plugin.runs.console import deferred_signals, stop
from lpm_nerfstudio.plugin.runs.folder import RunFolder
from lpm_nerfstudio.plugin.runs.forecast import Deadline, Forecast
from lpm_nerfstudio.plugin.runs.origin import Origin
from lpm_nerfstudio.plugin.runs.progress import Progress, summarise
from lpm_nerfstudio.plugin.runs.step import DivergenceCheck, Outcome
from lpm_nerfstudio.plugin.runs.warm_start import warm_start
from lpm_nerfstudio.plugin.viewer.outputs import LoggedPictures
from lpm_nerfstudio.plugin.viewer.viewer import LpmViewer, start_viewer
from lpm_nerfstudio.render.scratch import release_scratch
from lpm_nerfstudio.render.threads import on_free_cores

_PAUSE = 0.01


class LpmTrainer(Trainer):
    """`_start_step` is always the next step to take. Of several ranks, only the first logs, evaluates and saves."""

    config: LpmTrainerConfig
    pipeline: LpmPipeline
    viewer_state: LpmViewer | None  # type: ignore[assignment]

    def __init__(self, config: LpmTrainerConfig, local_rank: int = 0, world_size: int = 1) -> None:
        self.ranks = SeveralRanks(config, local_rank) if config.machine.ranks > 1 else Ranks(config)
        with CONSOLE.capture(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about a gradient scaler that is never used
            super().__init__(config, local_rank, self.ranks.count)
        self.stop_training, self.train_seconds = False, 0.0
        self._signals: list[signal.Signals] = []
        self._deadline: Deadline | None = None

    @exit_on_user_error()
    def setup(self, test_mode: Literal["test", "val", "inference"] = "test") -> None:
        """Holds out the views that `ns-eval` scores, so that the two agree."""
        extension = self.config.pipeline.datamanager.extension
        started = time.perf_counter() - (extension.seconds if extension else 0)
        with self.ranks.working():
            if not self.ranks.is_first:
                return self._load(test_mode)
            folder = self._folder = RunFolder(self.config)
            self.base_dir, self.checkpoint_dir = folder.path, self.config.get_checkpoint_dir()
            with folder.starting():
                devices = describe_device(self.device, self.world_size)
                print(f"Training {self.config.method_name} on {devices}, in {self.base_dir}")
                if self.config.origin is None:
                    folder.write_config()  # so that a run that is killed while posing can be resumed
                self._load(test_mode)
                self._divergence = DivergenceCheck(self.pipeline, raised_rates(self.config))
                self._pictures = LoggedPictures(self.pipeline)
                folder.write_cameras(self.pipeline.datamanager)
                if self._start_step > 0:
                    folder.saved_step = self.step if self.config.is_in_place else None
                    self.save_checkpoint(self.step)
                folder.write_config()  # Last: with a config and no checkpoint, a branch would resume from nothing.
                if self.config.is_viewer_enabled():
                    self.viewer_state = start_viewer(self)
        self.setup_seconds = time.perf_counter() - started

    def _load(self, test_mode: str) -> None:
        config = self.config
        origin, config.origin = config.origin, None  # The checkpoint's memory goes when this returns.
        checkpoint = origin.checkpoint if origin and self.ranks.is_first else None  # The first sends it to the others.
        if follows_capture := config.max_num_iterations is None:
            config.fit_schedules(schedule.FULL_RUN)  # The model is built before the views are known.
        self.pipeline = self.ranks.make_pipeline(self.device, test_mode)
        datamanager, model = self.pipeline.datamanager, self.pipeline.model
        if follows_capture:
            config.fit_schedules(self._default_length())
            views = len(datamanager.train_dataset)
            print(f"Planning {config.length:,} steps for {views:,} views. Change that with --max-num-iterations.")
        elif config.longest_run and config.longest_run_follows_capture:
            config.longest_run = max(config.longest_run, self._default_length())
        if origin and checkpoint:
            if config.pipeline.datamanager.extension is None:
                origin.require_steps_left(config.length)
            origin.require_same_frame(datamanager.train_dataparser_outputs)
        datamanager.cached_train  # noqa: B018  A broken image must stop the run now.
        matches = self.ranks.match(datamanager) if model.config.lpm.enabled else None
        with on_free_cores():
            model.use_capture(datamanager.train_dataset.cameras, matches, datamanager.photograph)
        model.follow_schedules(self.ranks.count)
        if origin and checkpoint:
            self._continue(origin, checkpoint)
        else:
            self.optimizers = self.setup_optimizers()
        (self._start_step,) = self.ranks.highest(self._start_step)
        self._stepper = self.ranks.make_stepper(self.pipeline, self.optimizers)
        self._forecast = Forecast(self.pipeline)
        attributes = TrainingCallbackAttributes(self.optimizers, self.grad_scaler, self.pipeline, self)
        self.callbacks = self.pipeline.get_training_callbacks(attributes)

    def _default_length(self) -> int:
        views = self.pipeline.training_views()
        return schedule.default_length(len(views), views.mean_pixels) // self.ranks.count

    def _continue(self, origin: Origin, checkpoint: Checkpoint) -> None:
        model = self.pipeline.model
        if extension := self.config.pipeline.datamanager.extension:
            print(*extension.notes, f"Starting from the Gaussians of {origin.folder}", sep="\n")
            warm_start(self.pipeline, checkpoint["pipeline"], extension)
            self.optimizers = self.setup_optimizers()
        elif origin.is_splatfacto:
            self.pipeline.load_pipeline(checkpoint["pipeline"], 0)
            self.optimizers = self.setup_optimizers()
            print(f"Starting from the {model.num_points:,} Gaussians of {origin.folder}")
        else:
            self.step, self.train_seconds = checkpoint["step"], checkpoint["train_seconds"]
            self.optimizers = restore_training_state(checkpoint, self.pipeline, self.setup_optimizers)
            print(f"Resuming {origin.folder} after step {self.step:,} of {self.config.length:,}")
        if (cap := model.config.max_gs_num) is not None and model.num_points > cap:
            Population(model.gauss_params, self.optimizers.optimizers, model.strategy_state).keep_at_most(cap)
        self._start_step = self.step + 1  # Trained Gaussians skip step 0, which would reset every opacity.

    @exit_on_user_error()
    def train(self) -> None:
        with self.ranks.working(), _imports_frozen(), on_free_cores():
            if not self.ranks.is_first:
                return self._run_steps()
            with self._folder.training():
                self._deadline = self._make_deadline()
                with Progress(self.config, self._forecast, self._start_step, self.train_seconds) as self._progress:
                    self._run_steps()
                self.training_state = "completed"
                with self.train_lock:
                    self._run_callbacks(TrainingCallbackLocation.AFTER_TRAIN)
                    summarise(self.pipeline, self.base_dir, self._start_step, self.train_seconds, self.setup_seconds)
        if self.viewer_state is not None:
            self._finish_viewer()

    def _make_deadline(self) -> Deadline | None:
        """The minutes count this command from its start, and the training of the run that it resumes."""
        if (minutes := self.config.max_minutes) is None:
            return None
        seconds = 60 * minutes - self.train_seconds - (time.time() - self.config.started_at)
        if seconds > 0:
            print(f"Fitting the run into the {timedelta(seconds=round(seconds))} that are left of --max-minutes.")
        else:
            print("No time is left of --max-minutes, so the run ends as soon as it can.")
        return Deadline(self._forecast, seconds, self.config.longest_run or self.config.length)

    def _run_steps(self) -> None:
        # The first step may compile for minutes, and until it is over a signal has nothing to wait for.
        if self._may_go_on():
            self._advance()
        with deferred_signals() as self._signals:
            while self._may_go_on():
                self._advance()
            if self.ranks.is_first and self._start_step > 0:
                self.save_checkpoint(self._start_step - 1)
            self.ranks.leave()
        if self._signals:
            stop(self._signals[0], self._folder.how_to_resume() if self.ranks.is_first else "")

    def _may_go_on(self) -> bool:
        """Waits out a pause. The ranks agree here on signals, which stop them all, and on the run's length."""
        while self._start_step < self.config.length:
            is_paused = self.ranks.is_first and self.training_state == "paused"
            own = max(self._signals, default=0), self.stop_training, is_paused, self._wanted_length()
            kind, stopped, paused, length = self.ranks.highest(*own)
            if length and length != self.config.length:
                self._change_length(length)
            if kind:
                self._signals.append(signal.Signals(kind))
            if kind or stopped or not paused:
                return not (kind or stopped)
            time.sleep(_PAUSE)
            if self._deadline:
                self._deadline.postpone(_PAUSE)
        return False

    def _wanted_length(self) -> int:
        if self._deadline is None:
            return 0
        with self.train_lock:  # The forecast may draw.
            return self._deadline.length(self._start_step, self.config.length)

    def _change_length(self, length: int) -> None:
        self.config.fit_schedules(length)
        self.pipeline.model.follow_schedules(self.ranks.count)
        self._stepper.follow_schedules()

    def _advance(self) -> None:
        self.step = step = self._start_step
        with self._forecast.timing(step):
            with self.train_lock:
                self._take_step()
            self._start_step += 1
            self._update_viewer_state(step)
        if self.ranks.is_first:
            with self.train_lock:  # The forecast may draw.
                self._progress.print_line(step)
            self._evaluate()
            if self._folder.is_checkpoint_due(step):
                self.save_checkpoint(step)

    def _take_step(self) -> None:
        started, step = time.perf_counter(), self.step
        self._run_callbacks(TrainingCallbackLocation.BEFORE_TRAIN_ITERATION)
        _, losses, metrics = self.train_iteration(step)
        self.ranks.refine(step, partial(self._run_callbacks, TrainingCallbackLocation.AFTER_TRAIN_ITERATION))
        if not self.ranks.is_first:
            return
        self._divergence.check_count(step)
        figures = self._progress.is_due(step) and self._stepper.figures(losses, metrics, self.config.log_gradients)
        self.train_seconds += time.perf_counter() - started  # after the figures, which wait for a GPU
        if figures:
            self._divergence.check_loss(sum(figures["Train Loss Dict"].values()), step)
            pixels = self.pipeline.datamanager.get_train_rays_per_batch()
            self._progress.record(step, self.train_seconds, pixels, figures)

    def train_iteration(self, step: int) -> Outcome:
        return self._stepper(step)

    def _run_callbacks(self, location: TrainingCallbackLocation) -> None:
        for callback in self.callbacks:
            callback.run_callback_at_location(self.step, location)

    def _evaluate(self) -> None:
        config = self.config
        intervals = config.steps_per_eval_batch, config.steps_per_eval_image, config.steps_per_eval_all_images
        if any(step_check(self.step, interval) for interval in intervals) and self.pipeline.datamanager.eval_dataset:
            # Building LPIPS draws random numbers.
            with self.train_lock, torch.random.fork_rng(devices=[]), torch.no_grad():
                self.eval_iteration(self.step)
            writer.write_out_storage()
        if step_check(self.step, config.steps_per_eval_image) and self._progress.takes_pictures:
            with self.train_lock:
                self._pictures.write(self.step)

    def save_checkpoint(self, step: int) -> None:
        with self.train_lock:
            if step != self._folder.saved_step:
                release_scratch()
                self._divergence.check_scene(step)
                if self._deadline is not None:
                    self._folder.write_config()  # with the length that is now planned
                self._folder.write_checkpoint(training_state(self.pipeline, self.optimizers, step, self.train_seconds))

    def _update_viewer_state(self, step: int) -> None:
        if self.viewer_state is not None and self.viewer_state.render_statemachines:
            super()._update_viewer_state(step)
            time.sleep(0.001)  # Locks are not fair: without a gap, a browser's frame would never get its turn.

    def _finish_viewer(self) -> None:
        """It stays open if there is a terminal to stop it from."""
        assert self.viewer_state is not None
        self.viewer_state.training_complete()
        if sys.stdin is not None and sys.stdin.isatty() and not self.config.viewer.quit_on_train_completion:
            with suppress(KeyboardInterrupt):
                self._train_complete_viewer()


@contextmanager
def _imports_frozen() -> Iterator[None]:
    """Each full garbage collection would otherwise walk everything that nerfstudio imports."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
