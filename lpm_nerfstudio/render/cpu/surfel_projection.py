"""The projection of sixteen surfels at once, and its gradient.

The point at s on a surfel, in standard deviations, is seen at J s / (1 + K·s) from the pixel of its centre. Unlike
gsplat's matrix, this form subtracts no large numbers. Vectors along the surfel have a third component of zero.
"""

from typing import NamedTuple

import numpy as np

from lpm_nerfstudio.render.cpu import geometry, layout, projection
from lpm_nerfstudio.render.cpu.geometry import CameraLanes, Quaternion
from lpm_nerfstudio.render.cpu.jit import inline
from lpm_nerfstudio.render.cpu.layout import Parameters, SurfelSettings
from lpm_nerfstudio.render.cpu.memory import Pointer, load_columns, store_columns
from lpm_nerfstudio.render.cpu.projection import Shape, falloff, load_shape, tile_span
from lpm_nerfstudio.render.cpu.simd import (
    LANES,
    Lanes,
    Matrix,
    Vector,
    add,
    apply,
    apply_transposed,
    broadcast,
    ceil,
    cross,
    dot,
    log2,
    maximum,
    minimum,
    mix,
    scale,
    sqrt,
    where,
)
from lpm_nerfstudio.render.types import LEAST_FACING

_EVERYWHERE = 1e12  # square pixels
_LEAST_AREA = 1e-18


class Disc(NamedTuple):
    """Surfels in one camera's frame."""

    centre: Vector
    axes: Matrix
    """Of unit length. The last is the normal, turned to the camera."""
    lens: Matrix
    """The gradients of the pixel's x and y and of log depth."""
    jx: Vector
    jy: Vector
    k: Vector
    facing: Lanes
    """normal·centre, kept from zero."""


@inline
def _disc(camera: CameraLanes, shape: Shape) -> Disc:
    mean, quaternion, scales = shape
    centre, axes = add(apply(camera.rotation, mean), camera.translation), geometry.axes_of(quaternion)
    u, v, normal = apply(camera.rotation, axes[0]), apply(camera.rotation, axes[1]), apply(camera.rotation, axes[2])
    normal, zero, near = scale(normal, where(dot(normal, centre) < 0.0, 1.0, -1.0)), broadcast(0.0), 1.0 / centre[2]
    fx, fy = camera.fx * near, camera.fy * near
    lens = (fx, zero, -fx * centre[0] * near), (zero, fy, -fy * centre[1] * near), (zero, zero, near)
    along_u, along_v = scale(apply(lens, u), scales[0]), scale(apply(lens, v), scales[1])
    jx, jy, k = (along_u[0], along_v[0], zero), (along_u[1], along_v[1], zero), (along_u[2], along_v[2], zero)
    facing = minimum(dot(normal, centre), -LEAST_FACING * sqrt(dot(centre, centre)))
    return Disc(centre, (u, v, normal), lens, jx, jy, k, facing)


@inline
def _inverse(disc: Disc) -> tuple[Vector, Vector, Vector]:
    """The columns of A = J⁻¹, and K. A surfel with no area is left to the low-pass."""
    area, zero = cross(disc.jx, disc.jy)[2], broadcast(0.0)
    kept = where(abs(area) > _LEAST_AREA, 1.0, 0.0)
    factor, point = where(kept > 0.0, 1.0 / area, 0.0), (1.0 - kept) * _LEAST_AREA**-0.5
    of_x = disc.jy[1] * factor + point, -disc.jy[0] * factor, zero
    return of_x, (-disc.jx[1] * factor, disc.jx[0] * factor + point, zero), scale(disc.k, kept)


@inline
def _outline(disc: Disc, level: Lanes) -> tuple[Lanes, Lanes, Vector, Lanes]:
    """The image of |s|² = level: its offset, its xx, xy and yy, and a number that is positive if it is an ellipse."""
    ahead = 1.0 - level * dot(disc.k, disc.k)
    gain = level / ahead
    x, y = -gain * dot(disc.jx, disc.k), -gain * dot(disc.jy, disc.k)
    gram = dot(disc.jx, disc.jx), dot(disc.jx, disc.jy), dot(disc.jy, disc.jy)
    return x, y, add(scale(gram, gain), (x * x, x * y, y * y)), ahead


