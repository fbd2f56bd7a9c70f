"""One surfel over the blocks of a tile, forward and backward (Huang et al., 2DGS, as gsplat defines it).

Its alpha is opacity × exp(-ρ/2). ρ is the lesser of |s|², where the pixel's ray meets the surfel at s, and twice the
squared distance on screen, a low-pass that keeps a surfel from falling between pixels.
"""

from lpm_nerfstudio.render.cpu import blending, layout
from lpm_nerfstudio.render.cpu.blending import PLANES, colour_in, cover, log_alpha_gradient, next_block, paint, triple
from lpm_nerfstudio.render.cpu.jit import inline
from lpm_nerfstudio.render.cpu.layout import SurfelSettings
from lpm_nerfstudio.render.cpu.memory import Pointer, store
from lpm_nerfstudio.render.cpu.simd import LANES, Lanes, add, broadcast, dot, minimum, scale, totals, where

_NORMAL_X, _NORMAL_Y, _NORMAL_Z, _NEARNESS, _SQUARED, _MEDIAN = range(PLANES, PLANES + blending.MOST_PLANES)


@inline
def _offset(splat: Pointer, first: int, x: Lanes, y: Lanes) -> tuple[Lanes, Lanes]:
    return x - splat[first], y - splat[first + 1]


@inline
def _meet(splat: Pointer, x: Lanes, y: Lanes) -> tuple[Lanes, Lanes, Lanes, Lanes, Lanes]:
    """ρ, whether it is that of the ray, t, and the factor that takes t to s."""
    (ex, ey), (dx, dy) = _offset(splat, layout.CENTRE_X, x, y), _offset(splat, layout.LOW_PASS_X, x, y)
    tx, ty = splat[layout.AXX] * ex + splat[layout.AXY] * ey, splat[layout.AYX] * ex + splat[layout.AYY] * ey
    factor = 1.0 / (1.0 - splat[layout.KX] * tx - splat[layout.KY] * ty)
    on_disc, on_screen = (tx * tx + ty * ty) * (factor * factor), 2.0 * (dx * dx + dy * dy)
    return minimum(on_disc, on_screen), on_disc < on_screen, tx, ty, factor


@inline
def _nearness(splat: Pointer, ex: Lanes, ey: Lanes) -> Lanes:
    return splat[layout.NEARNESS] + splat[layout.NEARNESS + 1] * ex + splat[layout.NEARNESS + 2] * ey


@blending.blend_splat.register(SurfelSettings)
def _blend_surfel(settings: SurfelSettings, splat: Pointer, blocks: int, state: Pointer) -> None:
    colour = triple(splat, layout.RED)
    while blocks:
        blocks, at, x, y = next_block(blocks, state)
        alpha, weight, _ = cover(splat[layout.LOG_OPACITY] - layout.CONIC_TO_Q * _meet(splat, x, y)[0], state, at)
        paint(colour, weight, state, at)
        if settings.with_depth:
            ex, ey = _offset(splat, layout.CENTRE_X, x, y)
            nearness = _nearness(splat, ex, ey)
            for axis in range(3):
                state[at + _NORMAL_X + axis] += weight * splat[layout.NORMAL + axis]
            state[at + _NEARNESS] += weight * nearness
            state[at + _SQUARED] += weight * nearness * nearness
            state[at + _MEDIAN] = where(weight > 0.5 * alpha, nearness, state[at + _MEDIAN])


@blending.unblend_splat.register(SurfelSettings)
def _unblend_surfel(
    settings: SurfelSettings, splat: Pointer, blocks: int, with_depth: bool, state: Pointer, sums: Pointer
) -> None:
    """With v the gradient of log(alpha) and p = v s × the factor, the sums are those that `_chain_rule` names."""
    colour = triple(splat, layout.RED)
    v_sum = px_sum = py_sum = pxx_sum = pxy_sum = pyy_sum = kx_sum = ky_sum = dx_sum = dy_sum = broadcast(0.0)
    d_colour = d_normal = d_nearness = v_sum, v_sum, v_sum
    while blocks:
        blocks, at, x, y = next_block(blocks, state)
        rho, is_met, tx, ty, factor = _meet(splat, x, y)
        covered = cover(splat[layout.LOG_OPACITY] - layout.CONIC_TO_Q * rho, state, at)
        weight, d_pixel = covered[1], colour_in(state, at)
        own, d_colour = dot(colour, d_pixel), add(d_colour, scale(d_pixel, weight))
        if with_depth:
            ex, ey = _offset(splat, layout.CENTRE_X, x, y)
            nearness, of_normal = (
                _nearness(splat, ex, ey),
                (state[at + _NORMAL_X], state[at + _NORMAL_Y], state[at + _NORMAL_Z]),
            )
            of_nearness = state[at + _NEARNESS] + nearness * state[at + _SQUARED]
            own += dot(triple(splat, layout.NORMAL), of_normal) + nearness * of_nearness
            pull = weight * (of_nearness + nearness * state[at + _SQUARED])
            d_normal, d_nearness = (
                add(d_normal, scale(of_normal, weight)),
                add(d_nearness, (pull, pull * ex, pull * ey)),
            )
        v = log_alpha_gradient(covered, own, state, at)
        factor, on_screen = where(is_met, factor, 0.0), where(is_met, 0.0, v)
        of_p, of_k = v * factor * factor, v * factor * rho
        px, py = of_p * tx, of_p * ty
        v_sum, px_sum, py_sum = v_sum + v, px_sum + px, py_sum + py
        pxx_sum, pxy_sum, pyy_sum = pxx_sum + px * tx, pxy_sum + px * ty, pyy_sum + py * ty
        kx_sum, ky_sum = kx_sum + of_k * tx, ky_sum + of_k * ty
        dx, dy = _offset(splat, layout.LOW_PASS_X, x, y)
        dx_sum, dy_sum = dx_sum + on_screen * dx, dy_sum + on_screen * dy
    before_colour, after_colour = (v_sum, px_sum, py_sum, pxx_sum, pxy_sum, pyy_sum, kx_sum), (ky_sum, dx_sum, dy_sum)
    store(sums, 0, totals(before_colour + d_colour + after_colour + d_nearness))
    if with_depth:
        store(sums, LANES, totals(d_normal))
