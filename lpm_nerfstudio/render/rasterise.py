"""Draws Gaussians on whichever device holds them."""

from dataclasses import replace
from types import ModuleType

import torch
from jaxtyping import Float
from torch import Tensor

from lpm_nerfstudio.render import cuda
from lpm_nerfstudio.render.adam import FusedAdam
from lpm_nerfstudio.render.types import BLUR, FAR_PLANE, NEAR_PLANE, Gaussians, Rendering, Request


def _back_end(gaussians: Gaussians) -> ModuleType:
    if not gaussians.means.is_cpu:
        return cuda
    from lpm_nerfstudio.render.cpu import rasteriser

    return rasteriser


def rasterise(
    gaussians: Gaussians,
    world_to_camera: Float[Tensor, "4 4"],
    intrinsics: Float[Tensor, "3 3"],
    width: int,
    height: int,
    *,
    background: Float[Tensor, "3"],
    sh_degree: int,
    near_plane: float = NEAR_PLANE,
    antialiased: bool = False,
    with_depth: bool = False,
    blur: float = BLUR,
    stride: int = 1,
    with_coverage: bool = False,
    absgrad: bool = True,
    harmonics_optimizer: FusedAdam | None = None,
    least_weight: float = 0.0,
) -> Rendering:
    """Renders one pinhole view, differentiably in the Gaussians and in `world_to_camera`.

    Gaussians whose centres are nearer than `near_plane` are not drawn, and get a radius of 0.

    With a `stride`, the pixels are samples that far apart of a finer image, and `blur` is in that image's pixels.

    With `with_coverage`, the backward pass fills `info["coverage"]` with the pixels that each Gaussian covers, each
    counted by the Gaussian's share in its colour. Without `absgrad` it is faster, and `.absgrad` means nothing.

    Given the harmonics' optimizer, the CPU's backward pass makes their step itself and leaves them no gradient, which
    saves a quarter of training's memory.

    With a `least_weight`, the CPU leaves a Gaussian out of blocks of 4×4 pixels where it would have less than that
    share in every pixel's colour. The gradients are exact for the picture that results. gsplat leaves nothing out.
    """
    camera = world_to_camera, intrinsics, width, height
    picture = background, sh_degree, with_depth, near_plane
    backward = with_coverage, absgrad, harmonics_optimizer, least_weight
    request = Request(*camera, *picture, antialiased, blur / stride**2, *backward)
    return _back_end(gaussians).draw_gaussians(gaussians, request)


def rasterise_surfels(
    gaussians: Gaussians,
    world_to_camera: Float[Tensor, "4 4"],
    intrinsics: Float[Tensor, "3 3"],
    width: int,
    height: int,
    *,
    background: Float[Tensor, "3"],
    sh_degree: int,
    near_plane: float = NEAR_PLANE,
    with_depth: bool = False,
    absgrad: bool = True,
    harmonics_optimizer: FusedAdam | None = None,
) -> Rendering:
    """Like `rasterise`, for the discs along each Gaussian's first two axes. Depth is the inverse of the mean nearness.

    The gradient on screen is that of the centre in space, projected. It has no absolute form of its own.
    """
    camera = world_to_camera, intrinsics, width, height
    means = gaussians.means.view_as(gaussians.means)  # so that the hook lasts for this rendering only
    request = Request(*camera, background, sh_degree, with_depth, near_plane, harmonics_optimizer=harmonics_optimizer)
    rendering = _back_end(gaussians).draw_surfels(replace(gaussians, means=means), request)
    if means.requires_grad and torch.is_grad_enabled():
        means2d = rendering.info["means2d"] = rendering.info["means2d"].detach().requires_grad_()
        across = world_to_camera.detach()[:2, :3] / intrinsics.diagonal()[:2, None]
        depths = rendering.info["depths"].detach().nan_to_num(0, 0, 0)  # gsplat leaves those that it culls unset

        def project(gradient: Tensor) -> None:
            means2d.grad = means2d.absgrad = (across @ gradient.T * depths).T[None]

        means.register_hook(project)
    if rendering.surface is None:
        return rendering
    return replace(rendering, depth=rendering.alpha / rendering.surface.nearness[..., None].clamp(min=1 / FAR_PLANE))
