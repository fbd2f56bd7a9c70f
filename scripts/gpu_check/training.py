"""A whole run of the real `ns-train`, with LPM's share of its time and its peak memory."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch

from gpu_check.scene import packed
from lpm_nerfstudio.bench.processes import peak_memory
from lpm_nerfstudio.bench.speed.ns_train import ns_train
from lpm_nerfstudio.bench.speed.stopwatch import timed
from lpm_nerfstudio.density import lpm
from lpm_nerfstudio.plugin.runs.files import SUMMARY


def train(command: list[str], scene: str) -> dict:
    with packed(scene), lpm_timed() as (rounds, maps):
        summary = summary_of(ns_train(command, lambda _: None))
    return summary | {"rounds": len(rounds), "lpm_seconds": sum(rounds) + sum(maps)}


def summary_of(trainer: Any) -> dict:
    """On a GPU, the peak is of torch's tensors there."""
    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else peak_memory()
    return json.loads((trainer.base_dir / SUMMARY).read_text()) | {"device": trainer.device, "peak_bytes": peak}


@contextmanager
def lpm_timed() -> Iterator[tuple[list[float], list[float]]]:
    """The seconds of each round and of each error map. Only those steps wait for the GPU."""
    rounds: list[float] = []
    maps: list[float] = []
    manage = _timed_alone(lpm.Lpm.run_round, rounds)
    with (
        patch.object(lpm.Lpm, "run_round", manage),
        patch.object(lpm, "error_map", _timed_alone(lpm.error_map, maps)),
    ):
        yield rounds, maps


def _timed_alone(function: Callable, durations: list[float]) -> Callable:
    def finished(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        wait_for_gpu()
        return result

    def after_earlier_work(*args: Any, **kwargs: Any) -> Any:
        wait_for_gpu()
        return timed(finished, durations)(*args, **kwargs)

    return after_earlier_work


def wait_for_gpu() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
