"""The passes over tiles: alpha blending from front to back, and its gradient.

A pixel's colour is Σ αᵢ Tᵢ cᵢ + T·background, where Tᵢ is the product of (1 - α) over nearer splats. As in gsplat, a
pixel is finished just before T would fall to `MIN_TRANSMITTANCE`; we then keep its T negated.
"""

import numpy as np
from numba import prange
from numba.cpython.unsafe.numbers import trailing_zeros

from lpm_nerfstudio.render.cpu import layout
from lpm_nerfstudio.render.cpu.binning import box, sort_by_depth, splat_index
from lpm_nerfstudio.render.cpu.jit import inline, kernel, replaceable, routine
from lpm_nerfstudio.render.cpu.layout import TILE, Images, Settings, Sums, Tiles
from lpm_nerfstudio.render.cpu.memory import (
    Pointer,
    as_integers,
    load_columns,
    prefetch,
    row,
    stack_indices,
    stack_vectors,
    store,
    store_columns,
    take_ticket,
)
from lpm_nerfstudio.render.cpu.simd import (
    LANES,
    Lanes,
    Vector,
    add,
    bits,
    broadcast,
    clamp,
    dot,
    exp2,
    floor,
    lane_numbers,
    minimum,
    scale,
    totals,
    where,
)

_BLOCKS = 16
_RUN = 32  # splats between two looks at which blocks are finished
_AHEAD = 8  # splats that the backward pass fetches early

# A tile's state has these vectors for each block. Going backward, colour and planes hold their gradients.
_X, _Y, _TRANSMITTANCE, _RED, _GREEN, _BLUE, _BEHIND, PLANES = range(8)
MOST_PLANES = 6
_FIELDS = PLANES + MOST_PLANES
_STATE = _BLOCKS * _FIELDS
_PIXELS = TILE * TILE

Shape = tuple[Lanes, Lanes, Lanes, Lanes, Lanes, Lanes]


@inline
def _grid() -> tuple[Lanes, Lanes]:
    """Each lane's column and row in a 4×4 grid: of pixels in a block, or of blocks in a tile."""
    y = floor(lane_numbers() * 0.25)
    return lane_numbers() - 4.0 * y, y


