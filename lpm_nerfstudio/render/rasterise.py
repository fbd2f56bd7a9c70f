"""Draws Gaussians on whichever device holds them."""

from dataclasses import replace
from types import ModuleType

import torch
from jaxtyping import Float
from torch import Tensor

from lpm_nerfstudio.render import cuda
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
    with_coverage: bool = False,
) -> Rendering:
    """Renders one pinhole view, differentiably in the Gaussians and in `world_to_camera`.

    Gaussians whose centres are nearer than `near_plane` are not drawn, and get a radius of 0.

    With `with_coverage`, the backward pass fills `info["coverage"]` with the pixels that each Gaussian covers, each
    counted by the Gaussian's share in its colour.
    """
    camera = world_to_camera, intrinsics, width, height
    request = Request(*camera, background, sh_degree, with_depth, near_plane, antialiased, blur, with_coverage)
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
) -> Rendering:
    """Like `rasterise`, for the discs along each Gaussian's first two axes. Depth is the inverse of the mean nearness.

    The gradient on screen is that of the centre in space, projected. It has no absolute form of its own.
    """
    means = gaussians.means.view_as(gaussians.means)  # so that the hook lasts for this rendering only
    request = Request(world_to_camera, intrinsics, width, height, background, sh_degree, with_depth, near_plane)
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
