"""The back end for GPUs: stock gsplat. What it does not draw itself is blended as further channels of colour."""

import torch
from gsplat import rasterization, rasterization_2dgs, spherical_harmonics
from gsplat.utils import normalized_quat_to_rotmat
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from lpm_nerfstudio.render.types import FAR_PLANE, LEAST_FACING, Gaussians, Rendering, Request, Surface


def _coefficients(gaussians: Gaussians) -> Tensor:
    return torch.cat([gaussians.base_colours[:, None], gaussians.harmonics], dim=1)


def _colours(gaussians: Gaussians, request: Request) -> Float[Tensor, "gaussians 3"]:
    directions = gaussians.means - torch.linalg.inv_ex(request.world_to_camera).inverse[:3, 3]
    return (spherical_harmonics(request.sh_degree, directions, _coefficients(gaussians)) + 0.5).clamp(min=0)


def _camera(request: Request) -> dict[str, object]:
    lens = {"Ks": request.intrinsics[None], "width": request.width, "height": request.height}
    return lens | {"near_plane": request.near_plane, "far_plane": FAR_PLANE, "packed": False}


def _over_background(channels: Tensor, alpha: Tensor, request: Request) -> Tensor:
    return (channels[0, ..., :3] + (1 - alpha[0]) * request.background).clamp(0, 1)


def draw_gaussians(gaussians: Gaussians, request: Request) -> Rendering:
    """Coverage is the gradient of a black channel whose every pixel has gradient 1, which changes no other gradient."""
    black = torch.zeros_like(gaussians.means[:, :1], requires_grad=True) if request.with_coverage else None
    channels, alpha, info = rasterization(
        means=gaussians.means,
        quats=gaussians.quats,
        scales=gaussians.scales,
        opacities=gaussians.opacities,
        colors=_coefficients(gaussians) if black is None else torch.cat([_colours(gaussians, request), black], dim=-1),
        sh_degree=request.sh_degree if black is None else None,
        viewmats=request.world_to_camera[None],
        **_camera(request),
        eps2d=request.blur,
        render_mode="RGB+ED" if request.with_depth else "RGB",
        absgrad=request.absgrad and torch.is_grad_enabled(),
        rasterize_mode="antialiased" if request.antialiased else "classic",
    )
    if info["means2d"].requires_grad:
        info["means2d"].retain_grad()
    if black is not None and channels.requires_grad:
        coverage = info["coverage"] = black.new_zeros(1, len(black))
        channels.register_hook(lambda gradient: gradient + (torch.arange(gradient.shape[-1], device=black.device) == 3))
        black.register_hook(lambda gradient: coverage.copy_(gradient.T).T)
    depth = channels[0, ..., -1:] if request.with_depth else None
    return Rendering(_over_background(channels, alpha, request), alpha[0], depth, info)


def draw_surfels(gaussians: Gaussians, request: Request) -> Rendering:
    """gsplat's depth, distortion and median are those of the surfels' centres, so they are not used.

    A plane's nearness is linear in the ray, so blending its coefficients and their products gives the sums for the
    points that the ray really meets. gsplat's median is that of the last channel, which here is the surfel's number.
    """
    channels = _colours(gaussians, request)
    if request.with_depth:
        normals, planes = _planes(gaussians, request)
        numbers = torch.arange(1, len(planes) + 1, device=planes.device)[:, None]
        # Sixteen in all: gsplat would pad another number of channels with uninitialised memory.
        channels = torch.cat([channels, normals, planes, planes.square(), planes * planes.roll(1, -1), numbers], dim=-1)
    blended, alpha, *_, median, info = rasterization_2dgs(
        *_moved_by_camera(gaussians, request.world_to_camera),
        scales=gaussians.scales,
        opacities=gaussians.opacities,
        colors=channels,
        viewmats=request.world_to_camera.detach()[None],
        **_camera(request),
    )
    surface = _surface(blended[0], median[0, ..., 0], planes, request) if request.with_depth else None
    return Rendering(_over_background(blended, alpha, request), alpha[0], None, info, surface)


def _planes(gaussians: Gaussians, request: Request) -> tuple[Tensor, Tensor]:
    """In the camera's frame: each surfel's normal, and the vector whose product with (x/z, y/z, 1) is its nearness."""
    rotation = request.world_to_camera[:3, :3]
    centres = gaussians.means @ rotation.T + request.world_to_camera[:3, 3]
    normals = normalized_quat_to_rotmat(functional.normalize(gaussians.quats, dim=-1))[..., 2] @ rotation.T
    offsets = (normals * centres).sum(-1, keepdim=True)
    normals = normals.where(offsets < 0, -normals)
    least = LEAST_FACING * centres.norm(dim=-1, keepdim=True).clamp(min=request.near_plane)
    slopes = -normals[:, :2] / offsets.abs().maximum(least)
    on_axis = (1 - (slopes * centres[:, :2]).sum(-1, keepdim=True)) / centres[:, 2:].clamp(min=request.near_plane)
    return normals, torch.cat([slopes, on_axis], dim=-1)


def _surface(blended: Tensor, median: Tensor, planes: Tensor, request: Request) -> Surface:
    (fx, _, cx), (_, fy, cy), _ = request.intrinsics
    columns, rows = (torch.arange(size, device=planes.device) + 0.5 for size in (request.width, request.height))
    x, y = torch.meshgrid((columns - cx) / fx, (rows - cy) / fy, indexing="xy")
    rays = torch.stack([x, y, torch.ones_like(x)], dim=-1)
    _, normals, linear, squares, products, _ = blended.split(3, dim=-1)
    squared = (squares * rays.square() + 2 * products * rays * rays.roll(1, -1)).sum(-1)
    middle = functional.pad(planes.detach(), (0, 0, 1, 0))[median.long()]
    return Surface(*normals.unbind(-1), (linear * rays).sum(-1), squared, (middle * rays).sum(-1))  # type: ignore[call-arg]


def _moved_by_camera(gaussians: Gaussians, world_to_camera: Tensor) -> tuple[Tensor, Tensor]:
    """The same means and quaternions. They carry the gradient of the pose, which gsplat leaves at zero for surfels."""
    if not world_to_camera.requires_grad:
        return gaussians.means, gaussians.quats
    pose = world_to_camera.detach()
    motion = pose[:3, :3].T @ (world_to_camera - pose)[:3]
    turn = motion[:, :3] - motion[:, :3].T
    half_turn = torch.stack([turn[2, 1], turn[0, 2], turn[1, 0]]) / 4
    w, xyz = gaussians.quats.split([1, 3], dim=-1)
    turned = torch.cat([-xyz @ half_turn[:, None], w * half_turn + half_turn[None].cross(xyz, dim=-1)], dim=-1)
    return gaussians.means + gaussians.means @ motion[:, :3].T + motion[:, 3], gaussians.quats + turned
