"""How many threads the CPU kernels use.

Threads wait for each other several times in a step, so one that must share its core holds up all the others. Training
therefore takes only the cores that other programs leave free.
"""

import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

# Open3D brings an old TBB. Numba then takes OpenMP, as it does when there is none.
warnings.filterwarnings("ignore", "The TBB threading layer requires")

_SECONDS_BETWEEN_LOOKS = 0.25
_NEARLY_FREE = 0.75  # of a core
_CORES_PER_TORCH_THREAD = 4


class FreeCores:
    """Counts the cores that other programs have lately left alone."""

    def __init__(self, most: int) -> None:
        self.most, self._count, process = most, 1, psutil.Process()
        has_affinity = hasattr(process, "cpu_affinity")  # which macOS lacks
        self._cores = set(process.cpu_affinity() if has_affinity else range(len(psutil.cpu_times(percpu=True))))
        self._looked, self._taken = time.monotonic(), self._seconds_taken()

    def count(self) -> int:
        if self.most > 1 and (now := time.monotonic()) > self._looked + _SECONDS_BETWEEN_LOOKS:
            taken = self._seconds_taken()
            free = len(self._cores) - (taken - self._taken) / (now - self._looked)
            self._count = min(max(1, int(free + 1 - _NEARLY_FREE)), self.most)
            self._looked, self._taken = now, taken
        return self._count

    def _seconds_taken(self) -> float:
        cores = (times for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in self._cores)
        return sum(times.user + times.system + getattr(times, "nice", 0) for times in cores) - time.process_time()


_free_cores: FreeCores | None = None


def most_threads() -> int:
    """For a pool whose threads do not wait for each other."""
    return torch.get_num_threads() if _free_cores is None else _free_cores.most


def kernel_threads() -> int:
    return torch.get_num_threads() if _free_cores is None else _free_cores.count()


@contextmanager
def on_free_cores() -> Iterator[None]:
    """Gives the kernels as many of torch's threads as there are free cores, from moment to moment.

    Torch itself keeps a fixed few. Its rounding depends on their number, so a run would otherwise not repeat.
    """
    global _free_cores
    threads = torch.get_num_threads()
    _free_cores = FreeCores(threads)
    torch.set_num_threads(max(1, threads // _CORES_PER_TORCH_THREAD))
    try:
        yield
    finally:
        _free_cores = None
        torch.set_num_threads(threads)
