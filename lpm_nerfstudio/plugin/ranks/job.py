"""What the trainer asks of the processes of its run, whether there is one or several."""

import io
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout

import torch
import torch.distributed as dist
from nerfstudio.engine.optimizers import Optimizers

from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.health import require_gsplat
from lpm_nerfstudio.machine import share_memory_between
from lpm_nerfstudio.matching.match import merged
from lpm_nerfstudio.plugin.cameras import to_views
from lpm_nerfstudio.plugin.datamanager import LpmDatamanager
from lpm_nerfstudio.plugin.pipeline import LpmPipeline
from lpm_nerfstudio.plugin.ranks.group import Group
from lpm_nerfstudio.plugin.ranks.launch import LocalRanks
from lpm_nerfstudio.plugin.ranks.replica import Replica
from lpm_nerfstudio.plugin.ranks.step import SharedStepper
from lpm_nerfstudio.plugin.run_config import LpmTrainerConfig
from lpm_nerfstudio.plugin.runs.console import stop
from lpm_nerfstudio.plugin.runs.resume import what_is_trained
from lpm_nerfstudio.plugin.runs.step import Stepper, fit_to_batch
from lpm_nerfstudio.views import Matches


class Ranks:
    """A run in one process, which has nothing to agree on."""

    count, is_first = 1, True

    def __init__(self, config: LpmTrainerConfig) -> None:
        self._config = config

    @contextmanager
    def working(self) -> Iterator[None]:
        """Surrounds set-up, and then training."""
        yield

    def highest(self, *numbers: int) -> list[int]:
        """Of each number, among the ranks."""
        return list(numbers)

    def make_pipeline(self, device: str, test_mode: str) -> LpmPipeline:
        # Told of other ranks, nerfstudio would wrap the model in DDP, which cannot follow growth.
        return self._config.pipeline.setup(device=device, test_mode=test_mode).train()

    def match(self, datamanager: LpmDatamanager) -> Matches:
        return datamanager.match_training_views()

    def make_stepper(self, pipeline: LpmPipeline, optimizers: Optimizers) -> Stepper:
        return Stepper(pipeline, optimizers, keeps_gradients=self._config.log_gradients)

    def refine(self, step: int, callbacks: Callable[[], None]) -> None:
        """Runs the callbacks that follow a step, which may add and remove Gaussians."""
        callbacks()

    def leave(self) -> None:
        """Call it only once the run is saved, because a launcher kills the ranks that outlive another."""


class SeveralRanks(Ranks):
    """Starts the machine's other ranks, unless this process is one that has been started."""

    def __init__(self, config: LpmTrainerConfig, local_rank: int) -> None:
        super().__init__(config)
        machine, self._started = config.machine, LocalRanks()
        if not dist.is_initialized():
            self._started.start(config)
        with self._started.ended_on_failure():
            if machine.device_type == "cuda":
                torch.cuda.set_device(local_rank)
            torch.set_num_threads(max(1, torch.get_num_threads() // machine.num_devices))
            share_memory_between(machine.num_devices)
            self._group = Group()
        self.count, self.is_first = self._group.count, self._group.is_first
        if local_rank == 0 and not self.is_first:
            print(f"Training as machine {machine.machine_rank}. Machine 0 reports, and writes the run.")

    @contextmanager
    def working(self) -> Iterator[None]:
        """A failure ends the ranks that this one started. All but the first print only their errors."""
        with self._started.ended_on_failure():
            if self.is_first:
                yield
                return
            with redirect_stdout(io.StringIO()):
                try:
                    yield
                except KeyboardInterrupt:
                    stop(signal.SIGINT, "")

    def highest(self, *numbers: int) -> list[int]:
        return self._group.highest(*numbers)

    def make_pipeline(self, device: str, test_mode: str) -> LpmPipeline:
        for rank in range(self.count if self._config.machine.device_type == "cuda" else 0):
            if rank == self._group.rank:  # in turn, because gsplat removes the lock on its build
                require_gsplat()
            self._group.wait()
        pipeline = super().make_pipeline(device, test_mode)
        self._require_same_job(pipeline.datamanager)
        return pipeline

    def _require_same_job(self, datamanager: LpmDatamanager) -> None:
        views, settings = to_views(datamanager.train_dataset.cameras), repr(what_is_trained(self._config))
        cameras = torch.cat([views.world_to_camera.flatten(), views.intrinsics.flatten()]).cpu()
        first_settings, first_cameras = self._group.message_of(0, (settings, cameras))
        are_same = cameras.shape == first_cameras.shape and cameras.allclose(first_cameras, rtol=1e-4, atol=1e-4)
        other_settings, other_cameras = self.highest(settings != first_settings, not are_same)
        if other_settings:
            raise UserError(
                "The machines have different settings. Give each the same version of lpm-nerfstudio and the same "
                "command, apart from --machine.machine-rank and paths."
            )
        if other_cameras:
            raise UserError(
                "The machines have different cameras. Give each the same capture and, if it has no poses of its own, "
                "the same LPM_CACHE_DIR or a copy of it."
            )

    def match(self, datamanager: LpmDatamanager) -> Matches:
        def complete(own: Matches) -> Matches:
            return merged([Matches(**each) for each in self._group.messages(vars(own))])

        return datamanager.match_training_views(part=(self._group.rank, self.count), complete=complete)

    def make_stepper(self, pipeline: LpmPipeline, optimizers: Optimizers) -> Stepper:
        model, strategy = pipeline.model, pipeline.model.strategy
        (negated_cap,) = self.highest(-strategy.budget(model.strategy_state))
        strategy.max_gaussians = -negated_cap  # what the smallest device can hold
        self._strategy, self._replica = strategy, Replica(model, optimizers, self._group)
        self._replica.copy_first()
        fit_to_batch(optimizers, self.count)
        return SharedStepper(pipeline, optimizers, self._group, self._replica)

    def refine(self, step: int, callbacks: Callable[[], None]) -> None:
        may_change = self._strategy.may_resize_at(step)
        if self.is_first or not may_change:
            callbacks()
        if may_change:
            self._replica.copy_first()

    def leave(self) -> None:
        self._group.wait()
        dist.destroy_process_group()
        self._started.end()
