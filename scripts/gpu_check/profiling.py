"""Steps and rounds of the real `ns-train`, on a trained scene that is subdivided to a given size."""

import shutil
import time
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import torch
from torch.profiler import profile

from gpu_check.scene import packed
from gpu_check.splatfacto import splatfacto_steps
from gpu_check.training import lpm_timed, summary_of, wait_for_gpu
from lpm_nerfstudio.bench.speed.ns_train import after_each_step, ns_train
from lpm_nerfstudio.bench.speed.plan import FIRST_STEP
from lpm_nerfstudio.bench.speed.replicas import subdivided
from lpm_nerfstudio.bench.speed.stopwatch import median_seconds, seconds_of
from lpm_nerfstudio.density.lpm import Lpm
from lpm_nerfstudio.plugin.runs.checkpoints import GAUSSIANS, read_checkpoint
from lpm_nerfstudio.render import loss

_PROFILED_STEPS = 10
_OPERATIONS_LISTED = 15


def profile_size(command: list[str], scene: str, source: str, gaussians: int, interval: int) -> dict:
    """Three intervals between refinements: the first warms up, the second is timed, and the third is profiled."""
    trained = read_checkpoint(max(Path(source).rglob("*.ckpt")))["pipeline"]
    trained = {name.removeprefix(GAUSSIANS): values for name, values in trained.items() if name.startswith(GAUSSIANS)}
    first = FIRST_STEP // interval * interval + 1
    ends: list[float] = []
    of_steps, of_round, manage = profile(), profile(), Lpm.run_round

    def start_from_replica(trainer: Any) -> None:
        for name, values in subdivided(trained, gaussians).items():
            trainer.pipeline.model.gauss_params[name].data = values.to(trainer.device)
        trainer._start_step = first
        after_each_step(trainer, lambda step: after_step(trainer))

    def after_step(trainer: Any) -> None:
        ends.append(time.perf_counter())
        if len(ends) in (2 * interval, 2 * interval + _PROFILED_STEPS):
            wait_for_gpu()
            of_steps.start() if len(ends) == 2 * interval else of_steps.stop()
        trainer.stop_training = len(ends) == 3 * interval

    def profile_last_round(*arguments: Any) -> None:
        if len(ends) < 2 * interval:
            return manage(*arguments)
        with of_round:
            manage(*arguments)
            wait_for_gpu()

    with packed(scene), patch.object(Lpm, "run_round", profile_last_round), lpm_timed() as (rounds, maps):
        trainer = ns_train(command, start_from_replica)
    model, summary = trainer.pipeline.model, summary_of(trainer)
    shutil.rmtree(trainer.checkpoint_dir)  # gigabytes
    ordinary = ends[interval - 1 : 2 * interval - model.config.lpm.views_per_round]
    return {
        "gaussians": summary["gaussians"],
        "pixels": trainer.pipeline.datamanager.get_train_rays_per_batch(),
        "peak_bytes": summary["peak_bytes"],
        "step_seconds": fmean(end - start for start, end in pairwise(ordinary)),
        "round_seconds": sum(rounds[1:2]) + sum(maps[len(maps) // 3 : 2 * len(maps) // 3]),
        "last_round": model.strategy_state["last_round"],
        "step": _digest(of_steps, _PROFILED_STEPS),
        "round": _digest(of_round, 1),
        "splatfacto": _profile_splatfacto(trainer) if torch.cuda.is_available() else None,
    }


def _profile_splatfacto(trainer: Any) -> dict:
    take_step = splatfacto_steps(trainer.pipeline)

    def take_steps() -> None:
        for _ in range(_PROFILED_STEPS):
            take_step()
        wait_for_gpu()

    take_steps()
    seconds = seconds_of(take_steps) / _PROFILED_STEPS
    with profile() as profiler:
        take_steps()
    return {"step_seconds": seconds, "step": _digest(profiler, _PROFILED_STEPS)}


def time_loss(device: str, height: int, width: int) -> dict:
    """The fused loss with its gradient, against torch's."""
    if (fused := loss.fused_loss(torch.device(device))) is None:
        return {"error": ["Triton is missing or has failed. The log says which."]}
    rendered, photograph = (torch.rand(height, width, 3, device=device) for _ in range(2))

    def differentiate(function: loss.Loss) -> None:
        torch.autograd.grad(function(rendered.requires_grad_(), photograph, 0.2, 0.0), rendered)
        wait_for_gpu()

    difference = loss.disagreement(fused, height, width, torch.device(device))
    return {
        "difference": difference,
        "beyond_tolerance": not difference < loss.TOLERANCE,
        "seconds": median_seconds(differentiate, [fused] * _PROFILED_STEPS),
        "unfused_seconds": median_seconds(differentiate, [loss.unfused_loss] * _PROFILED_STEPS),
    }


def _digest(profiler: Any, repeats: int) -> dict:
    """For one step or round. The times are the GPU's, if there is one."""
    clock = "self_device_time_total" if torch.cuda.is_available() else "self_cpu_time_total"
    events = sorted(profiler.key_averages(), key=lambda event: -getattr(event, clock))
    if torch.cuda.is_available():  # A kernel's time is listed again under the operation that launched it.
        listed = [event for event in events if event.device_type == torch.autograd.DeviceType.CUDA]
    else:
        listed = events
    return {
        "launches": sum(event.count for event in events if "LaunchKernel" in event.key) / repeats,
        "waits": sum(event.count for event in events if event.key == "cudaStreamSynchronize") / repeats,
        "busy_seconds": sum(getattr(event, clock) for event in listed) / 1e6 / repeats,
        "slowest": [
            {"name": event.key[:120], "calls": event.count / repeats, "seconds": getattr(event, clock) / 1e6 / repeats}
            for event in listed[:_OPERATIONS_LISTED]
        ],
    }