@inline
def _bounds(disc: Disc, level: Lanes) -> tuple[Lanes, Lanes, Vector]:
    """An ellipse round that outline and the low-pass too, never so thin that its determinant is lost in rounding."""
    x, y, (xx, xy, yy), ahead = _outline(disc, level)
    margin, closed = 0.5 * level / ahead + 1e-4 * (xx + yy), ahead > 0.01
    xx, yy = where(closed, xx + margin, _EVERYWHERE), where(closed, yy + margin, _EVERYWHERE)
    return where(closed, x, 0.0), where(closed, y, 0.0), (xx, where(closed, xy, 0.0), yy)


@inline
def _slopes(camera: CameraLanes, disc: Disc) -> tuple[Lanes, Lanes]:
    return disc.axes[2][0] / (camera.fx * disc.facing), disc.axes[2][1] / (camera.fy * disc.facing)


@projection.may_be_seen.register(SurfelSettings)
def _all_may_be_seen(
    settings: SurfelSettings, gaussians: Parameters, camera: CameraLanes, ids: Pointer, at: int
) -> int:
    """A surfel is drawn in true perspective, so its size on screen has no simple bound."""
    return -1


@projection.place.register(SurfelSettings)
def _place(
    settings: SurfelSettings, gaussians: Parameters, camera: CameraLanes, ids: Pointer, at: int, splats: np.ndarray
) -> None:
    disc, (opacity,) = _disc(camera, load_shape(gaussians, ids, at)), load_columns(gaussians.opacities, ids, at, 0, 1)
    x, y = disc.lens[0][0] * disc.centre[0] + camera.cx, disc.lens[1][1] * disc.centre[1] + camera.cy
    # gsplat centres its square of tiles, and the low-pass, on the outline at one standard deviation.
    dx, dy, (xx, _, yy), _ = _outline(disc, broadcast(1.0))
    box_x, box_y, radius = x + dx, y + dy, ceil(3.0 * sqrt(maximum(1e-4, maximum(xx, yy))))
    radius, log_opacity = geometry.radius_if_seen(camera, box_x, box_y, disc.centre[2], radius), log2(opacity)

    headroom = maximum(log_opacity - layout.LOG_MIN_ALPHA, 1e-6)
    dx, dy, (xx, xy, yy) = _bounds(disc, maximum(headroom * (1 / layout.CONIC_TO_Q), 1.0))
    left, columns = tile_span(x + dx, sqrt(xx), box_x, radius, camera.width)
    top, rows = tile_span(y + dy, sqrt(yy), box_y, radius, camera.height)
    rows = where((radius > 0.0) & (opacity >= layout.MIN_ALPHA) & (columns > 0.0), rows, 0.0)
    qx, shear, qy = falloff(xy, yy, xx * yy - xy * xy, headroom)
    splat = x + dx, y + dy, qx, shear, qy, log_opacity, disc.centre[2], radius, left, top, columns, rows
    store_columns(splats, ids, at, 0, splat)

    (of_x, of_y, k), (slope_x, slope_y) = _inverse(disc), _slopes(camera, disc)
    meeting, nearness = (
        (x, y, of_x[0], of_y[0], of_x[1], of_y[1], k[0], k[1], box_x, box_y),
        (disc.lens[2][2], slope_x, slope_y),
    )
    store_columns(splats, ids, at, layout.CENTRE_X, meeting + disc.axes[2] + nearness)


