"""View-dependent colour for sixteen Gaussians at once, and its gradient.

The real spherical harmonic of degree l and order ±m is P(z) times the real or imaginary part of (x + iy)ᵐ, where the
normalised polynomials P follow a recurrence in l. Signs and order are gsplat's.
"""

import math

import numpy as np

from lpm_nerfstudio.render.cpu.jit import inline
from lpm_nerfstudio.render.cpu.memory import Pointer, load_columns, stack_vectors, store_columns
from lpm_nerfstudio.render.cpu.simd import Lanes, Vector, add, broadcast, dot, mix, scale, sqrt

MAX_DEGREE = 4
_BASES = (MAX_DEGREE + 1) ** 2
_CONSTANT = 0.5 / math.sqrt(math.pi)
_WINDOW = 3  # coefficients moved at once: as many as degree 1 has


def _recurrence() -> tuple[np.ndarray, np.ndarray]:
    """P for l = m, and the factors in P[l + 1] = rise[l + 1] (z P[l] - P[l - 1] / rise[l])."""
    first = np.full(MAX_DEGREE + 1, _CONSTANT, np.float32)
    rise = np.ones((MAX_DEGREE + 2, MAX_DEGREE + 1), np.float32)
    for order in range(MAX_DEGREE + 1):
        if order:
            first[order] = -first[order - 1] * math.sqrt((2 * order + 1) / (1 if order == 1 else 2 * order))
        for degree in range(order + 1, MAX_DEGREE + 2):
            rise[degree, order] = math.sqrt((4 * degree**2 - 1) / (degree**2 - order**2))
    return first, rise


_FIRST, _RISE = _recurrence()


@inline
def _evaluate(direction: Vector, max_degree: int, basis: Pointer, weights: Pointer, with_gradient: bool) -> Vector:
    """Fills `basis`, and returns the gradient of Σ weights·basis with respect to the direction."""
    x, y, z = direction
    zero = broadcast(0.0)
    real, imaginary, d_real, d_imaginary = broadcast(1.0), zero, zero, zero  # (x + iy)ᵐ and its derivative by x
    gradient = zero, zero, zero
    for m in range(max_degree + 1):
        p, d_p, earlier, d_earlier = broadcast(_FIRST[m]), zero, zero, zero
        for degree in range(m, max_degree + 1):
            middle = degree * (degree + 1)
            basis[middle - m], basis[middle + m] = p * imaginary, p * real
            if with_gradient:
                of_real = p * d_real, -p * d_imaginary, d_p * real
                of_imaginary = p * d_imaginary, p * d_real, d_p * imaginary
                gradient = add(gradient, mix(of_real, weights[middle + m], of_imaginary, weights[middle - m]))
            rise = _RISE[degree + 1, m]
            fall = np.float32(1) / rise
            p, d_p, earlier, d_earlier = (
                rise * (z * p - earlier),
                rise * (p + z * d_p - d_earlier),
                p * fall,
                d_p * fall,
            )
        d_real, d_imaginary = (m + 1) * real, (m + 1) * imaginary
        real, imaginary = x * real - y * imaginary, x * imaginary + y * real
    return gradient


@inline
def _direction(offset: Vector) -> tuple[Vector, Lanes]:
    inverse_length = 1.0 / sqrt(dot(offset, offset))
    return scale(offset, inverse_length), inverse_length


@inline
def _load_coefficients(rest: np.ndarray, ids: Pointer, at: int, count: int, coefficients: Pointer) -> None:
    for window in range(0, count, _WINDOW):
        column = 3 * min(window, count - _WINDOW)
        for offset, values in enumerate(load_columns(rest, ids, at, column, 9)):
            coefficients[column + offset] = values


@inline
def shade(offset: Vector, degree: int, base: Vector, rest: np.ndarray, ids: Pointer, at: int) -> Vector:
    """The colours, before clamping, of Gaussians that lie at `offset` from the camera."""
    basis, coefficients, count = stack_vectors(_BASES), stack_vectors(72), degree * (degree + 2)
    _evaluate(_direction(offset)[0], degree, basis, basis, False)
    _load_coefficients(rest, ids, at, count, coefficients)
    colour = base[0] * _CONSTANT + 0.5, base[1] * _CONSTANT + 0.5, base[2] * _CONSTANT + 0.5
    for k in range(count):
        colour = add(
            colour, scale((coefficients[3 * k], coefficients[3 * k + 1], coefficients[3 * k + 2]), basis[k + 1])
        )
    return colour


@inline
def shade_backward(
    offset: Vector,
    degree: int,
    d_colour: Vector,
    rest: np.ndarray,
    d_rest: np.ndarray,
    ids: Pointer,
    d_ids: Pointer,
    at: int,
) -> tuple[Vector, Vector]:
    """Stores the gradient of the active coefficients in `d_rest`; returns those of the base colour and the offset."""
    basis, weights, coefficients = stack_vectors(_BASES), stack_vectors(_BASES), stack_vectors(72)
    count = degree * (degree + 2)
    _load_coefficients(rest, ids, at, count, coefficients)
    weights[0] = broadcast(0.0)
    for k in range(count):
        weights[k + 1] = dot((coefficients[3 * k], coefficients[3 * k + 1], coefficients[3 * k + 2]), d_colour)
    direction, inverse_length = _direction(offset)
    d_direction = _evaluate(direction, degree, basis, weights, True)
    for window in range(0, count, _WINDOW):
        k = min(window, count - _WINDOW)
        columns = scale(d_colour, basis[k + 1]) + scale(d_colour, basis[k + 2]) + scale(d_colour, basis[k + 3])
        store_columns(d_rest, d_ids, at, 3 * k, columns)
    d_offset = mix(d_direction, inverse_length, direction, -dot(d_direction, direction) * inverse_length)
    return scale(d_colour, broadcast(_CONSTANT)), d_offset
