"""Cubic paths and steady turns, in one pass over memory each way."""

from collections.abc import Callable

import numpy as np
import torch
from numba import prange
from torch import Tensor

from lpm_nerfstudio.render.cpu.jit import Context, array, inline, kernel, share, use_threads
from lpm_nerfstudio.render.cpu.memory import row
from lpm_nerfstudio.render.scratch import borrow

Arrays = tuple[np.ndarray, ...]
_WIDTHS = 3, 4, 9, 4, 1  # of means, quats, motions, spins and ages


@inline
def _advance_share(task: int, tasks: int, inputs: Arrays, outputs: Arrays) -> None:
    first, end = share(len(inputs[0]), task, tasks)
    for index in range(first, end):
        mean, quat, motion = row(inputs[0], index), row(inputs[1], index), row(inputs[2], index)
        spin, age = row(inputs[3], index), row(inputs[4], index)[0]
        moved, turned = row(outputs[0], index), row(outputs[1], index)
        for axis in range(3):
            moved[axis] = mean[axis] + age * (motion[axis] + age * (motion[3 + axis] + age * motion[6 + axis]))
        for part in range(4):
            turned[part] = quat[part] + age * spin[part]


@inline
def _differentiate_share(task: int, tasks: int, inputs: Arrays, outputs: Arrays) -> None:
    first, end = share(len(inputs[0]), task, tasks)
    for index in range(first, end):
        d_moved, d_turned, motion = row(inputs[0], index), row(inputs[1], index), row(inputs[2], index)
        spin, age = row(inputs[3], index), row(inputs[4], index)[0]
        d_motion, d_spin, d_age = row(outputs[0], index), row(outputs[1], index), np.float32(0)
        for axis in range(3):
            d_motion[axis] = d_moved[axis] * age
            d_motion[3 + axis] = d_moved[axis] * age * age
            d_motion[6 + axis] = d_moved[axis] * age * age * age
            bend = np.float32(2) * motion[3 + axis] + np.float32(3) * age * motion[6 + axis]
            d_age += d_moved[axis] * (motion[axis] + age * bend)
        for part in range(4):
            d_spin[part] = d_turned[part] * age
            d_age += d_turned[part] * spin[part]
        row(outputs[2], index)[0] = d_age


@kernel
def _advance(threads: int, inputs: Arrays, outputs: Arrays) -> None:
    for task in prange(threads):
        _advance_share(np.int64(task), threads, inputs, outputs)


@kernel
def _differentiate(threads: int, inputs: Arrays, outputs: Arrays) -> None:
    for task in prange(threads):
        _differentiate_share(np.int64(task), threads, inputs, outputs)


def _run(function: Callable[..., None], tensors: tuple[Tensor, ...], widths: dict[str, int]) -> tuple[Tensor, ...]:
    """The kernels check no bounds, so every shape is checked here."""
    count = len(tensors[0])
    inputs = tuple(array(tensor).reshape(count, width) for tensor, width in zip(tensors, _WIDTHS, strict=True))
    outputs = tuple(borrow(purpose, count, width) for purpose, width in widths.items())
    function(use_threads(), inputs, outputs)
    return tuple(map(torch.from_numpy, outputs))


class Advance(torch.autograd.Function):
    """The CPU side of `lpm_nerfstudio.render.motion.advance`."""

    @staticmethod
    def forward(ctx: Context, means: Tensor, quats: Tensor, *motion: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*motion)
        return _run(_advance, (means, quats, *motion), {"moved": 3, "turned": 4})

    @staticmethod
    def backward(ctx: Context, d_moved: Tensor, d_turned: Tensor) -> tuple[Tensor, ...]:
        widths = {"d_motions": 9, "d_spins": 4, "d_ages": 1}
        return d_moved, d_turned, *_run(_differentiate, (d_moved, d_turned, *ctx.saved_tensors), widths)
