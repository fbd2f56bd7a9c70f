"""Each kernel's time in a training step, beside the least that the machine's arithmetic or memory would allow."""

from collections import defaultdict
from contextlib import ExitStack
from statistics import fmean
from unittest.mock import patch

import numba
import numpy as np
import torch

from lpm_nerfstudio.bench.speed.plan import FIRST_STEP, WARM_UP_STEPS
from lpm_nerfstudio.bench.speed.stopwatch import median_seconds, timed
from lpm_nerfstudio.bench.speed.training import train_replica
from lpm_nerfstudio.render.cpu import adam, binning, blending, layout, loss, projection
from lpm_nerfstudio.render.cpu.simd import LANES, bits, lane_numbers

_KERNELS = (
    (projection, "project"),
    (binning, "fill"),
    (blending, "blend"),
    (loss, "_loss"),
    (blending, "blend_backward"),
    (projection, "project_backward"),
    (adam, "_update"),
)
# Vector operations in the innermost loops, counted from their source.
_BLEND, _BLEND_BACKWARD, _LOSS = 29, 51, 194
_ROW, _GEOMETRY, _COLOURS = 64, 44, 192  # bytes of a splat, and of a Gaussian's two parts
_HARMONICS = 180  # of the colours. The backward pass steps these.


def time_kernels(command: list[str], replica: str, steps: int) -> dict:
    calls: dict[str, list[float]] = defaultdict(list)
    work: list[dict[str, tuple[str, float]]] = []

    def count_and_blend(
        threads: int, splats: np.ndarray, tiles: layout.Tiles, settings: layout.Settings, images: layout.Images
    ) -> None:
        listed = tiles._replace(entries=tiles.entries.copy())  # Blending drops some.
        blend(threads, splats, tiles, settings, images)
        work.append(_work(len(splats), listed, settings.width * settings.height))

    def after_step(step: int) -> None:
        if step < FIRST_STEP + WARM_UP_STEPS:
            work.clear()
            for durations in calls.values():
                durations.clear()
        if step == schedule[-1]:
            patches.close()  # saving and scoring also render

    schedule = range(FIRST_STEP, FIRST_STEP + WARM_UP_STEPS + steps)
    with ExitStack() as patches:
        for module, name in _KERNELS:
            patches.enter_context(patch.object(module, name, timed(getattr(module, name), calls[name])))
        blend = blending.blend
        patches.enter_context(patch.object(blending, "blend", count_and_blend))
        train_replica(command, replica, schedule, after_step)
    rates = {"arithmetic": _operations_a_second(), "memory": _bytes_a_second()}
    kernels = {
        name: {
            "seconds": sum(calls[name]) / steps,
            "limit": limit,
            "least_seconds": fmean(step[name][1] for step in work) / rates[limit],
        }
        for name, (limit, _) in work[0].items()
    }
    return {"kernels": kernels, "rates": rates}


def _work(count: int, tiles: layout.Tiles, pixels: int) -> dict[str, tuple[str, float]]:
    """What limits each kernel, and how many bytes or vector operations it cannot do without."""
    drawn, entries = len(np.unique(tiles.entries.astype(np.uint32))), len(tiles.entries)
    blended = np.concatenate(
        [tiles.blocks[start:][:used] for start, used in zip(tiles.starts, tiles.used, strict=False)]
    )
    blocks, small = int(np.unpackbits(blended.view(np.uint8)).sum()), _GEOMETRY + _COLOURS - _HARMONICS
    return {
        "project": ("memory", count * _GEOMETRY + drawn * (_ROW + _COLOURS)),
        "fill": ("memory", drawn * _ROW + entries * 8),
        "blend": ("arithmetic", blocks * _BLEND),
        "_loss": ("arithmetic", pixels * 3 / LANES * _LOSS),
        "blend_backward": ("arithmetic", blocks * _BLEND_BACKWARD),
        "project_backward": ("memory", count * (small + 6 * _HARMONICS) + drawn * (small + _ROW) + entries * _ROW),
        "_update": ("memory", count * small * 7),  # four read, three written
    }


def _bytes_a_second() -> float:
    first, second = torch.ones(2, 2**26)
    return 3 * first.nbytes / median_seconds(lambda _: first.add_(second), range(5))


def _operations_a_second() -> float:
    @numba.njit(fastmath={"contract"})
    def multiply_and_add(rounds: int) -> int:
        x = lane_numbers() * 0.01
        a, b, c, d, e, f, g, h = x + 1.0, x + 2.0, x + 3.0, x + 4.0, x + 5.0, x + 6.0, x + 7.0, x + 8.0
        for _ in range(rounds):  # eight chains keep the pipelines full
            a, b, c, d, e, f, g, h = (
                a * x + x,
                b * x + x,
                c * x + x,
                d * x + x,
                e * x + x,
                f * x + x,
                g * x + x,
                h * x + x,
            )
        return bits(a + b + c + d + e + f + g + h > 1.0)

    return 8 * 10**7 / median_seconds(multiply_and_add, [10**7] * 5)
