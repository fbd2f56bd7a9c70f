"""The CPU kernels' working memory, which is kept from step to step."""

import math
import weakref
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

_CACHE_LINE = 128  # two, which processors fetch as a pair
_SLACK = 1.25  # sizes vary from view to view, and pages that are never touched cost nothing

_last_loans: dict[str, tuple[memoryview, Callable[[], np.ndarray | None]]] = {}


def _aligned_block(size: int) -> memoryview:
    block = np.empty(size + _CACHE_LINE, np.uint8)
    return block[-block.ctypes.data % _CACHE_LINE :].data


def borrow(purpose: str, *shape: int, dtype: DTypeLike = np.float32) -> np.ndarray:
    """An uninitialised array that starts on a cache line. Its memory is lent again once nothing refers to it.

    The system hands out large blocks as unmapped pages, and faulting them in can take longer than filling them.
    """
    count, size = math.prod(shape), np.dtype(dtype).itemsize
    block, last_loan = _last_loans.pop(purpose, (None, lambda: None))  # popped, so that no other thread takes it
    if block is None or len(block) < count * size or last_loan() is not None:
        block = _aligned_block(int(count * size * _SLACK))
    loan = np.frombuffer(block, dtype, count)  # NumPy makes this, not the block, the base of every view of it
    _last_loans[purpose] = block, weakref.ref(loan)
    return loan.reshape(shape)


def borrow_zeros(purpose: str, *shape: int, dtype: DTypeLike = np.float32) -> np.ndarray:
    loan = borrow(purpose, *shape, dtype=dtype)
    loan.fill(0)
    return loan


def release_scratch() -> None:
    """Call it before work that needs much memory of its own. What is on loan stays valid."""
    _last_loans.clear()
