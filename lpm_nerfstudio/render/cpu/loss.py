"""L1, SSIM and Huber with their gradient, in one pass over the image.

Rows are read as they lie, channels interleaved, so a step of one pixel is three floats. The image is cut into panels
small enough to stay in the cache. Going down a panel, each new row is blurred across into a ring of rows; the ring
is blurred down to give one row of SSIM and its derivatives; and those are blurred back the same way into the gradient.
"""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from lpm_nerfstudio.render.cpu.jit import Context, array, inline, kernel, routine, share, use_threads
from lpm_nerfstudio.render.cpu.memory import Pointer, as_floats, load, row, stack_vectors, store, take_ticket
from lpm_nerfstudio.render.cpu.simd import LANES, Lanes, broadcast, clamp, lane_numbers, where
from lpm_nerfstudio.render.loss import LARGE_ERROR, SIGMA, WINDOW, loss_shares
from lpm_nerfstudio.render.scratch import borrow

_BELL = np.exp(-0.5 * ((np.arange(WINDOW) - WINDOW // 2) / SIGMA) ** 2)
_TAPS = np.tile(_BELL / _BELL.sum(), 2).astype(np.float32)  # twice over, so that a slice is the window rotated
_C1, _C2 = 0.01**2, 0.03**2

_REACH = WINDOW - 1
_HALO = 2  # vectors that cover the window's reach along a row
_PANEL_VECTORS, _PANEL_ROWS = 16, 256
_LINE = _PANEL_VECTORS + 2 * _HALO + 1
_ROW = 4 * _LINE  # a row holds up to four quantities, a line each
_RING = WINDOW * _ROW


@inline
def _blur_across(source: Pointer, first: int, quantities: int, vectors: int, ring: Pointer, y: int) -> None:
    """Blurs the lines of `source`, from float number `first`, into the ring's place for row y."""
    values = as_floats(source)
    for line in range(0, quantities * _LINE, _LINE):
        for at in range(line, line + vectors):
            start = first + at * LANES
            total = _TAPS[_REACH // 2] * load(values, start + 3 * (_REACH // 2))
            for tap in range(_REACH // 2):
                total += _TAPS[tap] * (load(values, start + 3 * tap) + load(values, start + 3 * (_REACH - tap)))
            ring[y % WINDOW * _ROW + at] = total


@inline
def _blur_down(ring: Pointer, newest: int, at: int) -> Lanes:
    total, rotation = broadcast(0.0), _REACH - newest % WINDOW
    for place in range(WINDOW):
        total += row(_TAPS, rotation)[place] * ring[place * _ROW + at]
    return total


@inline
def _read_row(rendered: np.ndarray, photograph: np.ndarray, y: int, left: int, vectors: int, lines: Pointer) -> None:
    """Fills four lines from column `left`: x, y, x² + y² and xy. What lies outside the image is left as it was."""
    values, first = as_floats(lines), max(left, 0)
    count = min(left + vectors * LANES, rendered.shape[1]) - first
    for line, image in enumerate((rendered, photograph)):
        source, start = row(image, y), line * _LINE * LANES - left
        for column in range(first, first + count):
            values[start + column] = source[column]
    for at in range(vectors):
        ours, theirs = lines[at], lines[_LINE + at]
        lines[2 * _LINE + at], lines[3 * _LINE + at] = ours * ours + theirs * theirs, ours * theirs


@inline
def _similarity(ours: Lanes, theirs: Lanes, squares: Lanes, product: Lanes) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """SSIM from a window's means of x, y, x² + y² and xy, and its derivatives by the first, third and fourth."""
    brightness, brightness_norm = 2.0 * ours * theirs + _C1, ours * ours + theirs * theirs + _C1
    structure, structure_norm = 2.0 * product - brightness + (_C1 + _C2), squares - brightness_norm + (_C1 + _C2)
    inverse = 1.0 / (brightness_norm * structure_norm)
    value = brightness * structure * inverse
    by_mean = 2.0 * inverse * (theirs * (structure - brightness) + ours * value * (brightness_norm - structure_norm))
    return value, by_mean, -value * inverse * brightness_norm, 2.0 * brightness * inverse


@inline
def _score_windows(moments: Pointer, newest: int, left: int, vectors: int, limit: int, slopes: Pointer) -> Lanes:
    """Fills three lines of derivatives for a row of windows. Returns 1 - SSIM, summed over all but the halo."""
    total = broadcast(0.0)
    for at in range(vectors):
        ours, theirs = _blur_down(moments, newest, at), _blur_down(moments, newest, _LINE + at)
        squares, product = _blur_down(moments, newest, 2 * _LINE + at), _blur_down(moments, newest, 3 * _LINE + at)
        value, by_mean, by_squares, by_product = _similarity(ours, theirs, squares, product)
        column = lane_numbers() + (left + at * LANES)
        fits = (column >= 0.0) & (column < limit)
        slopes[at], slopes[_LINE + at] = where(fits, by_mean, 0.0), where(fits, by_squares, 0.0)
        slopes[2 * _LINE + at] = where(fits, by_product, 0.0)
        if at >= _HALO:
            total += where(fits, 1.0 - value, 0.0)
    return total


@inline
def _finish_row(
    rendered: Pointer,
    photograph: Pointer,
    gradient: Pointer,
    left: int,
    end: int,
    weights: np.ndarray,
    slopes: Pointer,
    y: int,
) -> Lanes:
    """Writes the gradient of row y from column `left` to `end`, and returns its L1 and Huber losses."""
    total, edge = broadcast(0.0), stack_vectors(3)
    for at, column in enumerate(range(left, end, LANES)):
        whole = column + LANES <= end
        if whole:
            ours, theirs = load(rendered, column), load(photograph, column)
        else:
            edge[0] = edge[1] = broadcast(0.0)
            for lane in range(end - column):
                as_floats(edge)[lane], as_floats(edge)[LANES + lane] = (
                    rendered[column + lane],
                    photograph[column + lane],
                )
            ours, theirs = edge[0], edge[1]
        by_squares, by_product = _blur_down(slopes, y, _LINE + at), _blur_down(slopes, y, 2 * _LINE + at)
        d_ssim = _blur_down(slopes, y, at) + 2.0 * ours * by_squares + theirs * by_product
        d_l1, error = where(ours > theirs, weights[0], where(ours < theirs, -weights[0], 0.0)), ours - theirs
        d_huber = clamp(error * (1 / LARGE_ERROR), -1.0, 1.0)
        edge[2] = d_l1 - weights[1] * d_ssim + weights[2] * d_huber
        if whole:
            store(gradient, column, edge[2])
        else:
            for lane in range(end - column):
                gradient[column + lane] = as_floats(edge)[2 * LANES + lane]
        total += d_l1 * error + weights[2] * d_huber * (error - LARGE_ERROR / 2 * d_huber)
    return total


@routine
def _panel_loss(
    rendered: np.ndarray,
    photograph: np.ndarray,
    weights: np.ndarray,
    rows: tuple[int, int],
    columns: tuple[int, int],
    gradient: np.ndarray,
) -> Lanes:
    (height, width), (top, bottom), vectors = rendered.shape, rows, columns[1] - columns[0]
    left, end = columns[0] * LANES, min(columns[1] * LANES, width)
    pixels, slopes, moment_ring, slope_ring = (
        stack_vectors(_ROW),
        stack_vectors(_ROW),
        stack_vectors(_RING),
        stack_vectors(_RING),
    )
    loss = broadcast(0.0)
    for at in range(_RING):
        pixels[at % _ROW] = slope_ring[at] = broadcast(0.0)
    first_window = max(top - _REACH, 0)
    for newest in range(first_window, bottom + _REACH):
        y = newest - _REACH  # the top of the windows that end on the newest row
        if newest < height:
            _read_row(rendered, photograph, newest, left - _HALO * LANES, vectors + 2 * _HALO, pixels)
            _blur_across(pixels, 0, 4, vectors + _HALO, moment_ring, newest)
        if y < first_window:
            continue
        limit = width - 3 * _REACH if newest < height else 0
        dissimilarity = _score_windows(moment_ring, newest, left - _HALO * LANES, vectors + _HALO, limit, slopes)
        _blur_across(slopes, _HALO * LANES - 3 * _REACH, 3, vectors, slope_ring, y)
        if y >= top:
            difference = _finish_row(
                row(rendered, y), row(photograph, y), row(gradient, y), left, end, weights, slope_ring, y
            )
            loss += difference + weights[1] * dissimilarity
    return loss


@kernel
def _loss(
    threads: int, rendered: np.ndarray, photograph: np.ndarray, weights: np.ndarray, gradient: np.ndarray
) -> float:
    """`weights` are from `loss_shares`."""
    height, vectors = len(rendered), -(-rendered.shape[1] // LANES)
    strips, panels = -(-height // _PANEL_ROWS), -(-vectors // _PANEL_VECTORS)
    panels += strips * panels % 2 * (vectors > 1)  # an even number of jobs shares out better
    losses, tickets = np.empty((strips * panels, LANES), np.float32), np.zeros(1, np.int64)
    for thread in prange(threads):
        job = take_ticket(tickets, thread)
        while job < len(losses):
            rows, columns = share(height, job // panels, strips), share(vectors, job % panels, panels)
            store(row(losses, job), 0, _panel_loss(rendered, photograph, weights, rows, columns, gradient))
            job = take_ticket(tickets, thread)
    total = 0.0
    for loss in losses.ravel():
        total += loss
    return total


class FusedLoss(torch.autograd.Function):
    """The CPU side of `photometric_loss`, for images that the window fits in."""

    @staticmethod
    def forward(ctx: Context, rendered: Tensor, photograph: Tensor, ssim_weight: float, huber_weight: float) -> Tensor:
        height, width, _ = rendered.shape
        shares = loss_shares(height, width, ssim_weight, huber_weight)
        rows = (array(image.float().expand(height, width, 3)).reshape(height, -1) for image in (rendered, photograph))
        gradient = borrow("image gradient", height, width * 3)
        loss = _loss(use_threads(), *rows, np.array(shares, np.float32), gradient)
        ctx.gradient = torch.from_numpy(gradient).view(height, width, 3)
        return rendered.new_tensor(loss)

    @staticmethod
    def backward(ctx: Context, d_loss: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return ctx.gradient if d_loss.item() == 1 else ctx.gradient * d_loss, None, None, None
