"""The projection of sixteen Gaussians at once (EWA splatting, as gsplat defines it), and its gradient.

A Gaussian is its mean m and three axes rₖ of lengths sₖ. With Jx and Jy the gradients of the pixel coordinates at m,
its screen covariance is the Gram matrix of A = (sₖ Jx·rₖ)ₖ and B = (sₖ Jy·rₖ)ₖ, plus a blur on the diagonal.
"""

from typing import NamedTuple

import numpy as np

from lpm_nerfstudio.render.cpu import layout
from lpm_nerfstudio.render.cpu.jit import array, inline
from lpm_nerfstudio.render.cpu.simd import (
    Lanes,
    Matrix,
    Vector,
    add,
    apply,
    apply_transposed,
    broadcast,
    ceil,
    clamp,
    cross,
    dot,
    maximum,
    mix,
    multiply,
    scale,
    sqrt,
    where,
)
from lpm_nerfstudio.render.types import FAR_PLANE, Request

_MARGIN = 0.15  # Jacobians are taken no further outside the image than this share of its size

Quaternion = tuple[Lanes, Lanes, Lanes, Lanes]


class CameraLanes(NamedTuple):
    """A camera, broadcast to all lanes."""

    rotation: Matrix
    translation: Vector
    centre: Vector
    fx: Lanes
    fy: Lanes
    cx: Lanes
    cy: Lanes
    width: Lanes
    height: Lanes
    blur: Lanes
    near_plane: Lanes


def pack_camera(request: Request) -> np.ndarray:
    pose, ((fx, _, cx), (_, fy, cy), _) = array(request.world_to_camera), request.intrinsics.tolist()
    rotation, translation = pose[:3, :3], pose[:3, 3]
    lens = fx, fy, cx, cy, request.width, request.height, request.blur, request.near_plane
    return np.concatenate([rotation.ravel(), translation, -translation @ rotation, lens], dtype=np.float32)


@inline
def _triple(packed: np.ndarray, first: int) -> Vector:
    return broadcast(packed[first]), broadcast(packed[first + 1]), broadcast(packed[first + 2])


@inline
def unpack_camera(packed: np.ndarray) -> CameraLanes:
    rotation = _triple(packed, 0), _triple(packed, 3), _triple(packed, 6)
    fx, fy, cx = _triple(packed, 15)
    cy, width, height = _triple(packed, 18)
    blur, near_plane = broadcast(packed[21]), broadcast(packed[22])
    return CameraLanes(
        rotation, _triple(packed, 9), _triple(packed, 12), fx, fy, cx, cy, width, height, blur, near_plane
    )


class Axis(NamedTuple):
    """The projection along the image's x or y."""

    plane: Lanes
    """The mean's coordinate on the image plane."""
    clamped: Lanes
    magnification: Lanes
    jacobian: Vector
    unit_spread: Vector
    """J·rₖ."""
    spread: Vector
    """A or B."""


class Footprint(NamedTuple):
    """Gaussians as one camera sees them."""

    depth: Lanes
    axes: Matrix
    x: Axis
    y: Axis
    xx: Lanes
    xy: Lanes
    yy: Lanes
    determinant: Lanes
    normal: Vector
    """A × B. Its square is the determinant before the blur."""


@inline
def _inverse_length(q: Quaternion) -> Lanes:
    return 1.0 / maximum(sqrt(q[0] * q[0] + dot(q[1:], q[1:])), 1e-12)


@inline
def axes_of(q: Quaternion) -> Matrix:
    """The columns of the quaternion's rotation."""
    inverse = _inverse_length(q)
    w, x, y, z = q[0] * inverse, q[1] * inverse, q[2] * inverse, q[3] * inverse
    return (
        (1.0 - 2.0 * (y * y + z * z), 2.0 * (x * y + w * z), 2.0 * (x * z - w * y)),
        (2.0 * (x * y - w * z), 1.0 - 2.0 * (x * x + z * z), 2.0 * (y * z + w * x)),
        (2.0 * (x * z + w * y), 2.0 * (y * z - w * x), 1.0 - 2.0 * (x * x + y * y)),
    )


