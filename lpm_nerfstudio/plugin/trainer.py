"""Nerfstudio's trainer, with a loop that can be stopped at any step and resumed exactly."""

import gc
import signal
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal

import torch
from nerfstudio.engine.callbacks import TrainingCallbackAttributes, TrainingCallbackLocation
from nerfstudio.engine.trainer import Trainer
from nerfstudio.utils import writer
from nerfstudio.utils.misc import step_check
from nerfstudio.utils.rich_utils import CONSOLE

from lpm_nerfstudio.density.population import Population
from lpm_nerfstudio.errors import exit_on_user_error
from lpm_nerfstudio.health import describe_device
from lpm_nerfstudio.plugin.runs import files, vitals
from lpm_nerfstudio.plugin.runs.endings import deferred_signals, explained_endings, stop
from lpm_nerfstudio.plugin.runs.folder import RunFolder
from lpm_nerfstudio.plugin.runs.log import logged_to
from lpm_nerfstudio.plugin.runs.origin import Origin
from lpm_nerfstudio.plugin.runs.progress import Progress
from lpm_nerfstudio.plugin.runs.saver import Saver
from lpm_nerfstudio.plugin.runs.state import restore_training_state
from lpm_nerfstudio.plugin.runs.step import Outcome, Stepper
from lpm_nerfstudio.plugin.runs.summary import summarise
from lpm_nerfstudio.plugin.viewer.outputs import LoggedPictures
from lpm_nerfstudio.plugin.viewer.viewer import start_viewer
from lpm_nerfstudio.views import Matches


