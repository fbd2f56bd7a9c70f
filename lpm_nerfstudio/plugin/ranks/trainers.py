"""The trainer of the first rank, and that of the others."""

import io
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, Literal

import torch
import torch.distributed as dist

from lpm_nerfstudio.errors import UserError, exit_on_user_error
from lpm_nerfstudio.health import require_gsplat
from lpm_nerfstudio.machine import share_memory_between
from lpm_nerfstudio.matching.match import merged
from lpm_nerfstudio.plugin.cameras import to_views
from lpm_nerfstudio.plugin.ranks.group import Ranks
from lpm_nerfstudio.plugin.ranks.launch import CpuRanks
from lpm_nerfstudio.plugin.ranks.replica import Replica
from lpm_nerfstudio.plugin.ranks.step import SharedStepper, fit_to_batch
from lpm_nerfstudio.plugin.runs.endings import deferred_signals, stop
from lpm_nerfstudio.plugin.runs.inheritance import what_is_trained
from lpm_nerfstudio.plugin.trainer import LpmTrainer, imports_frozen
from lpm_nerfstudio.views import Matches


def trainer_of_rank(config: Any, local_rank: int = 0, world_size: int = 1) -> LpmTrainer:
    """Starts the machine's other ranks, unless this process is one that has been started."""
    machine, started = config.machine, CpuRanks()
    if not dist.is_initialized():
        started.start(config)
    with started.ended_on_failure():
        if machine.device_type == "cuda":
            torch.cuda.set_device(local_rank)  # Nerfstudio leaves every rank on the first GPU.
        torch.set_num_threads(max(1, torch.get_num_threads() // machine.num_devices))
        share_memory_between(machine.num_devices)
        ranks = Ranks()
        return (FirstRank if ranks.is_first else OtherRank)(config, local_rank, ranks, started)


class _Rank(LpmTrainer):
    def __init__(self, config: Any, local_rank: int, ranks: Ranks, started: CpuRanks) -> None:
        super().__init__(config, local_rank, ranks.count)
        self._ranks, self._started = ranks, started

    def _make_pipeline(self, test_mode: str) -> None:
        for rank in range(self._ranks.count if self.config.machine.device_type == "cuda" else 0):
            if rank == self._ranks.rank:  # in turn, because gsplat removes the lock on its build
                require_gsplat()
            self._ranks.wait()
        super()._make_pipeline(test_mode)
        self._require_same_job()

    def _require_same_job(self) -> None:
        views = to_views(self.pipeline.datamanager.train_dataset.cameras)
        settings = repr(what_is_trained(self.config))
        cameras = torch.cat([views.world_to_camera.flatten(), views.intrinsics.flatten()]).cpu()
        first_settings, first_cameras = self._ranks.message_of(0, (settings, cameras))
        are_same = cameras.shape == first_cameras.shape and cameras.allclose(first_cameras, rtol=1e-4, atol=1e-4)
        other_settings, other_cameras = self._ranks.highest(settings != first_settings, not are_same)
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

    def _match(self) -> Matches:
        def complete(own: Matches) -> Matches:
            return merged([Matches(**each) for each in self._ranks.messages(vars(own))])

        part = self._ranks.rank, self._ranks.count
        return self.pipeline.datamanager.match_training_views(part=part, complete=complete)

    def _make_stepper(self) -> SharedStepper:
        ranks, model, strategy = self._ranks, self.pipeline.model, self.pipeline.model.strategy
        self._start_step, negated_cap = ranks.highest(self._start_step, -strategy.max_gaussians)
        strategy.max_gaussians = -negated_cap  # what the smallest device can hold
        strategy.use_views(model.host.views, ranks.count)
        self._replica = Replica(model, self.optimizers, ranks)
        self._replica.copy_first()
        fit_to_batch(self.optimizers, ranks.count)
        return SharedStepper(self.pipeline, self.optimizers, ranks, self._replica)

    def _may_go_on(self) -> bool:
        """A signal to any rank stops them all, after the same step."""
        while True:
            is_paused = self._ranks.is_first and self.training_state == "paused"
            kind, is_stopped, paused = self._ranks.highest(max(self._signals, default=0), self.stop_training, is_paused)
            if kind:
                self._signals.append(signal.Signals(kind))
            if kind or is_stopped or not paused:
                return not (kind or is_stopped)
            time.sleep(0.01)

    def _manage_gaussians(self) -> None:
        may_change = self._replica.may_change_at(self.step)
        if self._ranks.is_first or not may_change:
            super()._manage_gaussians()
        if may_change:
            self._replica.copy_first()

    def _leave(self) -> None:
        """Only once the run is saved, because a launcher kills the ranks that outlive another."""
        self._ranks.wait()
        self._started.end()


class FirstRank(_Rank):
    def setup(self, test_mode: Literal["test", "val", "inference"] = "test") -> None:
        with self._started.ended_on_failure():
            super().setup(test_mode)

    def train(self) -> None:
        with self._started.ended_on_failure():
            super().train()

    def _save_at_end(self) -> None:
        super()._save_at_end()
        self._leave()


class OtherRank(_Rank):
    """It writes nothing, and prints only its errors."""

    def setup(self, test_mode: Literal["test", "val", "inference"] = "test") -> None:
        if self.local_rank == 0:
            print(f"Training as machine {self.config.machine.machine_rank}. Machine 0 reports, and writes the run.")
        self.config.origin = None  # The first rank sends what it has resumed.
        with self._reporting():
            self._make_pipeline(test_mode)
            self._use_capture()
            self.optimizers = self.setup_optimizers()
            self._prepare_steps()

    def train(self) -> None:
        with self._reporting(), imports_frozen():
            self._train_until(self._start_step + 1)
            with deferred_signals() as self._signals:
                self._train_until(self.config.max_num_iterations)
                self._leave()
            if self._signals:
                stop(self._signals[0], "")

    def _advance(self) -> None:
        self._optimise()
        self._start_step += 1

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        with exit_on_user_error(), self._started.ended_on_failure(), redirect_stdout(io.StringIO()):
            try:
                yield
            except KeyboardInterrupt:
                stop(signal.SIGINT, "")