@inline
def _open_tile(tile: int, settings: Settings, planes: int, state: Pointer, pixels: Pointer) -> tuple[int, int]:
    """Resets the state, with places outside the image finished, and lists their pixels. Returns the tile's corner."""
    tile_y, tile_x = divmod(tile, (settings.width + TILE - 1) // TILE)
    left, top, (columns, rows) = tile_x * TILE, tile_y * TILE, _grid()
    for block in range(_BLOCKS):
        at, block_x, block_y = block * _FIELDS, left + block % 4 * 4, top + block // 4 * 4
        x, y = columns + block_x, rows + block_y
        state[at + _X], state[at + _Y] = x + 0.5, y + 0.5
        state[at + _TRANSMITTANCE] = where((x < settings.width) & (y < settings.height), 1.0, 0.0)
        for field in range(_RED, PLANES + planes):
            state[at + field] = broadcast(0.0)
        for lane in range(LANES):
            pixel_x, pixel_y = (
                min(block_x + lane % 4, settings.width - 1),
                min(block_y + lane // 4, settings.height - 1),
            )
            pixels[block * LANES + lane] = pixel_y * settings.width + pixel_x
    return left, top


@inline
def triple(splat: Pointer, first: int) -> Vector:
    return broadcast(splat[first]), broadcast(splat[first + 1]), broadcast(splat[first + 2])


@inline
def colour_in(state: Pointer, at: int) -> Vector:
    return state[at + _RED], state[at + _GREEN], state[at + _BLUE]


@inline
def _shape(splat: Pointer) -> Shape:
    return triple(splat, layout.X) + triple(splat, layout.QXY)


@inline
def _falloff(shape: Shape, dx: Lanes, dy: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """log₂ of alpha at an offset d, and Q d."""
    _, _, qxx, qxy, qyy, log_opacity = shape
    gx, gy = qxx * dx + qxy * dy, qxy * dx + qyy * dy
    return log_opacity - dx * gx - dy * gy, gx, gy


@inline
def _blocks_reached(splat: Pointer, first_x: Lanes, first_y: Lanes) -> int:
    """A bit for each block that the splat's ellipse meets, given the blocks' first pixels.

    Within a rectangle, alpha peaks on one of the two lines through the point nearest to the centre.
    """
    shape = _shape(splat)
    high_x, high_y = shape[0] - first_x, shape[1] - first_y
    dx, dy = clamp(broadcast(0.0), high_x - 3.0, high_x), clamp(broadcast(0.0), high_y - 3.0, high_y)
    best_dy = clamp(dx * (-splat[layout.QXY] / splat[layout.QYY]), high_y - 3.0, high_y)
    best_dx = clamp(dy * (-splat[layout.QXY] / splat[layout.QXX]), high_x - 3.0, high_x)
    on_column, on_row = _falloff(shape, dx, best_dy)[0], _falloff(shape, best_dx, dy)[0]
    return bits(on_column >= layout.LOG_MIN_ALPHA) | bits(on_row >= layout.LOG_MIN_ALPHA)


@inline
def next_block(blocks: int, state: Pointer) -> tuple[int, int, Lanes, Lanes]:
    """The blocks that are left after the first, where its state begins, and its pixels' x and y."""
    at = trailing_zeros(blocks) * _FIELDS
    return blocks & blocks - 1, at, state[at + _X], state[at + _Y]


@inline
def cover(log_alpha: Lanes, state: Pointer, at: int) -> tuple[Lanes, Lanes]:
    """Lays a splat over a block. Returns its alpha (zero where it is not blended) and the T that it met."""
    alpha = where(log_alpha >= layout.LOG_MIN_ALPHA, minimum(exp2(log_alpha), layout.MAX_ALPHA), 0.0)
    before = state[at + _TRANSMITTANCE]
    after = before - before * alpha
    open_ = after > layout.MIN_TRANSMITTANCE
    state[at + _TRANSMITTANCE] = where(open_, after, -abs(before))
    return where(open_, alpha, 0.0), before


@inline
def paint(colour: Vector, weight: Lanes, state: Pointer, at: int) -> None:
    state[at + _RED], state[at + _GREEN], state[at + _BLUE] = add(colour_in(state, at), scale(colour, weight))


@replaceable
def blend_splat(settings: Settings, splat: Pointer, blocks: int, state: Pointer) -> None:
    shape, colour, depth = _shape(splat), triple(splat, layout.RED), broadcast(splat[layout.DEPTH])
    while blocks:
        blocks, at, x, y = next_block(blocks, state)
        alpha, transmittance = cover(_falloff(shape, shape[0] - x, shape[1] - y)[0], state, at)
        weight = alpha * transmittance
        paint(colour, weight, state, at)
        if settings.with_depth:
            state[at + PLANES] += weight * depth


@inline
def _unfinished_blocks(state: Pointer) -> int:
    blocks = 0
    for block in range(_BLOCKS):
        blocks |= (bits(state[block * _FIELDS + _TRANSMITTANCE] > 0.0) != 0) << block
    return blocks


@inline
def _write_pixels(state: Pointer, pixels: Pointer, settings: Settings, images: Images) -> None:
    """Last to first, so that a pixel at the edge is written after the places outside that stand in for it."""
    for block in range(_BLOCKS - 1, -1, -1):
        at, first = block * _FIELDS, block * LANES
        transmittance = abs(state[at + _TRANSMITTANCE])
        red, green, blue = add(colour_in(state, at), scale(triple(row(settings.background, 0), 0), transmittance))
        store_columns(images.colour, pixels, first, 0, (minimum(red, 1.0), minimum(green, 1.0), minimum(blue, 1.0)))
        store_columns(images.alpha, pixels, first, 0, (1.0 - transmittance,))
        for plane in range(len(images.planes)):
            store_columns(images.planes[plane], pixels, first, 0, (state[at + PLANES + plane],))


@routine
def _blend_tile(
    tile: int, splats: np.ndarray, tiles: Tiles, settings: Settings, spare: Pointer, images: Images
) -> None:
    state, pixels, start = stack_vectors(_STATE), stack_indices(_PIXELS), tiles.starts[tile]
    entries, blocks, count = row(tiles.entries, start), row(tiles.blocks, start), tiles.starts[tile + 1] - start
    sort_by_depth(entries, count, spare)
    corner, (columns, rows) = _open_tile(tile, settings, len(images.planes), state, pixels), _grid()
    first_x, first_y = 4.0 * columns + (corner[0] + 0.5), 4.0 * rows + (corner[1] + 0.5)
    used, unfinished = 0, _unfinished_blocks(state)
    while used < count and unfinished:
        end = min(used + _RUN, count)
        for entry in range(used, end):
            blocks[entry] = _blocks_reached(row(splats, splat_index(entries[entry])), first_x, first_y) & unfinished
        for entry in range(used, end):
            prefetch(row(splats, splat_index(entries[min(entry + _RUN, count - 1)])))
            blend_splat(settings, row(splats, splat_index(entries[entry])), np.int64(blocks[entry]), state)
        used, unfinished = end, _unfinished_blocks(state)
    tiles.used[tile] = used
    _write_pixels(state, pixels, settings, images)


@kernel
def blend(threads: int, splats: np.ndarray, tiles: Tiles, settings: Settings, images: Images) -> None:
    """Sorts the tiles' lists and fills `images`, with colour over the background and clamped."""
    longest = 0
    for tile in range(len(tiles.used)):
        longest = max(longest, tiles.starts[tile + 1] - tiles.starts[tile])
    spare, tickets = np.empty((threads, longest), np.int64), np.zeros(1, np.int64)
    for thread in prange(threads):
        tile = take_ticket(tickets, thread)
        while tile < len(tiles.used):
            _blend_tile(tile, splats, tiles, settings, row(spare, thread), images)
            tile = take_ticket(tickets, thread)


@inline
def _read_gradients(state: Pointer, pixels: Pointer, images: Images, gradients: Images) -> None:
    """`_BEHIND` is the part of the (linearised) loss that is due to everything behind the current splat."""
    for block in range(_BLOCKS):
        at, first = block * _FIELDS, block * LANES
        colour = load_columns(images.colour, pixels, first, 0, 3)
        for channel, gradient in enumerate(load_columns(gradients.colour, pixels, first, 0, 3)):
            state[at + _RED + channel] = where(colour[channel] < 1.0, gradient, 0.0)
        behind = dot(colour, colour_in(state, at))
        if len(gradients.alpha):
            (alpha,) = load_columns(images.alpha, pixels, first, 0, 1)
            behind -= load_columns(gradients.alpha, pixels, first, 0, 1)[0] * (1.0 - alpha)
        for plane in range(len(gradients.planes)):
            state[at + PLANES + plane] = load_columns(gradients.planes[plane], pixels, first, 0, 1)[0]
            behind += state[at + PLANES + plane] * load_columns(images.planes[plane], pixels, first, 0, 1)[0]
        state[at + _BEHIND] = behind


@inline
def log_alpha_gradient(alpha: Lanes, weight: Lanes, own: Lanes, state: Pointer, at: int) -> Lanes:
    """`own` is the gradient of the splat's weight. Moves on to what is behind the splat."""
    behind = state[at + _BEHIND] = state[at + _BEHIND] - weight * own
    return where(alpha < layout.MAX_ALPHA, weight * own - behind * (alpha / (1.0 - alpha)), 0.0)


@replaceable
def unblend_splat(
    settings: Settings, splat: Pointer, blocks: int, with_depth: bool, state: Pointer, sums: Pointer
) -> None:
    """Fills the splat's row of sums for this tile."""
    shape, colour, depth = _shape(splat), triple(splat, layout.RED), broadcast(splat[layout.DEPTH])
    v_sum = x_sum = y_sum = xx_sum = xy_sum = yy_sum = abs_x_sum = abs_y_sum = d_depth = weights = broadcast(0.0)
    d_colour = v_sum, v_sum, v_sum
    while blocks:
        blocks, at, x, y = next_block(blocks, state)
        log_alpha, gx, gy = _falloff(shape, shape[0] - x, shape[1] - y)
        alpha, transmittance = cover(log_alpha, state, at)
        weight, d_pixel = alpha * transmittance, colour_in(state, at)
        own = dot(colour, d_pixel)
        d_colour, weights = add(d_colour, scale(d_pixel, weight)), weights + weight
        if with_depth:
            own += depth * state[at + PLANES]
            d_depth += weight * state[at + PLANES]
        v = log_alpha_gradient(alpha, weight, own, state, at)
        vx, vy = v * gx, v * gy
        v_sum, x_sum, y_sum = v_sum + v, x_sum + vx, y_sum + vy
        xx_sum, xy_sum, yy_sum = xx_sum + vx * gx, xy_sum + vx * gy, yy_sum + vy * gy
        abs_x_sum, abs_y_sum = abs_x_sum + abs(vx), abs_y_sum + abs(vy)
    of_shape = v_sum, x_sum, y_sum, xx_sum, xy_sum, yy_sum, d_depth
    store(sums, 0, totals(of_shape + d_colour + (abs_x_sum, abs_y_sum, weights)))


@inline
def _slot(splat: Pointer, corner: tuple[int, int]) -> int:
    left, top, columns, _ = box(splat)
    return as_integers(splat)[layout.FIRST_SLOT] + (corner[1] // TILE - top) * columns + corner[0] // TILE - left


@routine
def _unblend_tile(
    tile: int, splats: np.ndarray, tiles: Tiles, settings: Settings, images: Images, gradients: Images, sums: Sums
) -> None:
    state, pixels, used = stack_vectors(_STATE), stack_indices(_PIXELS), tiles.used[tile]
    entries, blocks = row(tiles.entries, tiles.starts[tile]), row(tiles.blocks, tiles.starts[tile])
    corner = _open_tile(tile, settings, len(gradients.planes), state, pixels)
    _read_gradients(state, pixels, images, gradients)
    for entry in range(used):
        prefetch(row(splats, splat_index(entries[min(entry + 2 * _AHEAD, used - 1)])))
        prefetch(row(sums.rows, _slot(row(splats, splat_index(entries[min(entry + _AHEAD, used - 1)])), corner)))
        if blocks[entry]:
            splat = row(splats, splat_index(entries[entry]))
            slot, with_depth = _slot(splat, corner), len(gradients.planes) > 0
            unblend_splat(settings, splat, np.int64(blocks[entry]), with_depth, state, row(sums.rows, slot))
            row(sums.written, slot)[0] = 1


@kernel
def blend_backward(
    threads: int, splats: np.ndarray, tiles: Tiles, settings: Settings, images: Images, gradients: Images, sums: Sums
) -> None:
    """Replays the blending and fills the slots of `sums` that it touches. Gradients with no rows count as zero."""
    tickets = np.zeros(1, np.int64)
    for thread in prange(threads):
        tile = take_ticket(tickets, thread)
        while tile < len(tiles.used):
            _unblend_tile(tile, splats, tiles, settings, images, gradients, sums)
            tile = take_ticket(tickets, thread)