class LpmTrainer(Trainer):
    """`_start_step` is always the next step to take."""

    config: Any  # an `LpmTrainerConfig`
    pipeline: Any
    viewer_state: Any

    def __init__(self, config: Any, local_rank: int = 0, world_size: int = 1) -> None:
        with CONSOLE.capture(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about a gradient scaler that is never used
            super().__init__(config, local_rank, world_size)
        self.stop_training, self.train_seconds = False, 0.0
        self._saver = Saver(config)
        self._signals: list[signal.Signals] = []

    @exit_on_user_error()
    def setup(self, test_mode: Literal["test", "val", "inference"] = "test") -> None:
        """Holds out the views that `ns-eval` scores, so that the two agree."""
        started = time.perf_counter()
        self._folder = RunFolder(self.config)
        self.base_dir, self.checkpoint_dir = self._folder.path, self.config.get_checkpoint_dir()
        with self._folder.abandoned_on_failure(), self._reporting():
            devices = describe_device(self.device, self.world_size)
            print(f"Training {self.config.method_name} on {devices}, in {self.base_dir}")
            self._load(test_mode)
            self._prepare_steps()
            self._pictures = LoggedPictures(self.pipeline)
            self._folder.write_cameras(self.pipeline.datamanager)
            if self._start_step > 0:
                self.save_checkpoint(self.step)
            self._folder.write_config()  # Last: with a config and no checkpoint, a branch would resume from nothing.
            if self.config.is_viewer_enabled():
                self.viewer_state = start_viewer(self)
        self.setup_seconds = time.perf_counter() - started

    def _load(self, test_mode: str) -> None:
        origin, self.config.origin = self.config.origin, None  # The checkpoint's memory goes when this returns.
        if origin is None:
            self._folder.write_config()
        self._make_pipeline(test_mode)
        continues = origin is not None and origin.checkpoint is not None
        if continues:
            origin.require_same_frame(self.pipeline.datamanager.train_dataparser_outputs)
        self._use_capture()
        if continues:
            self._continue(origin, origin.checkpoint)
        else:
            self.optimizers = self.setup_optimizers()

    def _make_pipeline(self, test_mode: str) -> None:
        # Told of other ranks, nerfstudio would wrap the model in DDP, which cannot follow growth.
        self.pipeline = self.config.pipeline.setup(device=self.device, test_mode=test_mode).train()

    def _use_capture(self) -> None:
        datamanager, model = self.pipeline.datamanager, self.pipeline.model
        datamanager.cached_train  # noqa: B018  A broken image must stop the run now.
        model.use_capture(datamanager.train_dataset.cameras, self._match() if model.config.lpm.enabled else None)

    def _match(self) -> Matches:
        return self.pipeline.datamanager.match_training_views()

    def _prepare_steps(self) -> None:
        self._stepper = self._make_stepper()
        attributes = TrainingCallbackAttributes(self.optimizers, self.grad_scaler, self.pipeline, self)
        self.callbacks = self.pipeline.get_training_callbacks(attributes)

    def _make_stepper(self) -> Stepper:
        return Stepper(self.pipeline, self.optimizers)

    def _continue(self, origin: Origin, checkpoint: dict[str, Any]) -> None:
        if origin.is_splatfacto:
            self.pipeline.load_pipeline(checkpoint["pipeline"], 0)
            self.optimizers = self.setup_optimizers()
            print(f"Starting from the {self.pipeline.model.num_points:,} Gaussians of {origin.folder}")
        else:
            self.step, self.train_seconds = checkpoint["step"], checkpoint["train_seconds"]
            self.optimizers = restore_training_state(checkpoint, self.pipeline, self.setup_optimizers)
            self._saver.resume_from(self.step, self.pipeline.model)
            print(f"Resuming {origin.folder} after step {self.step:,} of {self.config.max_num_iterations:,}")
        model, cap = self.pipeline.model, self.config.pipeline.model.max_gs_num
        if cap is not None and model.num_points > cap:
            Population(model.gauss_params, self.optimizers.optimizers, model.strategy_state).keep_at_most(cap)
        self._start_step = self.step + 1  # Splatfacto's Gaussians skip step 0, which would reset every opacity.

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        with logged_to(self.base_dir / files.LOG), explained_endings(self.base_dir, self._saver.how_to_resume):
            yield

    @exit_on_user_error()
    def train(self) -> None:
        with self._folder.released_after(), self._reporting(), imports_frozen():
            with Progress(self.config, self._start_step, self.train_seconds) as self._progress:
                # The first step may compile for minutes, and until it is over a signal has nothing to wait for.
                self._train_until(self._start_step + 1)
                with deferred_signals() as self._signals:
                    self._train_until(self.config.max_num_iterations)
                    self._save_at_end()
            if self._signals:
                stop(self._signals[0], self._saver.how_to_resume())
            self.training_state = "completed"
            with self.train_lock:
                self._run_callbacks(TrainingCallbackLocation.AFTER_TRAIN)
                summarise(self.pipeline, self.base_dir, self._start_step, self.train_seconds, self.setup_seconds)
            if self.viewer_state is not None:
                self.viewer_state.training_complete()
        self._keep_viewer_open()

    def _train_until(self, end: int) -> None:
        while self._start_step < min(end, self.config.max_num_iterations) and self._may_go_on():
            self.step = self._start_step
            self._advance()

    def _advance(self) -> None:
        with self.train_lock:
            self._take_step()
            self._evaluate()
        self._start_step += 1
        if self._saver.is_due(self.step):
            self.save_checkpoint(self.step)
        self._update_viewer_state(self.step)

    def _save_at_end(self) -> None:
        if self._start_step > 0:
            self.save_checkpoint(self._start_step - 1)

    def _may_go_on(self) -> bool:
        while not (self._signals or self.stop_training):
            if self.training_state != "paused":
                return True
            time.sleep(0.01)
        return False

    def _take_step(self) -> None:
        started = time.perf_counter()
        _, losses, metrics = self._optimise()
        vitals.require_gaussians(self.pipeline.model, self.step)
        figures = self._progress.is_due(self.step) and self._stepper.figures(losses, metrics, self.config.log_gradients)
        self.train_seconds += time.perf_counter() - started  # after the figures, which wait for a GPU
        if figures:
            pixels = self.pipeline.datamanager.get_train_rays_per_batch()
            self._progress.record(self.step, self.train_seconds, pixels, figures)

    def _optimise(self) -> Outcome:
        self._run_callbacks(TrainingCallbackLocation.BEFORE_TRAIN_ITERATION)
        outcome = self.train_iteration(self.step)
        self._manage_gaussians()
        return outcome

    def _manage_gaussians(self) -> None:
        self._run_callbacks(TrainingCallbackLocation.AFTER_TRAIN_ITERATION)

    def train_iteration(self, step: int) -> Outcome:
        return self._stepper(step)

    def _run_callbacks(self, location: TrainingCallbackLocation) -> None:
        for callback in self.callbacks:
            callback.run_callback_at_location(self.step, location)

    def _evaluate(self) -> None:
        config = self.config
        intervals = config.steps_per_eval_batch, config.steps_per_eval_image, config.steps_per_eval_all_images
        if any(step_check(self.step, interval) for interval in intervals) and self.pipeline.datamanager.eval_dataset:
            with torch.random.fork_rng(devices=[]), torch.no_grad():  # Building LPIPS draws random numbers.
                self.eval_iteration(self.step)
            writer.write_out_storage()
        if step_check(self.step, config.steps_per_eval_image) and self._progress.takes_pictures:
            self._pictures.write(self.step)

    def save_checkpoint(self, step: int) -> None:
        with self.train_lock:
            self._saver.save(step, self.train_seconds, self.pipeline, self.optimizers)

    def _update_viewer_state(self, step: int) -> None:
        if self.viewer_state is not None and self.viewer_state.render_statemachines:
            super()._update_viewer_state(step)
            time.sleep(0.001)  # Locks are not fair: without a gap, a browser's frame would never get its turn.

    def _keep_viewer_open(self) -> None:
        someone_can_stop_it = sys.stdin is not None and sys.stdin.isatty()
        if self.viewer_state is not None and someone_can_stop_it and not self.config.viewer.quit_on_train_completion:
            with suppress(KeyboardInterrupt):
                self._train_complete_viewer()


@contextmanager
def imports_frozen() -> Iterator[None]:
    """Each full garbage collection would otherwise walk everything that nerfstudio imports."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
