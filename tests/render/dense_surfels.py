"""Surfels the slow way: each pixel's ray is met with each surfel's plane. Their tiles come from gsplat's torch code."""

import torch
from gsplat.cuda._torch_impl import _quat_to_rotmat
from gsplat.cuda._torch_impl_2dgs import _fully_fused_projection_2dgs

from lpm_nerfstudio.render.types import LEAST_FACING, Rendering, Surface
from reference.dense import blend_weights, nearest_first, pixel_grid, shade


def project_as_gsplat(means, quats, scales, poses, intrinsics, width, height):
    """Its CUDA code gives a radius of 1 where its torch code takes the root of a negative number."""
    radii, means2d, depths, matrices, normals = _fully_fused_projection_2dgs(
        means, quats, scales, poses, intrinsics, width, height
    )
    signs, (x, y, z) = torch.tensor([1, 1, -1]), matrices.unbind(-1)
    squares = torch.stack([(signs * x * x).sum(-1), (signs * y * y).sum(-1)], -1) / (signs * z * z).sum(-1)[..., None]
    extents = (means2d**2 - squares).clamp(min=1e-4).amax(-1)
    by_cuda = (3 * extents.sqrt()).ceil()[..., None]
    on_screen = ((means2d + by_cuda > 0) & (means2d - by_cuda < torch.tensor([width, height]))).all(-1)
    has_root = (means2d**2 > squares).all(-1)
    radii = radii.where(has_root, by_cuda[..., 0].int() * (on_screen & (depths > 0.01)))
    return radii, means2d, depths, matrices.mT, normals


def median_of(values, weights):
    before = 1 - (weights.cumsum(-1) - weights)
    numbers = (torch.arange(1, weights.shape[-1] + 1) * ((weights > 0) & (before > 0.5))).long()
    last = torch.nn.functional.pad(numbers, (1, 0)).amax(-1, keepdim=True)
    return torch.nn.functional.pad(values.expand_as(weights), (1, 0)).gather(-1, last).detach()


def rasterise_surfels_densely(gaussians, pose, intrinsics, width, height, *, background, sh_degree, with_depth=True):
    shapes = gaussians.means, gaussians.quats, gaussians.scales
    radii, means2d, depths, *_ = (x[0] for x in project_as_gsplat(*shapes, pose[None], intrinsics[None], width, height))
    order, pixels = nearest_first(radii, depths), pixel_grid(width, height)
    rays = torch.nn.functional.pad(pixels.to(pose) + 0.5, (0, 1), value=1) @ intrinsics.inverse().T
    centres = gaussians.means[order] @ pose[:3, :3].T + pose[:3, 3]
    u, v, normals = (pose[:3, :3] @ _quat_to_rotmat(gaussians.quats[order])).unbind(-1)
    normals = -normals * (normals * centres).sum(-1, keepdim=True).sign()
    offsets = (normals * centres).sum(-1)

    met = rays * (offsets / (rays * normals).sum(-1))[..., None] - centres
    on_disc = sum(((met * axis).sum(-1) / gaussians.scales[order, i]) ** 2 for i, axis in enumerate((u, v)))
    on_screen = 2 * (pixels + 0.5 - means2d[order]).square().sum(-1)
    alpha = gaussians.opacities[order] * torch.exp(-on_disc.minimum(on_screen) / 2)
    weights = blend_weights(alpha, pixels, means2d[order], radii[order])

    change = ((rays - centres / centres[:, 2:]) * normals).sum(-1)
    nearness = 1 / centres[:, 2] + change / offsets.minimum(-LEAST_FACING * centres.norm(dim=-1))
    sums = *(weights @ normals).unbind(-1), (weights * nearness).sum(-1), (weights * nearness**2).sum(-1)
    coverage = weights.sum(-1, keepdim=True)
    colour = (weights @ shade(gaussians, pose, sh_degree, order) + (1 - coverage) * background).clamp(0, 1)
    info = {"radii": radii[None], "means2d": means2d[None]}
    return Rendering(colour, coverage, None, info, Surface(*sums, median_of(nearness, weights)[..., 0]))
