"""The real `ns-train`, run in this process with a stopwatch inside it."""

import sys
import time
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from nerfstudio.engine.callbacks import TrainingCallback, TrainingCallbackLocation
from nerfstudio.scripts.train import entrypoint

from lpm_nerfstudio.bench.processes import seconds_since_call
from lpm_nerfstudio.bench.speed.stopwatch import timed
from lpm_nerfstudio.plugin.datamanager import LpmDatamanager
from lpm_nerfstudio.plugin.trainer import LpmTrainer


def ns_train(command: list[str], before_training: Callable[[Any], None]) -> Any:
    """Runs the command, hands its trainer to `before_training` once it is set up, and returns that trainer."""
    train, trainers = LpmTrainer.train, []

    def prepare_and_train(trainer: LpmTrainer) -> None:
        trainers.append(trainer)
        before_training(trainer)
        train(trainer)

    with patch.object(sys, "argv", command), patch.object(LpmTrainer, "train", prepare_and_train):
        entrypoint()
    return trainers[0]


def after_each_step(trainer: Any, action: Callable[[int], None]) -> None:
    trainer.callbacks.append(TrainingCallback([TrainingCallbackLocation.AFTER_TRAIN_ITERATION], action))


def time_first_step(command: list[str]) -> dict:
    """From the launch to the end of the first step, which is when the kernels have been compiled or loaded."""
    ends: list[dict] = []
    matching: list[float] = []

    def note_time(step: int) -> None:
        ends.append({"first_step_seconds": seconds_since_call(), "cpu_seconds": time.process_time()})

    with patch.object(LpmDatamanager, "match_training_views", timed(LpmDatamanager.match_training_views, matching)):
        trainer = ns_train(command, lambda trainer: after_each_step(trainer, note_time))
    data = trainer.pipeline.datamanager
    return ends[0] | {
        "registered": len({*data.train_dataset.image_filenames, *data.eval_dataset.image_filenames}),
        "matching_seconds": sum(matching),
        "matcher": trainer.config.pipeline.datamanager.matching.matcher,
    }