@inline
def _screen_gradients(disc: Disc, sums: tuple[Lanes, ...]) -> tuple[Lanes, Lanes, Vector, Vector, Vector]:
    """The gradients of the centre's pixel, the rows of J, and K, from Σp, Σp tᵀ, Σvρs and the low-pass's Σvd."""
    _, px, py, pxx, pxy, pyy, kx, _, _, _, ky, dx, dy, _, _, _ = sums
    (of_x, of_y, k), zero = _inverse(disc), broadcast(0.0)
    pull = kx, ky, zero
    d_t = add((px, py, zero), scale(k, pxx + pyy + dot(k, pull)))
    moments = add((pxx, pxy, zero), scale(pull, k[0])), add((pxy, pyy, zero), scale(pull, k[1])), (zero, zero, zero)

    x, y, _, ahead = _outline(disc, broadcast(1.0))
    of_jx, of_jy = -2.0 * dx / ahead, -2.0 * dy / ahead
    d_jx = add(apply_transposed(moments, of_x), scale(disc.k, of_jx))
    d_jy = add(apply_transposed(moments, of_y), scale(disc.k, of_jy))
    d_k = add(mix(disc.jx, of_jx, disc.jy, of_jy), mix(disc.k, -2.0 * (of_jx * x + of_jy * y), pull, broadcast(-1.0)))
    return dot(of_x, d_t) + 2.0 * dx, dot(of_y, d_t) + 2.0 * dy, d_jx, d_jy, d_k


@inline
def _plane_gradients(camera: CameraLanes, disc: Disc, d_nearness: Vector) -> tuple[Vector, Vector]:
    """What nearness and its slopes add to the gradients of the centre and the normal."""
    (slope_x, slope_y), centre, normal = _slopes(camera, disc), disc.centre, disc.axes[2]
    d_facing = -(d_nearness[1] * slope_x + d_nearness[2] * slope_y) / disc.facing
    d_free = where(dot(normal, centre) > disc.facing * (1 - 1e-6), 0.0, d_facing)
    d_centre = mix(normal, d_free, centre, (d_facing - d_free) * disc.facing / dot(centre, centre))
    d_centre = add(d_centre, scale(apply_transposed(disc.lens, (slope_x, slope_y, disc.lens[2][2])), -d_nearness[0]))
    d_normal = d_nearness[1] / (camera.fx * disc.facing), d_nearness[2] / (camera.fy * disc.facing), broadcast(0.0)
    return d_centre, add(d_normal, scale(centre, d_free))


@projection.chain_rule.register(SurfelSettings)
def _chain_rule(
    settings: SurfelSettings, camera: CameraLanes, shape: Shape, sums: np.ndarray, slots: Pointer, at: int
) -> tuple[Quaternion, Vector, Vector, Matrix]:
    disc, columns, (_, quaternion, scales) = _disc(camera, shape), load_columns(sums, slots, at, 0, 16), shape
    d_x, d_y, d_jx, d_jy, d_k = _screen_gradients(disc, columns)
    d_centre, d_normal = _plane_gradients(camera, disc, columns[13:])
    if sums.shape[1] > LANES:
        d_normal = add(d_normal, load_columns(sums, slots, at, LANES, 3))
    d_log_depth = -dot(d_jx, disc.jx) - dot(d_jy, disc.jy) - dot(d_k, disc.k)
    d_seen = d_x - dot(d_jx, disc.k), d_y - dot(d_jy, disc.k), d_log_depth
    d_centre = add(d_centre, apply_transposed(disc.lens, d_seen))

    u, v, normal = disc.axes
    d_u, d_v = (
        apply_transposed(disc.lens, (d_jx[0], d_jy[0], d_k[0])),
        apply_transposed(disc.lens, (d_jx[1], d_jy[1], d_k[1])),
    )
    d_scales = dot(d_u, u), dot(d_v, v), broadcast(0.0)
    d_u, d_v = scale(d_u, scales[0]), scale(d_v, scales[1])
    torque = apply_transposed(camera.rotation, add(add(cross(u, d_u), cross(v, d_v)), cross(normal, d_normal)))
    d_rotation = (
        apply_transposed(camera.rotation, apply_transposed(disc.axes, (d_u[0], d_v[0], d_normal[0]))),
        apply_transposed(camera.rotation, apply_transposed(disc.axes, (d_u[1], d_v[1], d_normal[1]))),
        apply_transposed(camera.rotation, apply_transposed(disc.axes, (d_u[2], d_v[2], d_normal[2]))),
    )
    return geometry.quaternion_gradient(quaternion, torque), d_scales, d_centre, d_rotation
