"""`ns-train` on a replica: its steps, frames, rounds of LPM and memory."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from statistics import median
from typing import Any
from unittest.mock import patch

import psutil
import torch
from nerfstudio.cameras.cameras import Cameras
from nerfstudio.data.dataparsers.nerfstudio_dataparser import Nerfstudio
from nerfstudio.viewer_legacy.server.viewer_utils import SetTrace

from lpm_nerfstudio.bench.processes import peak_memory
from lpm_nerfstudio.bench.speed.ns_train import after_each_step, ns_train
from lpm_nerfstudio.bench.speed.plan import FIRST_STEP, WARM_UP_STEPS
from lpm_nerfstudio.bench.speed.replicas import read_replica
from lpm_nerfstudio.bench.speed.stopwatch import median_seconds, step_times, timed
from lpm_nerfstudio.density.lpm import Lpm
from lpm_nerfstudio.plugin.datamanager import LpmDatamanager
from lpm_nerfstudio.plugin.methods import splatfacto_lpm
from lpm_nerfstudio.schedule import FULL_RUN

_COPIES_OF_PARAMETERS = 4  # the values, their gradients, and Adam's two moments


def time_steps(command: list[str], replica: str, steps: int, frames: int) -> dict:
    step_ends: list[float] = []
    schedule = range(FIRST_STEP, FIRST_STEP + WARM_UP_STEPS + steps)
    pipeline = train_replica(command, replica, schedule, lambda step: step_ends.append(time.perf_counter())).pipeline
    return step_times(step_ends) | _memory(pipeline) | time_frames(pipeline, frames)


def time_lpm(command: list[str], replica: str, steps: int) -> dict:
    """Trains up to a refinement. The share is of a whole interval between two, however few of its steps were run."""
    step_ends: list[float] = []
    observing: list[float] = []
    rounds: list[float] = []
    model: Any = splatfacto_lpm.config.pipeline.model
    interval = int(model.rule.defaults(FULL_RUN)["refine_every"])
    last = -(-(FIRST_STEP + steps - 1) // interval) * interval
    with (
        patch.object(Lpm, "observe", timed(Lpm.observe, observing)),
        patch.object(Lpm, "run_round", timed(Lpm.run_round, rounds)),
    ):
        schedule = range(last - steps + 1, last + 1)
        pipeline = train_replica(
            command, replica, schedule, lambda step: step_ends.append(time.perf_counter())
        ).pipeline
    seconds = {"round_seconds": median(rounds), "observe_seconds": sum(observing) / len(rounds)}
    lpm, step = sum(seconds.values()), step_times(step_ends)["step_seconds"]
    work = {"rounds": len(rounds), "last_round": pipeline.model.strategy_state["last_round"]}
    return seconds | work | _memory(pipeline) | {"step_seconds": step, "share": lpm / (lpm + interval * step)}


def follow_memory(command: list[str], replica: str, steps: int) -> dict:
    process, resident = psutil.Process(), []
    train_replica(
        command, replica, range(FIRST_STEP, FIRST_STEP + steps), lambda step: resident.append(process.memory_info().rss)
    )
    quarter = steps // 4
    return {"resident_bytes_by_quarter": [median(resident[i * quarter : (i + 1) * quarter]) for i in range(4)]}


def train_replica(command: list[str], replica: str, schedule: range, after_step: Callable[[int], None]) -> Any:
    """Runs those steps of the command, starting from the replica's Gaussians."""
    gaussians, matches = read_replica(replica)

    def start_from_replica(trainer: Any) -> None:
        model = trainer.pipeline.model
        rows = model.host.with_own_parameters(model.host.from_checkpoint(dict(gaussians)))
        gaussians.clear()  # so that growth can free them
        for name, values in model.gauss_params.items():
            values.data = rows[name]
        with torch.no_grad():
            model.host.on_step_end(model.gauss_params, 0)
        trainer._start_step = schedule[0]
        after_each_step(trainer, after_step)
        after_each_step(trainer, lambda step: setattr(trainer, "stop_training", step == schedule[-1]))

    with patch.object(LpmDatamanager, "match_training_views", return_value=matches):
        trainer = ns_train(command, start_from_replica)
    assert trainer.pipeline.model.info["width"] == trainer.pipeline.datamanager.train_dataset.cameras.width[0]
    return trainer


def _memory(pipeline: Any) -> dict:
    parameters = sum(values.nbytes for values in pipeline.model.gauss_params.values())
    images = sum(
        item["image"].nbytes for item in [*pipeline.datamanager.cached_train, *pipeline.datamanager.cached_eval]
    )
    return {
        "gaussians": pipeline.model.num_points,
        "peak_bytes": peak_memory(),
        "needed_bytes": _COPIES_OF_PARAMETERS * parameters + images,
    }


_parse = Nerfstudio._generate_dataparser_outputs


def time_host(command: list[str], replica: str, steps: int, frames: int, with_times: bool) -> dict:
    step_ends: list[float] = []
    schedule = range(FIRST_STEP, FIRST_STEP + WARM_UP_STEPS + steps)
    with patch.object(Nerfstudio, "_generate_dataparser_outputs", _parse_with_times) if with_times else nullcontext():
        pipeline = train_replica(
            command, replica, schedule, lambda step: step_ends.append(time.perf_counter())
        ).pipeline
    cameras = spread_cameras(pipeline.datamanager.train_dataset.cameras, frames)
    return step_times(step_ends) | {
        "frame_seconds": median_seconds(pipeline.model.eval().get_outputs_for_camera, cameras)
    }


def _parse_with_times(*args: Any, **kwargs: Any) -> Any:
    """As if one camera had filmed the still scene."""
    outputs = _parse(*args, **kwargs)
    outputs.cameras.times = torch.linspace(0, 1, len(outputs.cameras))[:, None]
    return outputs


def spread_cameras(cameras: Cameras, count: int) -> list[Cameras]:
    return [cameras[view : view + 1] for view in (i * len(cameras) // count for i in range(count))]


@torch.no_grad()
def time_frames(pipeline: Any, count: int) -> dict:
    model, held_out = pipeline.model, len(pipeline.datamanager.eval_dataset)
    cameras = spread_cameras(pipeline.datamanager.train_dataset.cameras, count)

    def viewer_frame(camera: Cameras) -> None:
        with SetTrace(_trace):
            model.get_outputs_for_camera(camera)

    model.train()  # which renders no depth, like the yardstick
    seconds = {"frame_seconds": median_seconds(model.get_outputs, cameras)}
    evaluations: list[float] = []
    scores = timed(pipeline.get_average_eval_image_metrics, evaluations)()
    model.eval()
    return seconds | {
        "psnr": scores["psnr"],
        "viewer_frame_seconds": median_seconds(viewer_frame, cameras),
        "eval_image_seconds": evaluations[0] / held_out,
    }


def _trace(*event: object) -> Any:
    """The viewer looks for an interruption at every line of Python."""
    return _trace
