"""L1, SSIM and Huber with their gradient, in one Triton kernel.

A program takes a tile of one channel through four blurs: across and down for the windows' means, and again for the
gradient. Each needs its neighbours' results, which go through a scratch area small enough to stay in the cache.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lpm_nerfstudio.render.loss import LARGE_ERROR, WINDOW, loss_shares, taps

SIDE = 64
"""Of a tile, with the window's reach all round it."""
WARPS = 8
_PLANES = 7  # of scratch: four for the means, and three for SSIM's derivatives by them
_MOST_PROGRAMS = 256


@triton.jit
def loss_kernel(  # type: ignore[no-untyped-def]  # Triton reads annotations as its own types.
    rendered,
    photograph,
    weights,
    scratch,
    gradient,
    losses,
    height,
    width,
    l1_weight,
    ssim_weight,
    huber_weight,
    large_error,
    side: tl.constexpr,
    window: tl.constexpr,
):
    reach, area = window - 1, side * side
    inner = side - 2 * reach
    row, column = tl.arange(0, side)[:, None], tl.arange(0, side)[None, :]
    means = scratch + tl.program_id(0) * 7 * area + row * side + column
    slopes = means + 4 * area
    tiles_across = (width + inner - 1) // inner
    for job in range(tl.program_id(0), 3 * tiles_across * ((height + inner - 1) // inner), tl.num_programs(0)):
        # A window is named by its top left pixel. The first that holds the tile's corner is at (y, x).
        y, x = job // 3 // tiles_across * inner - reach + row, job // 3 % tiles_across * inner - reach + column
        at = (y * width + x) * 3 + job % 3
        zero = tl.zeros((side, side), tl.float32)

        fits = (y >= 0) & (y < height) & (x >= 0) & (x < width - reach) & (column < side - reach)
        ours, theirs, squares, product = zero, zero, zero, zero
        for tap in range(window):
            weight = tl.load(weights + tap)
            a = tl.load(rendered + at + 3 * tap, mask=fits, other=0.0)
            b = tl.load(photograph + at + 3 * tap, mask=fits, other=0.0)
            ours, theirs = ours + weight * a, theirs + weight * b
            squares, product = squares + weight * (a * a + b * b), product + weight * a * b
        tl.store(means, ours)
        tl.store(means + area, theirs)
        tl.store(means + 2 * area, squares)
        tl.store(means + 3 * area, product)
        tl.debug_barrier()

        fits = fits & (y < height - reach) & (row < side - reach)
        ours, theirs, squares, product = zero, zero, zero, zero
        for tap in range(window):
            weight, source = tl.load(weights + tap), means + tap * side
            ours += weight * tl.load(source, mask=fits, other=0.0)
            theirs += weight * tl.load(source + area, mask=fits, other=0.0)
            squares += weight * tl.load(source + 2 * area, mask=fits, other=0.0)
            product += weight * tl.load(source + 3 * area, mask=fits, other=0.0)
        brightness, brightness_norm = 2 * ours * theirs + 1e-4, ours * ours + theirs * theirs + 1e-4
        structure = 2 * (product - ours * theirs) + 9e-4
        structure_norm = squares - ours * ours - theirs * theirs + 9e-4
        inverse = tl.where(fits, 1 / (brightness_norm * structure_norm), 0.0)
        ssim = brightness * structure * inverse
        by_mean = theirs * (structure - brightness) + ours * ssim * (brightness_norm - structure_norm)
        tl.store(slopes, 2 * inverse * by_mean)
        tl.store(slopes + area, -ssim * inverse * brightness_norm)
        tl.store(slopes + 2 * area, 2 * brightness * inverse)
        loss = tl.where(fits & (row >= reach) & (column >= reach), ssim_weight * (1 - ssim), 0.0)
        tl.debug_barrier()

        fits = (row < side - reach) & (column < inner)
        by_mean, by_squares, by_product = zero, zero, zero
        for tap in range(window):
            weight = tl.load(weights + tap)
            by_mean += weight * tl.load(slopes + tap, mask=fits, other=0.0)
            by_squares += weight * tl.load(slopes + area + tap, mask=fits, other=0.0)
            by_product += weight * tl.load(slopes + 2 * area + tap, mask=fits, other=0.0)
        tl.store(means, by_mean)
        tl.store(means + area, by_squares)
        tl.store(means + 2 * area, by_product)
        tl.debug_barrier()

        fits = (row < inner) & (column < inner) & (y + reach < height) & (x + reach < width)
        by_mean, by_squares, by_product = zero, zero, zero
        for tap in range(window):
            weight, source = tl.load(weights + tap), means + tap * side
            by_mean += weight * tl.load(source, mask=fits, other=0.0)
            by_squares += weight * tl.load(source + area, mask=fits, other=0.0)
            by_product += weight * tl.load(source + 2 * area, mask=fits, other=0.0)
        at += (reach * width + reach) * 3
        ours, theirs = tl.load(rendered + at, mask=fits, other=0.0), tl.load(photograph + at, mask=fits, other=0.0)
        d_l1 = tl.where(ours > theirs, 1.0, tl.where(ours < theirs, -1.0, 0.0))
        d_ssim = by_mean + 2 * ours * by_squares + theirs * by_product
        error = ours - theirs
        d_huber = tl.minimum(tl.maximum(error / large_error, -1.0), 1.0)
        tl.store(gradient + at, l1_weight * d_l1 - ssim_weight * d_ssim + huber_weight * d_huber, mask=fits)
        loss += l1_weight * tl.abs(error) + huber_weight * d_huber * (error - 0.5 * large_error * d_huber)
        tl.store(losses + job, tl.sum(tl.sum(loss, 1), 0))
        tl.debug_barrier()


class TritonLoss(torch.autograd.Function):
    """The GPU side of `photometric_loss`, for images that the window fits in."""

    @staticmethod
    def forward(ctx: Any, rendered: Tensor, photograph: Tensor, ssim_weight: float, huber_weight: float) -> Tensor:
        (height, width, _), reach = rendered.shape, WINDOW - 1
        numbers = height, width, *loss_shares(height, width, ssim_weight, huber_weight), LARGE_ERROR
        images = [image.float().expand(height, width, 3).contiguous() for image in (rendered, photograph)]
        jobs = 3 * triton.cdiv(height, SIDE - 2 * reach) * triton.cdiv(width, SIDE - 2 * reach)
        ctx.gradient, losses = torch.empty_like(images[0]), images[0].new_empty(jobs)
        scratch = losses.new_empty(min(jobs, _MOST_PROGRAMS), _PLANES, SIDE, SIDE)
        tensors = *images, taps(WINDOW, rendered.device), scratch, ctx.gradient, losses
        with torch.cuda.device_of(rendered):
            loss_kernel[len(scratch),](*tensors, *numbers, side=SIDE, window=WINDOW, num_warps=WARPS)
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return ctx.gradient * d_loss, None, None, None
