"""How kernels are compiled, cached and spread over the cores."""

import hashlib
import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, singledispatch
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import overload

from lpm_nerfstudio.cache import cache_folder
from lpm_nerfstudio.render.threads import kernel_threads

Context = Any
"""For annotations: the `ctx` of an autograd function, which takes any attribute."""

# Only fused multiply-adds are allowed: the rest of fast-math would break the tests for NaN and infinity.
_OPTIONS = {"fastmath": {"contract"}, "error_model": "numpy"}

_PART = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True, **_OPTIONS}

inline = numba.njit(forceinline=True, **_PART)
"""Compiles a part of a kernel. It cannot allocate, and in exchange counts no references to its arrays."""

routine = numba.njit(**_PART)
"""Like `inline`, for a part that is too large to copy into its caller."""

_ONLY_PRANGE = dict.fromkeys(
    ("comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil", "fusion"), False
)
_SOURCES = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))
_VERSIONS_KEPT = 4
_this_thread = threading.local()


@cache
def _kernel_folder() -> Path:
    """numba notices edits to a kernel's own file only, so the folder is named after all the sources."""
    folder = cache_folder("kernels") / _SOURCES.hexdigest()[:16]
    with suppress(OSError):  # the cache may be read-only, or another run may be tidying it
        if not folder.exists():
            versions = folder.parent.glob("[0-9a-f]" * len(folder.name))  # and nothing that a user has put there
            for older in sorted(versions, key=lambda path: -path.stat().st_mtime)[_VERSIONS_KEPT - 1 :]:
                shutil.rmtree(older)
    return folder


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles a parallel entry point on its first call, and keeps the machine code on disk."""
    usual = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(_kernel_folder())
    try:
        return numba.njit(parallel=dict(_ONLY_PRANGE), cache=True, nogil=True, **_OPTIONS)(function)
    finally:
        numba.config.CACHE_DIR = usual


def replaceable(function: Callable[..., Any]) -> Any:
    """Like `inline`, with `register` as in `singledispatch`. Kernels are compiled for each class of first argument."""
    generic = singledispatch(function)
    choose = overload(generic, jit_options={"forceinline": True, **_PART}, strict=False)
    choose(lambda first, *rest: generic.dispatch(first.instance_class))
    return generic


def use_threads() -> int:
    """Gives numba its threads, within the CPU affinity, and returns their number."""
    threads = min(kernel_threads(), numba.config.NUMBA_NUM_THREADS)
    if getattr(_this_thread, "workers", None) != threads:
        of_torch = torch.get_num_threads()
        numba.set_num_threads(threads)
        torch.set_num_threads(of_torch)  # numba resizes the OpenMP pool that both share when it first starts
        _this_thread.workers = threads
    return threads


def array(tensor: torch.Tensor) -> np.ndarray:
    """The tensor's own memory, unless it has to be made contiguous."""
    return tensor.contiguous().numpy(force=True)


@inline
def share(total: int, task: int, tasks: int) -> tuple[int, int]:
    """The range of `total` items that one of `tasks` equal tasks takes."""
    return total * task // tasks, total * (task + 1) // tasks
