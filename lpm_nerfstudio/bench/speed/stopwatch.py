"""Stopwatches."""

import importlib.metadata
import time
from collections.abc import Callable, Iterable
from itertools import pairwise
from statistics import fmean, median
from typing import Any
from unittest.mock import patch

from lpm_nerfstudio.bench.processes import seconds_since_call
from lpm_nerfstudio.bench.speed.plan import WARM_UP_STEPS


def seconds_of(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def median_seconds(work: Callable[[Any], object], items: Iterable) -> float:
    """The first item is also used to warm up."""
    items = list(items)
    work(items[0])
    return median(seconds_of(work, item) for item in items)


def timed(function: Callable, durations: list[float]) -> Callable:
    """The same function, which appends the length of each call to `durations`."""

    def timed_function(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = function(*args, **kwargs)
        durations.append(time.perf_counter() - start)
        return result

    return timed_function


def step_times(step_ends: list[float]) -> dict[str, float]:
    """From the moments at which steps ended, so that everything between two steps counts."""
    durations = [end - start for start, end in pairwise(step_ends[WARM_UP_STEPS - 1 :])]
    return {"step_seconds": median(durations), "mean_step_seconds": fmean(durations)}


def time_imports() -> dict:
    """What nerfstudio's imports cost with every plugin hidden, and what our entry points add."""
    ours = importlib.metadata.distribution("lpm-nerfstudio").entry_points
    with patch("importlib.metadata.entry_points", return_value=importlib.metadata.EntryPoints()):
        importlib.import_module("nerfstudio.scripts.train")
    imported = seconds_since_call()
    added = sum(seconds_of(entry.load) for entry in ours if entry.group.startswith("nerfstudio."))
    return {"imported_seconds": imported, "entry_point_seconds": added}
