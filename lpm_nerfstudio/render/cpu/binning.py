"""Lists of splats for each tile, nearest first: a counting sort into tiles, then a radix sort inside each."""

import numpy as np
from numba import prange
from numba.cpython.unsafe.numbers import leading_zeros

from lpm_nerfstudio.render.cpu import layout
from lpm_nerfstudio.render.cpu.jit import inline, kernel, routine, share
from lpm_nerfstudio.render.cpu.layout import BATCH, Tiles
from lpm_nerfstudio.render.cpu.memory import Pointer, as_integers, prefetch, row, stack_indices

_DIGIT_BITS = 9
_MAX_DIGITS = 1 << _DIGIT_BITS
_MOVES_EACH = 8


@inline
def box(splat: Pointer) -> tuple[int, int, int, int]:
    return int(splat[layout.LEFT]), int(splat[layout.TOP]), int(splat[layout.COLUMNS]), int(splat[layout.ROWS])


@inline
def splat_index(entry: int) -> int:
    return entry & 0xFFFFFFFF


@inline
def list_seen(splats: np.ndarray, radii: np.ndarray, start: int, size: int, ids: Pointer) -> int:
    """Lists those of a batch that have a radius, without branches, and returns their number."""
    count = 0
    for index in range(start, start + size):
        ids[count] = index
        count += row(radii, index)[0] > 0
    for at in range(count):
        prefetch(row(splats, ids[at]))
    return count


@inline
def mark_box(splat: Pointer, counts: np.ndarray, task: int) -> None:
    """Marks the four corners only, whatever the size. `counts` has a spare row and column for the far ones."""
    left, top, columns, rows = box(splat)
    marks, stride = row(counts, task), counts.shape[2]
    marks[top * stride + left] += 1
    marks[top * stride + left + columns] -= 1
    marks[(top + rows) * stride + left] -= 1
    marks[(top + rows) * stride + left + columns] += 1


@inline
def count_marks(counts: np.ndarray, task: int) -> None:
    """Summing the marks along both axes gives the number of boxes over each tile."""
    for y in range(counts.shape[1]):
        along_row = 0
        for x in range(counts.shape[2]):
            along_row += counts[task, y, x]
            counts[task, y, x] = along_row + (counts[task, y - 1, x] if y else 0)


@inline
def _claim_space(task: int, counts: np.ndarray, cursors: Pointer) -> int:
    """Puts this task's entries after those of earlier tasks in each list, and returns its first slot."""
    tasks, rows, columns = len(counts), counts.shape[1] - 1, counts.shape[2] - 1
    total, slot = 0, 1
    for y in range(rows):
        for x in range(columns):
            for other in range(tasks):
                if other == task:
                    cursors[y * columns + x] = total
                total += counts[other, y, x]
                slot += counts[other, y, x] if other < task else 0
    return slot


@inline
def _enter(splat: Pointer, index: int, slot: int, stride: int, cursors: Pointer, entries: Pointer) -> int:
    """Adds a splat to the list of each tile in its box, and returns their number."""
    left, top, columns, rows = box(splat)
    integers = as_integers(splat)
    integers[layout.FIRST_SLOT] = slot
    entry = np.int64(integers[layout.DEPTH]) << 32 | index  # positive floats sort as their bits do
    tile, row_end = top * stride + left, top * stride + left + columns
    for _ in range(columns * rows):  # one loop mispredicts half as often as two
        entries[cursors[tile]] = entry
        cursors[tile] += 1
        wraps = tile + 1 == row_end
        tile, row_end = tile + 1 + wraps * (stride - columns), row_end + wraps * stride
    return columns * rows


@routine
def _fill_share(
    task: int, splats: np.ndarray, radii: np.ndarray, counts: np.ndarray, all_cursors: np.ndarray, tiles: Tiles
) -> None:
    cursors, entries, stride = row(all_cursors, task), row(tiles.entries, 0), counts.shape[2] - 1
    slot = _claim_space(task, counts, cursors)
    if task == 0:
        for tile in range(len(tiles.used)):
            tiles.starts[tile] = cursors[tile]
        tiles.starts[-1] = len(tiles.entries)
    first, end = share(len(splats), task, len(counts))
    ids = stack_indices(BATCH)
    for start in range(first, end, BATCH):
        for at in range(list_seen(splats, radii, start, min(BATCH, end - start), ids)):
            slot += _enter(row(splats, ids[at]), ids[at], slot, stride, cursors, entries)


@kernel
def fill(splats: np.ndarray, radii: np.ndarray, counts: np.ndarray, tiles: Tiles) -> None:
    """Lists each tile's splats in order of index, and gives each splat its slots."""
    cursors = np.empty((len(counts), len(tiles.starts)), np.int64)
    for task in prange(len(counts)):
        _fill_share(np.int64(task), splats, radii, counts, cursors, tiles)


@inline
def _sort_by_digit(source: Pointer, target: Pointer, count: int, digit: tuple[int, int, int], places: Pointer) -> None:
    """`digit` is the lowest entry, a shift and a mask. `places` holds how many entries have each digit."""
    (lowest, shift, mask), total = digit, 0
    for value in range(mask + 1):
        places[value], total = total, total + places[value]
    for at in range(count):
        value = (source[at] - lowest) >> shift & mask
        target[places[value]] = source[at]
        places[value] += 1


@inline
def _insert_in_order(entries: Pointer, count: int) -> bool:
    """Finishes a list that is nearly sorted. Gives up on one that is not."""
    moves = 0
    for at in range(1, count):
        entry, place = entries[at], at
        while place and entries[place - 1] > entry:
            entries[place] = entries[place - 1]
            place -= 1
        entries[place] = entry
        moves += at - place
        if moves > _MOVES_EACH * count:
            return False
    return True


@routine
def _sort_by_two_digits(entries: Pointer, count: int, spare: Pointer, lowest: int, shift: int, width: int) -> None:
    low, high, mask = stack_indices(_MAX_DIGITS), stack_indices(_MAX_DIGITS), (1 << width) - 1
    for value in range(mask + 1):
        low[value] = high[value] = 0
    for at in range(count):
        digits = (entries[at] - lowest) >> shift
        low[digits & mask] += 1
        high[digits >> width & mask] += 1
    _sort_by_digit(entries, spare, count, (lowest, shift, mask), low)
    _sort_by_digit(spare, entries, count, (lowest, shift + width, mask), high)


@routine
def sort_by_depth(entries: Pointer, count: int, spare: Pointer) -> None:
    """A stable sort. The leading bits in which depths differ nearly always settle the order; if not, all are used."""
    if count < 2:
        return
    nearest = furthest = entries[0] >> 32
    for at in range(count):
        nearest, furthest = min(nearest, entries[at] >> 32), max(furthest, entries[at] >> 32)
    differing, width = 64 - leading_zeros(furthest - nearest | 1), min(64 - leading_zeros(count), _DIGIT_BITS)
    _sort_by_two_digits(entries, count, spare, nearest << 32, 32 + max(differing - 2 * width, 0), width)
    if not _insert_in_order(entries, count):
        for shift in range(32, 64, 16):
            _sort_by_two_digits(entries, count, spare, nearest << 32, shift, np.int64(8))
