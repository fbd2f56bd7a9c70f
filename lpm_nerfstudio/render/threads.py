"""How many threads the CPU kernels use.

Threads wait for each other several times in a step, so one that must share its core holds up all the others. Training
therefore takes only the cores that other programs leave free.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

_SECONDS_BETWEEN_LOOKS = 0.25
_NEARLY_FREE = 0.75  # of a core


class FreeCores:
    """Counts the cores that have lately been idle or working for this process."""

    def __init__(self, most: int) -> None:
        self._most = self._count = most
        self._looked, self._unclaimed = time.monotonic(), _unclaimed_seconds()

    def count(self) -> int:
        if self._most > 1 and (now := time.monotonic()) > self._looked + _SECONDS_BETWEEN_LOOKS:
            unclaimed = _unclaimed_seconds()
            free = (unclaimed - self._unclaimed) / (now - self._looked)
            self._count = min(max(1, int(free + 1 - _NEARLY_FREE)), self._most)
            self._looked, self._unclaimed = now, unclaimed
        return self._count


def _unclaimed_seconds() -> float:
    process, cores = psutil.Process(), psutil.cpu_times(percpu=True)
    allowed = process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(len(cores))  # not on macOS
    idle = (core.idle + getattr(core, "iowait", 0) for number, core in enumerate(cores) if number in allowed)
    return time.process_time() + sum(idle)


_free_cores: FreeCores | None = None


def kernel_threads() -> int:
    return torch.get_num_threads() if _free_cores is None else _free_cores.count()


@contextmanager
def on_free_cores() -> Iterator[None]:
    """Gives the kernels as many of torch's threads as there are free cores, from moment to moment.

    Torch itself gets one. Its rounding depends on their number, so a run would otherwise not repeat.
    """
    global _free_cores
    threads = torch.get_num_threads()
    _free_cores = FreeCores(threads)
    torch.set_num_threads(1)
    try:
        yield
    finally:
        _free_cores = None
        torch.set_num_threads(threads)
