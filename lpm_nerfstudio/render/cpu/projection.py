"""The passes over Gaussians: from parameters to splats, and from the tiles' sums back to gradients."""

import numpy as np
from numba import prange

from lpm_nerfstudio.render.cpu import adam, binning, geometry, harmonics, layout
from lpm_nerfstudio.render.cpu.geometry import CameraLanes, Quaternion
from lpm_nerfstudio.render.cpu.jit import inline, kernel, replaceable, routine, share
from lpm_nerfstudio.render.cpu.layout import BATCH, Parameters, Settings, Sums
from lpm_nerfstudio.render.cpu.memory import (
    Pointer,
    advance,
    as_integers,
    load,
    load_columns,
    prefetch,
    row,
    stack_indices,
    store,
    store_columns,
    take_ticket,
)
from lpm_nerfstudio.render.cpu.simd import (
    LANES,
    Lanes,
    Matrix,
    Vector,
    add,
    apply_transposed,
    bits,
    broadcast,
    ceil,
    clamp,
    floor,
    log2,
    maximum,
    minimum,
    mix,
    scale,
    sqrt,
    where,
)

_PADDED_BATCH = BATCH + LANES

Shape = tuple[Vector, Quaternion, Vector]


@inline
def _pad(ids: Pointer, count: int) -> None:
    """Spare lanes repeat the last Gaussian, so that they write what it writes."""
    for spare in range(count, count + LANES):
        ids[spare] = ids[max(count - 1, 0)]


@inline
def _fetch(rows: np.ndarray, index: int, columns: int) -> None:
    """Starts to load a row, so that the wait for it overlaps other work."""
    for column in range(0, columns + LANES - 1, LANES):
        prefetch(advance(row(rows, index), min(column, columns - 1)))


@inline
def tile_span(centre: Lanes, reach: Lanes, box_centre: Lanes, radius: Lanes, size: Lanes) -> tuple[Lanes, Lanes]:
    """The first tile and the number of tiles with a pixel in reach, among those that gsplat's radius allows."""
    tiles = ceil(size * (1 / layout.TILE))
    first = clamp(floor(maximum(centre - (reach - 0.5), box_centre - radius) * (1 / layout.TILE)), 0.0, tiles)
    end = clamp(ceil(minimum(centre + (reach - 0.5), box_centre + radius) * (1 / layout.TILE)), 0.0, tiles)
    return first, maximum(end - first, 0.0)


@inline
def falloff(xy: Lanes, yy: Lanes, determinant: Lanes, factor: Lanes) -> Vector:
    """A splat's QX, SHEAR and QY, where Q is the inverse of its covariance times `factor`."""
    inverse = 1.0 / yy
    return factor * yy / determinant, -xy * inverse, factor * inverse


@inline
def load_shape(gaussians: Parameters, ids: Pointer, at: int) -> Shape:
    mean, scales = load_columns(gaussians.means, ids, at, 0, 3), load_columns(gaussians.scales, ids, at, 0, 3)
    return mean, load_columns(gaussians.quats, ids, at, 0, 4), scales


@replaceable
def may_be_seen(settings: Settings, gaussians: Parameters, camera: CameraLanes, ids: Pointer, at: int) -> int:
    """A bit for each Gaussian that a quick test cannot rule out."""
    mean, scales = load_columns(gaussians.means, ids, at, 0, 3), load_columns(gaussians.scales, ids, at, 0, 3)
    return bits(geometry.is_near_view(camera, mean, scales))


@replaceable
def place(
    settings: Settings, gaussians: Parameters, camera: CameraLanes, ids: Pointer, at: int, splats: np.ndarray
) -> None:
    mean, quaternion, scales = load_shape(gaussians, ids, at)
    seen = geometry.footprint(camera, mean, quaternion, scales)
    (opacity,) = load_columns(gaussians.opacities, ids, at, 0, 1)
    if settings.antialiased:
        opacity *= geometry.compensation(seen)
    x, y = geometry.pixel(camera, seen)
    radius, log_opacity = geometry.screen_radius(camera, seen), log2(opacity)
    reach = (log_opacity - layout.LOG_MIN_ALPHA) * (1 / layout.CONIC_TO_Q)
    left, columns = tile_span(x, sqrt(reach * seen.xx), x, radius, camera.width)
    top, rows = tile_span(y, sqrt(reach * seen.yy), y, radius, camera.height)
    rows = where((radius > 0.0) & (opacity >= layout.MIN_ALPHA) & (columns > 0.0), rows, 0.0)
    qx, shear, qy = falloff(seen.xy, seen.yy, seen.determinant, broadcast(layout.CONIC_TO_Q))
    store_columns(splats, ids, at, 0, (x, y, qx, shear, qy, log_opacity, seen.depth, radius, left, top, columns, rows))


