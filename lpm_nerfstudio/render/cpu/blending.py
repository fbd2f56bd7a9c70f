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
    advance,
    as_floats,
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
    log2,
    maxima,
    maximum,
    minimum,
    scale,
    totals,
    where,
)

_BLOCKS = 16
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
    """Each lane's column and row in a block."""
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
def _fetch_tile(tile: int, settings: Settings, image: np.ndarray) -> None:
    """Starts to load a tile's pixels. The processor does not foresee rows that are so short and so far apart."""
    tile_y, tile_x = divmod(tile, (settings.width + TILE - 1) // TILE)
    for y in range(tile_y * TILE, min((tile_y + 1) * TILE, settings.height)):
        for column in range(0, TILE * image.shape[1] + 1, LANES):
            prefetch(advance(row(image, y * settings.width + tile_x * TILE), column))


@inline
def triple(splat: Pointer, first: int) -> Vector:
    return broadcast(splat[first]), broadcast(splat[first + 1]), broadcast(splat[first + 2])


@inline
def colour_in(state: Pointer, at: int) -> Vector:
    return state[at + _RED], state[at + _GREEN], state[at + _BLUE]


@inline
def _shape(splat: Pointer) -> Shape:
    return triple(splat, layout.X) + triple(splat, layout.SHEAR)


@inline
def _falloff(shape: Shape, x: Lanes, y: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """log₂ of alpha at some pixels, and Q d."""
    centre_x, centre_y, qx, shear, qy, log_opacity = shape
    dy = centre_y - y
    across = centre_x - x + shear * dy
    gx, along = qx * across, qy * dy
    return log_opacity - along * dy - gx * across, gx, along + shear * gx


@inline
def _blocks_reached(splats: np.ndarray, ids: Pointer, corner: tuple[int, int], faintest: Pointer) -> Lanes:
    """For each of sixteen splats, a number with a bit for each block where its log₂ alpha reaches `faintest`.

    In a block, alpha is highest on the row or the column that is nearest to the splat's centre.
    """
    x, y, qx, shear, qy, log_opacity, _, _ = load_columns(splats, ids, 0, 0, 8)
    x, y, blocks, zero = x - (corner[0] + 0.5), y - (corner[1] + 0.5), broadcast(0.0), broadcast(0.0)
    ridge_slope = -qx * shear / (qy + qx * shear * shear)
    for top in range(0, TILE, 4):
        low, high = y - (top + 3), y - top
        row_dy = clamp(zero, low, high)
        row_peak, ridge_dx = log_opacity - qy * row_dy * row_dy, -shear * row_dy
        for column in range(4):
            left, right = x - (4 * column + 3), x - 4 * column
            off_ridge, dx = clamp(ridge_dx, left, right) - ridge_dx, clamp(zero, left, right)
            dy = clamp(ridge_slope * dx, low, high)
            across = dx + shear * dy
            peak = maximum(row_peak - qx * off_ridge * off_ridge, log_opacity - qy * dy * dy - qx * across * across)
            blocks = where(peak >= faintest[top + column], blocks + (1 << top + column), blocks)
    return blocks


@inline
def next_block(blocks: int, state: Pointer) -> tuple[int, int, Lanes, Lanes]:
    """The blocks that are left after the first, where its state begins, and its pixels' x and y."""
    at = trailing_zeros(blocks) * _FIELDS
    return blocks & blocks - 1, at, state[at + _X], state[at + _Y]


@inline
def cover(log_alpha: Lanes, state: Pointer, at: int) -> tuple[Lanes, Lanes, Lanes]:
    """Lays a splat over a block. Returns its alpha, its weight α T (zero where it is not blended) and the next T."""
    alpha = where(log_alpha >= layout.LOG_MIN_ALPHA, minimum(exp2(log_alpha), layout.MAX_ALPHA), 0.0)
    before = state[at + _TRANSMITTANCE]
    after = before - before * alpha
    is_open = after > layout.MIN_TRANSMITTANCE
    state[at + _TRANSMITTANCE] = where(is_open, after, -abs(before))
    return alpha, where(is_open, before - after, 0.0), after


@inline
def paint(colour: Vector, weight: Lanes, state: Pointer, at: int) -> None:
    state[at + _RED], state[at + _GREEN], state[at + _BLUE] = add(colour_in(state, at), scale(colour, weight))


@replaceable
def blend_splat(settings: Settings, splat: Pointer, blocks: int, state: Pointer) -> None:
    shape, colour, depth = _shape(splat), triple(splat, layout.RED), broadcast(splat[layout.DEPTH])
    while blocks:
        blocks, at, x, y = next_block(blocks, state)
        weight = cover(_falloff(shape, x, y)[0], state, at)[1]
        paint(colour, weight, state, at)
        if settings.with_depth:
            state[at + PLANES] += weight * depth


@inline
def _row_of_blocks(state: Pointer, first: int) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Their transmittances."""
    at = first * _FIELDS + _TRANSMITTANCE
    return state[at], state[at + _FIELDS], state[at + 2 * _FIELDS], state[at + 3 * _FIELDS]


@inline
def _unfinished_blocks(state: Pointer, settings: Settings, faintest: Pointer) -> int:
    """Also stores, for each block, the least log₂ alpha that could give a pixel of it a weight of `least_weight`."""
    upper = _row_of_blocks(state, 0) + _row_of_blocks(state, 4)
    light = maxima(upper + _row_of_blocks(state, 8) + _row_of_blocks(state, 12))
    faintest[0] = maximum(log2(maximum(settings.least_weight / light, 1e-6)), layout.LOG_MIN_ALPHA)
    return bits(light > settings.least_weight)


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
    _fetch_tile(tile, settings, images.colour)
    _fetch_tile(tile, settings, images.alpha)
    sort_by_depth(entries, count, spare)
    corner = _open_tile(tile, settings, len(images.planes), state, pixels)
    ids, reached, faintest = stack_indices(LANES), stack_vectors(1), stack_vectors(1)
    kept = 0
    for next_entry in range(0, count, LANES):
        unfinished = _unfinished_blocks(state, settings, faintest)
        if not unfinished:
            break
        for lane in range(LANES):
            ids[lane] = splat_index(entries[min(next_entry + lane, count - 1)])
        reached[0], first = _blocks_reached(splats, ids, corner, as_floats(faintest)), kept
        for lane in range(min(LANES, count - next_entry)):  # Those with no block are dropped, without a branch.
            prefetch(row(splats, splat_index(entries[min(next_entry + lane + 2 * LANES, count - 1)])))
            entries[kept], blocks[kept] = entries[next_entry + lane], np.int32(as_floats(reached)[lane]) & unfinished
            kept += blocks[kept] != 0
        for entry in range(first, kept):
            blend_splat(settings, row(splats, splat_index(entries[entry])), np.int64(blocks[entry]), state)
    tiles.used[tile] = kept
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
def log_alpha_gradient(covered: Vector, own: Lanes, state: Pointer, at: int) -> Lanes:
    """Takes what `cover` gave, and the gradient of the splat's weight. Moves on to what is behind the splat."""
    alpha, weight, after = covered
    behind = state[at + _BEHIND] = state[at + _BEHIND] - weight * own
    return where((after > layout.MIN_TRANSMITTANCE) & (alpha < layout.MAX_ALPHA), weight * (own - behind / after), 0.0)


@inline
def _splat_sums(splat: Pointer, blocks: int, state: Pointer, absgrad: bool, with_depth: bool, coverage: bool) -> Lanes:
    shape, colour, depth = _shape(splat), triple(splat, layout.RED), broadcast(splat[layout.DEPTH])
    v_sum = x_sum = y_sum = xx_sum = xy_sum = yy_sum = abs_x_sum = abs_y_sum = d_depth = weights = broadcast(0.0)
    d_colour = v_sum, v_sum, v_sum
    while blocks:
        blocks, at, x, y = next_block(blocks, state)
        log_alpha, gx, gy = _falloff(shape, x, y)
        covered, d_pixel = cover(log_alpha, state, at), colour_in(state, at)
        own, d_colour = dot(colour, d_pixel), add(d_colour, scale(d_pixel, covered[1]))
        if with_depth:
            own += depth * state[at + PLANES]
            d_depth += covered[1] * state[at + PLANES]
        if coverage:
            weights += covered[1]
        v = log_alpha_gradient(covered, own, state, at)
        vx, vy = v * gx, v * gy
        v_sum, x_sum, y_sum = v_sum + v, x_sum + vx, y_sum + vy
        xx_sum, xy_sum, yy_sum = xx_sum + vx * gx, xy_sum + vx * gy, yy_sum + vy * gy
        if absgrad:
            abs_x_sum, abs_y_sum = abs_x_sum + abs(vx), abs_y_sum + abs(vy)
    of_shape = v_sum, x_sum, y_sum, xx_sum, xy_sum, yy_sum, d_depth
    return totals(of_shape + d_colour + (abs_x_sum, abs_y_sum, weights))


@replaceable
def unblend_splat(
    settings: Settings, splat: Pointer, blocks: int, with_depth: bool, state: Pointer, sums: Pointer
) -> None:
    """Fills the splat's row of sums for this tile. The usual cases are compiled apart, without what they lack."""
    if with_depth or settings.with_coverage:
        store(sums, 0, _splat_sums(splat, blocks, state, settings.absgrad, with_depth, True))
    elif settings.absgrad:
        store(sums, 0, _splat_sums(splat, blocks, state, True, False, False))
    else:
        store(sums, 0, _splat_sums(splat, blocks, state, False, False, False))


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
    _fetch_tile(tile + 1, settings, images.colour)
    _fetch_tile(tile + 1, settings, gradients.colour)
    for entry in range(used):
        prefetch(row(splats, splat_index(entries[min(entry + 2 * _AHEAD, used - 1)])))
        prefetch(row(sums.rows, _slot(row(splats, splat_index(entries[min(entry + _AHEAD, used - 1)])), corner)))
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
