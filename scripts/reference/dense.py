"""A slow, plain renderer: gsplat's torch projection and harmonics, and every Gaussian blended into every pixel.

It shares no code with the kernels. The tests hold them to it.
"""

import torch
from gsplat.cuda._torch_impl import _fully_fused_projection, _quat_scale_to_covar_preci, _spherical_harmonics
from torch import Tensor

from lpm_nerfstudio.render.types import BLUR, Gaussians, Rendering

_TILE = 16


def rasterise_densely(
    gaussians: Gaussians,
    world_to_camera: Tensor,
    intrinsics: Tensor,
    width: int,
    height: int,
    *,
    background: Tensor,
    sh_degree: int,
    antialiased: bool = False,
    blur: float = BLUR,
    rows: slice = slice(None),
) -> Rendering:
    """Renders some rows of a view, in the precision of the inputs. Memory is pixels × Gaussians.

    `info["offsets"]` holds mean - pixel for each pixel and each Gaussian of `info["order"]`.
    """
    covariances, _ = _quat_scale_to_covar_preci(gaussians.quats, gaussians.scales, compute_preci=False)
    camera = world_to_camera[None], intrinsics[None], width, height
    radii, means2d, depths, conics, compensations = (
        values[0]
        for values in _fully_fused_projection(gaussians.means, covariances, *camera, blur, calc_compensations=True)
    )
    order = nearest_first(radii, depths)
    colours = shade(gaussians, world_to_camera, sh_degree, order)
    opacities = (gaussians.opacities * compensations if antialiased else gaussians.opacities)[order]

    pixels = pixel_grid(width, height)[rows]
    offsets = means2d[order] - (pixels + 0.5)
    (dx, dy), (a, b, c) = offsets.unbind(-1), conics[order].unbind(-1)
    alpha = opacities * torch.exp(-0.5 * (a * dx * dx + c * dy * dy) - b * dx * dy)
    weights = blend_weights(alpha, pixels, means2d[order], radii[order])

    coverage = weights.sum(-1, keepdim=True)
    colour = (weights @ colours + (1 - coverage) * background).clamp(0, 1)
    depth = weights @ depths[order, None] / coverage.clamp(min=1e-10)
    info = {"radii": radii[None], "offsets": offsets, "order": order, "weights": weights}
    return Rendering(colour, coverage, depth, info)


def pixel_grid(width: int, height: int) -> Tensor:
    return torch.stack(torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy"), -1)[:, :, None]


def nearest_first(radii: Tensor, depths: Tensor) -> Tensor:
    order = radii.nonzero()[:, 0]
    return order[depths[order].float().argsort(stable=True)]


def shade(gaussians: Gaussians, world_to_camera: Tensor, sh_degree: int, order: Tensor) -> Tensor:
    coefficients = torch.cat([gaussians.base_colours[:, None], gaussians.harmonics], dim=1)
    directions = gaussians.means - world_to_camera.inverse()[:3, 3]
    return (_spherical_harmonics(sh_degree, directions[order], coefficients[order]) + 0.5).clamp(min=0)


def blend_weights(alpha: Tensor, pixels: Tensor, means2d: Tensor, radii: Tensor) -> Tensor:
    """Each Gaussian's share in each pixel, by gsplat's rules for tiles, faint Gaussians and finished pixels."""
    low, high = (means2d - radii[:, None]) / _TILE, (means2d + radii[:, None]) / _TILE
    in_tiles = ((pixels // _TILE >= low.floor()) & (pixels // _TILE < high.ceil())).all(-1)
    alpha = alpha.clamp(max=0.999) * (in_tiles & (alpha >= 1 / 255))
    after = (1 - alpha).cumprod(-1)
    return alpha * after / (1 - alpha) * (after > 1e-4)