@inline
def _project_axis(
    across: Vector, ahead: Vector, offset: Lanes, depth: Lanes, lens: Vector, axes: Matrix, scales: Vector
) -> Axis:
    focal, principal, size = lens
    plane, magnification = offset / depth, focal / depth
    clamped = clamp(plane, (-_MARGIN * size - principal) / focal, ((1 + _MARGIN) * size - principal) / focal)
    jacobian = mix(across, magnification, ahead, -clamped * magnification)
    unit_spread = apply(axes, jacobian)
    return Axis(plane, clamped, magnification, jacobian, unit_spread, multiply(unit_spread, scales))


@inline
def footprint(camera: CameraLanes, mean: Vector, quaternion: Quaternion, scales: Vector) -> Footprint:
    right, down, ahead = camera.rotation
    along_x, along_y, depth = add(apply(camera.rotation, mean), camera.translation)
    axes = axes_of(quaternion)
    x = _project_axis(right, ahead, along_x, depth, (camera.fx, camera.cx, camera.width), axes, scales)
    y = _project_axis(down, ahead, along_y, depth, (camera.fy, camera.cy, camera.height), axes, scales)
    xx, xy, yy = dot(x.spread, x.spread), dot(x.spread, y.spread), dot(y.spread, y.spread)
    # xx·yy - xy² would cancel to noise for a long, thin Gaussian.
    normal = cross(x.spread, y.spread)
    determinant = dot(normal, normal) + camera.blur * (xx + yy + camera.blur)
    return Footprint(depth, axes, x, y, xx + camera.blur, xy, yy + camera.blur, determinant, normal)


@inline
def pixel(camera: CameraLanes, seen: Footprint) -> tuple[Lanes, Lanes]:
    return camera.fx * seen.x.plane + camera.cx, camera.fy * seen.y.plane + camera.cy


@inline
def compensation(seen: Footprint) -> Lanes:
    """The factor on opacity that undoes the blur's gain in area."""
    return sqrt(dot(seen.normal, seen.normal) / seen.determinant)


@inline
def screen_radius(camera: CameraLanes, seen: Footprint) -> Lanes:
    """Three standard deviations in whole pixels, or zero for a Gaussian that is out of view or not finite."""
    middle, half_difference = 0.5 * (seen.xx + seen.yy), 0.5 * (seen.xx - seen.yy)
    radius = ceil(3.0 * sqrt(middle + sqrt(maximum(half_difference * half_difference + seen.xy * seen.xy, 0.01))))
    x, y = pixel(camera, seen)
    return where(seen.determinant < np.inf, radius_if_seen(camera, x, y, seen.depth, radius), 0.0)


@inline
def is_near_view(camera: CameraLanes, mean: Vector, scales: Vector) -> Lanes:
    """False only where `screen_radius` is zero, from the longest axis and the largest Jacobian that there can be."""
    along_x, along_y, depth = add(apply(camera.rotation, mean), camera.translation)
    half_x, half_y = 0.5 * camera.width, 0.5 * camera.height
    off_x, off_y = camera.cx - half_x, camera.cy - half_y
    widest_x, widest_y = abs(off_x) + (1 + 2 * _MARGIN) * half_x, abs(off_y) + (1 + 2 * _MARGIN) * half_y
    stretch = sqrt(maximum(camera.fx * camera.fx, camera.fy * camera.fy) + widest_x * widest_x + widest_y * widest_y)
    longest = maximum(maximum(abs(scales[0]), abs(scales[1])), abs(scales[2]))
    radius = 3.0 * stretch * longest + (3.0 * sqrt(camera.blur + 0.1) + 2.0) * depth  # times depth, as are these
    x, y = abs(camera.fx * along_x + off_x * depth), abs(camera.fy * along_y + off_y * depth)
    return (depth > 0.0) & (x < half_x * depth + radius) & (y < half_y * depth + radius)


@inline
def radius_if_seen(camera: CameraLanes, x: Lanes, y: Lanes, depth: Lanes, radius: Lanes) -> Lanes:
    in_range = (depth >= camera.near_plane) & (depth <= FAR_PLANE) & (radius < 2e9)
    on_screen = (x + radius > 0.0) & (x - radius < camera.width) & (y + radius > 0.0) & (y - radius < camera.height)
    return where(in_range & on_screen, radius, 0.0)