@inline
def _colour(gaussians: Parameters, camera: CameraLanes, degree: int, ids: Pointer, at: int, splats: np.ndarray) -> None:
    offset = add(load_columns(gaussians.means, ids, at, 0, 3), scale(camera.centre, broadcast(-1.0)))
    base = load_columns(gaussians.base_colours, ids, at, 0, 3)
    red, green, blue = harmonics.shade(offset, degree, base, gaussians.harmonics, ids, at)
    store_columns(splats, ids, at, layout.RED, (maximum(red, 0.0), maximum(green, 0.0), maximum(blue, 0.0)))


@routine
def _project_share(
    task: int, gaussians: Parameters, settings: Settings, splats: np.ndarray, radii: np.ndarray, counts: np.ndarray
) -> None:
    camera, ids = geometry.unpack_camera(settings.camera), stack_indices(_PADDED_BATCH)
    first, end = share(len(splats), task, len(counts))
    for start in range(first, end, BATCH):
        size = min(BATCH, end - start)
        for at in range(size):
            ids[at], row(radii, start)[at] = start + at, 0
        _pad(ids, size)
        near = 0
        for at in range(0, size, LANES):
            chosen = may_be_seen(settings, gaussians, camera, ids, at)
            for lane in range(min(LANES, size - at)):
                ids[near] = start + at + lane
                near += chosen >> lane & 1
        _pad(ids, near)
        for at in range(0, near, LANES):
            for lane in range(LANES):
                _fetch(gaussians.harmonics, ids[at + lane], 3 * settings.degree * (settings.degree + 2))
            place(settings, gaussians, camera, ids, at, splats)
        drawn = 0
        for at in range(near):
            index = ids[drawn] = ids[at]
            row(radii, index)[0] = row(splats, index)[layout.RADIUS]
            drawn += row(splats, index)[layout.ROWS] > 0
        _pad(ids, drawn)
        for at in range(0, drawn, LANES):
            _colour(gaussians, camera, settings.degree, ids, at, splats)
        for at in range(drawn):
            binning.mark_box(row(splats, ids[at]), counts, task)
    binning.count_marks(counts, task)


@kernel
def project(
    gaussians: Parameters, settings: Settings, splats: np.ndarray, radii: np.ndarray, counts: np.ndarray
) -> None:
    """Fills `radii`, and `splats` where the radius is not zero.

    Each task counts its share into tiles, in its own zeroed plane of `counts`.
    """
    for task in prange(len(counts)):
        _project_share(np.int64(task), gaussians, settings, splats, radii, counts)


@inline
def _gather(splat: Pointer, slot: int, sums: Sums, column: int) -> bool:
    """Adds up a splat's tiles into its first slot, in a fixed order, so that threads cannot change the result."""
    total, touched = broadcast(0.0), 0
    for tile in range(slot, slot + int(splat[layout.COLUMNS] * splat[layout.ROWS])):
        written = row(sums.written, tile)[0]
        total, touched = total + load(row(sums.rows, tile * written), column), touched | written
    if touched:
        store(row(sums.rows, slot), column, total)
    return touched > 0


@replaceable
def chain_rule(
    settings: Settings, camera: CameraLanes, shape: Shape, sums: np.ndarray, slots: Pointer, at: int
) -> tuple[Quaternion, Vector, Vector, Matrix]:
    """The gradients of the quaternion, the scales and the mean in camera space, and the shape's in the rotation's."""
    (mean, quaternion, scales), columns = shape, load_columns(sums, slots, at, 0, 10)
    seen = geometry.footprint(camera, mean, quaternion, scales)
    d_a, d_b = geometry.spread_gradients(seen, columns, settings.antialiased)
    d_quaternion, d_scales, d_jx, d_jy = geometry.shape_gradients(seen, quaternion, scales, d_a, d_b)
    d_position, d_rotation = geometry.position_gradients(camera, seen, columns, d_jx, d_jy)
    return d_quaternion, d_scales, d_position, d_rotation


@inline
def _differentiate(
    gaussians: Parameters,
    camera: CameraLanes,
    settings: Settings,
    splats: np.ndarray,
    all_sums: np.ndarray,
    slots: Pointer,
    ids: Pointer,
    at: int,
    gradients: Parameters,
    harmonics_ids: Pointer,
) -> tuple[Lanes, ...]:
    """Stores sixteen Gaussians' gradients, and returns their shares in that of the camera, laid out as it is packed."""
    shape = load_shape(gaussians, ids, at)
    mean, sums = shape[0], load_columns(all_sums, slots, at, 0, 10)
    d_quaternion, d_scales, d_position, d_rotation = chain_rule(settings, camera, shape, all_sums, slots, at)

    red, green, blue = load_columns(splats, ids, at, layout.RED, 3)
    d_colour = (
        where(red > 0.0, sums[layout.D_RED], 0.0),
        where(green > 0.0, sums[layout.D_GREEN], 0.0),
        where(blue > 0.0, sums[layout.D_BLUE], 0.0),
    )
    one, minus_one = broadcast(1.0), broadcast(-1.0)
    offset = mix(mean, one, camera.centre, minus_one)
    d_base, d_offset = harmonics.shade_backward(
        offset, settings.degree, d_colour, gaussians.harmonics, gradients.harmonics, ids, harmonics_ids, at
    )

    store_columns(gradients.means, ids, at, 0, add(apply_transposed(camera.rotation, d_position), d_offset))
    store_columns(gradients.quats, ids, at, 0, d_quaternion)
    store_columns(gradients.scales, ids, at, 0, d_scales)
    store_columns(
        gradients.opacities, ids, at, 0, (sums[layout.V] / load_columns(gaussians.opacities, ids, at, 0, 1)[0],)
    )
    store_columns(gradients.base_colours, ids, at, 0, d_base)
    return (
        mix(d_rotation[0], one, mean, d_position[0])
        + mix(d_rotation[1], one, mean, d_position[1])
        + mix(d_rotation[2], one, mean, d_position[2])
        + d_position
        + scale(d_offset, minus_one)
    )


