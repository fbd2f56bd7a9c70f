"""Adam's update in one pass over memory."""

from typing import NamedTuple

import numpy as np
from numba import prange
from torch import Tensor

from lpm_nerfstudio.render.cpu.jit import array, inline, kernel, routine, share, use_threads
from lpm_nerfstudio.render.cpu.memory import Pointer, advance, as_floats, load, row, stack_indices, stack_vectors, store
from lpm_nerfstudio.render.cpu.simd import LANES, broadcast, sqrt, where

# The moments of an unseen Gaussian decay for ever. Many processors are very slow on subnormal numbers.
_NEGLIGIBLE = 1e-36
_CHUNK = 512  # numbers, which is more than any row has
_FOUR_CHUNKS = 4 * _CHUNK // LANES  # vectors


class Update(NamedTuple):
    """One step, but for its gradient. The arrays have a row for each Gaussian, and are changed in place."""

    values: np.ndarray
    means: np.ndarray
    squares: np.ndarray
    rate: float
    """This and `eps` have the corrections for bias in them."""
    eps: float
    beta1: float
    beta2: float


NO_UPDATE = Update(*np.empty((3, 0, 0), np.float32), 0.0, 0.0, 0.0, 0.0)  # type: ignore[call-arg]


def prepare(parameter: Tensor, state: dict[str, Tensor], lr: float, betas: tuple[float, float], eps: float) -> Update:
    """Counts a step in Adam's state."""
    arrays = parameter.numpy(force=True), state["exp_avg"].numpy(), state["exp_avg_sq"].numpy()
    if not all(each.shape == arrays[0].shape and each.flags.c_contiguous for each in arrays):
        raise ValueError("Adam's parameter and state must be contiguous and of one shape")
    steps = state["step"].numpy()
    steps += 1
    (beta1, beta2), step, shape = betas, int(steps), (len(parameter), parameter.shape[1:].numel())
    correction = (1 - beta2**step) ** 0.5
    settings = float(lr * correction / (1 - beta1**step)), eps * correction, float(beta1), float(beta2)
    return Update(*(each.reshape(shape) for each in arrays), *settings)  # type: ignore[call-arg, arg-type]


@inline
def _update_vectors(arrays: tuple[Pointer, ...], gradients: Pointer, count: int, update: Update) -> None:
    (values, means, squares), (_, _, _, rate, eps, beta1, beta2) = arrays, update
    for at in range(0, count, LANES):
        gradient = load(gradients, at)
        mean = beta1 * load(means, at) + (1 - beta1) * gradient
        square = beta2 * load(squares, at) + (1 - beta2) * gradient * gradient
        mean, square = where(abs(mean) < _NEGLIGIBLE, 0.0, mean), where(square < _NEGLIGIBLE, 0.0, square)
        store(means, at, mean)
        store(squares, at, square)
        store(values, at, load(values, at) - rate * mean / (sqrt(square) + eps))


@inline
def _update_scattered(update: Update, places: Pointer, gradients: Pointer, count: int) -> None:
    """Up to a chunk of single numbers, by way of copies that lie side by side."""
    copies = as_floats(stack_vectors(_FOUR_CHUNKS))
    values, means, squares = row(update.values, 0), row(update.means, 0), row(update.squares, 0)
    own = copies, advance(copies, _CHUNK), advance(copies, 2 * _CHUNK), advance(copies, 3 * _CHUNK)
    for copy in own:
        store(copy, max(count - 1, 0) // LANES * LANES, broadcast(0.0))
    for at in range(count):
        own[0][at], own[1][at], own[2][at] = values[places[at]], means[places[at]], squares[places[at]]
        own[3][at] = gradients[at]
    _update_vectors(own[:3], own[3], count, update)
    for at in range(count):
        values[places[at]], means[places[at]], squares[places[at]] = own[0][at], own[1][at], own[2][at]


@routine
def update_range(update: Update, first: int, end: int, gradients: Pointer) -> None:
    """Steps the rows from `first` to `end`, whose gradients begin at that address."""
    start, count = first * update.values.shape[1], (end - first) * update.values.shape[1]
    whole, places = count // LANES * LANES, stack_indices(LANES)
    arrays = row(update.values, first), row(update.means, first), row(update.squares, first)
    _update_vectors(arrays, gradients, whole, update)
    for lane in range(LANES):
        places[lane] = start + whole + lane
    _update_scattered(update, places, advance(gradients, whole), count - whole)


@routine
def _update_chosen(update: Update, rows: np.ndarray, first: int, end: int, gradients: np.ndarray) -> None:
    width, places = gradients.shape[1], stack_indices(_CHUNK)
    for start in range(first, end, _CHUNK // width):
        size = min(_CHUNK // width, end - start)
        for at in range(size):
            for column in range(width):
                places[at * width + column] = row(rows, start + at)[0] * width + column
        _update_scattered(update, places, row(gradients, start), size * width)


@kernel
def _update(threads: int, update: Update, gradients: np.ndarray, rows: np.ndarray) -> None:
    for task in prange(threads):
        first, end = share(len(gradients), np.int64(task), threads)
        if len(rows):
            _update_chosen(update, rows, first, end, gradients)
        else:
            update_range(update, first, end, row(gradients, first))


def apply(update: Update, gradient: Tensor, rows: Tensor | None = None) -> None:
    """With `rows`, which are distinct, the gradient is of those alone and no others change."""
    chosen, width = np.empty(0, np.int64) if rows is None else array(rows), update.values.shape[1]
    gradients = array(gradient).reshape(len(update.values if rows is None else chosen), width)
    if gradients.size:
        _update(use_threads(), update, gradients, chosen)