@inline
def spread_gradients(seen: Footprint, sums: tuple[Lanes, ...], antialiased: bool) -> tuple[Vector, Vector]:
    """The gradients of A and B. That of the covariance is ½ Σ v (conic d)(conic d)ᵀ."""
    a, b = seen.x.spread, seen.y.spread
    xx, xy, yy = scale((sums[layout.V_GXX], sums[layout.V_GXY], sums[layout.V_GYY]), broadcast(layout.CONIC_TO_Q**-2))
    d_a, d_b = mix(a, xx, b, xy), mix(a, xy, b, yy)
    if antialiased:  # log(compensation) is half the difference between the logs of the two determinants
        sharp, blurred = sums[layout.V] / dot(seen.normal, seen.normal), sums[layout.V] / seen.determinant
        d_a = add(d_a, mix(cross(b, seen.normal), sharp, mix(a, -seen.yy, b, seen.xy), blurred))
        d_b = add(d_b, mix(cross(seen.normal, a), sharp, mix(a, seen.xy, b, -seen.xx), blurred))
    return d_a, d_b


@inline
def _axis_gradients(axis: Axis, ahead: Vector, d_plane: Lanes, d_jacobian: Vector) -> tuple[Lanes, Lanes, Vector]:
    """Depth times the gradients of the mean's offset and depth, and the gradient of the rotation's own row."""
    d_row = scale(d_jacobian, axis.magnification)
    d_plane -= where(axis.plane == axis.clamped, dot(d_row, ahead), 0.0)
    return d_plane, -d_plane * axis.plane - dot(d_jacobian, axis.jacobian), d_row


@inline
def position_gradients(
    camera: CameraLanes, seen: Footprint, sums: tuple[Lanes, ...], d_jx: Vector, d_jy: Vector
) -> tuple[Vector, Matrix]:
    """The gradient of the mean in camera space, and what the Jacobians add to that of the camera's rotation."""
    ahead, to_pixel = camera.rotation[2], -1 / layout.CONIC_TO_Q
    d_x, d_z_by_x, d_right = _axis_gradients(seen.x, ahead, camera.fx * sums[layout.V_GX] * to_pixel, d_jx)
    d_y, d_z_by_y, d_down = _axis_gradients(seen.y, ahead, camera.fy * sums[layout.V_GY] * to_pixel, d_jy)
    d_position = scale((d_x, d_y, d_z_by_x + d_z_by_y + sums[layout.D_DEPTH] * seen.depth), 1.0 / seen.depth)
    return d_position, (d_right, d_down, mix(d_right, -seen.x.clamped, d_down, -seen.y.clamped))


@inline
def shape_gradients(
    seen: Footprint, quaternion: Quaternion, scales: Vector, d_a: Vector, d_b: Vector
) -> tuple[Quaternion, Vector, Vector, Vector]:
    """The gradients of the quaternion, the scales, Jx and Jy."""
    d_scales = add(multiply(d_a, seen.x.unit_spread), multiply(d_b, seen.y.unit_spread))
    d_jx, d_jy = apply_transposed(seen.axes, multiply(d_a, scales)), apply_transposed(seen.axes, multiply(d_b, scales))
    # Turning the axes is turning the Jacobians the other way, which gives a torque.
    torque = add(cross(d_jx, seen.x.jacobian), cross(d_jy, seen.y.jacobian))
    return quaternion_gradient(quaternion, torque), d_scales, d_jx, d_jy


@inline
def quaternion_gradient(quaternion: Quaternion, torque: Vector) -> Quaternion:
    """2 (0, torque) q / |q|²."""
    inverse = _inverse_length(quaternion)
    torque = scale(torque, 2.0 * inverse * inverse)
    d_x, d_y, d_z = add(scale(torque, quaternion[0]), cross(torque, quaternion[1:]))
    return -dot(torque, quaternion[1:]), d_x, d_y, d_z