@inline
def _clear(rows: np.ndarray, start: int, size: int) -> None:
    values = row(rows, start)
    for index in range(size * rows.shape[1]):
        values[index] = 0


@inline
def _report(sums: Pointer, screen: np.ndarray, index: int) -> None:
    to_pixel = np.float32(1 / layout.CONIC_TO_Q)
    row(screen, 0)[index], row(screen, 1)[index] = -to_pixel * sums[layout.V_GX], -to_pixel * sums[layout.V_GY]
    row(screen, 2)[index], row(screen, 3)[index] = to_pixel * sums[layout.ABS_V_GX], to_pixel * sums[layout.ABS_V_GY]
    if len(screen) > 4:
        row(screen, 4)[index] = sums[layout.WEIGHT]


@routine
def _project_batch_backward(
    batch: int,
    thread: int,
    gaussians: Parameters,
    settings: Settings,
    splats: np.ndarray,
    radii: np.ndarray,
    sums: Sums,
    gradients: Parameters,
    screen: np.ndarray,
    d_camera: np.ndarray,
    update: adam.Update,
) -> None:
    camera = geometry.unpack_camera(settings.camera)
    ids, slots, harmonics_ids = stack_indices(_PADDED_BATCH), stack_indices(_PADDED_BATCH), stack_indices(_PADDED_BATCH)
    start = batch * BATCH
    size, harmonics_start = min(BATCH, len(splats) - start), thread * BATCH if len(update.values) else start
    for rows in gradients[:-1]:
        _clear(rows, start, size)
    _clear(gradients.harmonics, harmonics_start, size)
    for plane in range(len(screen)):
        for index in range(size):
            advance(row(screen, plane), start)[index] = 0
    if len(d_camera):
        _clear(d_camera, start, size)
    seen, touched = binning.list_seen(splats, radii, start, size, ids), 0
    for at in range(seen):
        index = ids[touched] = ids[at]
        slots[touched] = as_integers(row(splats, index))[layout.FIRST_SLOT]
        _fetch(gaussians.harmonics, index, gaussians.harmonics.shape[1])
        if _gather(row(splats, index), slots[touched], sums, np.int64(0)):
            if sums.rows.shape[1] > LANES:
                _gather(row(splats, index), slots[touched], sums, np.int64(LANES))
            if len(screen):
                _report(row(sums.rows, slots[touched]), screen, index)
            touched += 1
    _pad(ids, touched)
    _pad(slots, touched)
    for at in range(0, touched, LANES):
        for lane in range(LANES):
            harmonics_ids[at + lane] = ids[at + lane] - start + harmonics_start
        shares = _differentiate(
            gaussians, camera, settings, splats, sums.rows, slots, ids, at, gradients, harmonics_ids
        )
        if len(d_camera):
            store_columns(d_camera, ids, at, 0, shares)
    if len(update.values):
        adam.update_range(update, start, start + size, row(gradients.harmonics, harmonics_start))


@kernel
def project_backward(
    threads: int,
    gaussians: Parameters,
    settings: Settings,
    splats: np.ndarray,
    radii: np.ndarray,
    sums: Sums,
    gradients: Parameters,
    screen: np.ndarray,
    d_camera: np.ndarray,
    update: adam.Update,
) -> None:
    """Fills `gradients`, `screen` and `d_camera`.

    The rows of `screen`, if it has them, get the gradients of the splats' x and y, their absolute forms, and the sums
    of their weights. `d_camera`, unless it is empty, gets each Gaussian's share in the gradient of the camera's
    rotation, translation and centre. Unless `update` is empty, each batch's harmonics are stepped while they are in
    the cache, and their gradient needs only a batch of rows for each thread.
    """
    tickets = np.zeros(1, np.int64)
    for thread in prange(threads):
        batch = take_ticket(tickets, thread)
        while batch * BATCH < len(splats):
            _project_batch_backward(
                batch, np.int64(thread), gaussians, settings, splats, radii, sums, gradients, screen, d_camera, update
            )
            batch = take_ticket(tickets, thread)
