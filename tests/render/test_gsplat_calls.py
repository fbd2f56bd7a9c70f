"""The GPU's back end on a CPU: gsplat's own Python, over torch stand-ins for its CUDA kernels, against our kernels."""

import gsplat.rendering
import pytest
import torch
from dense_surfels import median_of, project_as_gsplat
from gsplat.cuda import _torch_impl
from render_scenes import random_scene
from test_rasteriser import differentiate as differentiate_gaussians
from test_surfels import differentiate as differentiate_surfels

from lpm_nerfstudio.render import cuda, rasterise
from reference.dense import blend_weights, nearest_first, pixel_grid


def project_gaussians(
    means, _, quats, scales, poses, lenses, width, height, eps2d, near_plane, calc_compensations, **__
):
    covariances, _ = _torch_impl._quat_scale_to_covar_preci(quats, scales, compute_preci=False)
    camera = poses, lenses, width, height
    return _torch_impl._fully_fused_projection(
        means, covariances, *camera, eps2d, near_plane, calc_compensations=calc_compensations
    )


def project_surfels(means, quats, scales, poses, *camera):
    return project_as_gsplat(means, quats, scales, poses.detach(), *camera[:3])  # CUDA gives poses no gradient


def blend(spread, means2d, colours, opacities, pixels, radii, depths):
    order = nearest_first(radii[0], depths[0])
    alpha = opacities[0, order] * torch.exp(-spread(order, pixels + 0.5, pixels + 0.5 - means2d[0, order]) / 2)
    weights = blend_weights(alpha, pixels, means2d[0, order], radii[0, order])
    median = median_of(colours[0, order, -1], weights)
    return (weights @ colours[0, order])[None], weights.sum(-1, keepdim=True)[None], median[None]


def blend_gaussians(means2d, conics, colours, opacities, width, height, _, radii, depths, **__):
    def spread(order, _, offsets):
        (a, b, c), (x, y) = conics[0, order].unbind(-1), offsets.unbind(-1)
        return a * x * x + 2 * b * x * y + c * y * y

    return blend(spread, means2d, colours, opacities, pixel_grid(width, height), radii, depths)[:2]


def blend_surfels(means2d, matrices, colours, opacities, _, __, width, height, ___, radii, depths, **____):
    def spread(order, pixels, offsets):
        u, v, w = matrices[0, order].unbind(-2)
        met = torch.linalg.cross(pixels[..., :1] * w - u, pixels[..., 1:] * w - v)
        return (met[..., :2] / met[..., 2:]).square().sum(-1).minimum(2 * offsets.square().sum(-1))

    assert colours.shape[-1] in (3, 16), "gsplat would pad these with uninitialised memory"
    channels, alpha, median = blend(spread, means2d, colours, opacities, pixel_grid(width, height), radii, depths)
    return channels, alpha, torch.zeros_like(channels[..., :3]), None, median


@pytest.fixture
def use_gsplat(monkeypatch):
    def shade(degree, directions, coefficients, masks=None):
        return _torch_impl._spherical_harmonics(degree, directions, coefficients)

    stand_ins = {
        "fully_fused_projection": project_gaussians,
        "fully_fused_projection_2dgs": project_surfels,
        "spherical_harmonics": shade,
        "isect_tiles": lambda means2d, radii, depths, *_, **__: (None, radii, depths),  # passed on for blending
        "isect_offset_encode": lambda radii, *_: radii,
        "rasterize_to_pixels": blend_gaussians,
        "rasterize_to_pixels_2dgs": blend_surfels,
    }

    def switch(zeros_like=torch.zeros_like):
        for name, function in stand_ins.items():
            monkeypatch.setattr(gsplat.rendering, name, function)
        monkeypatch.setattr(cuda, "spherical_harmonics", shade)
        monkeypatch.setattr(torch, "zeros_like", lambda like, device=None, **options: zeros_like(like, **options))
        monkeypatch.setattr(rasterise, "_back_end", lambda _: cuda)

    return switch


@pytest.mark.parametrize(
    ("differentiate", "render", "options"),
    [
        (differentiate_surfels, rasterise.rasterise_surfels, {"with_depth": False}),
        (differentiate_surfels, rasterise.rasterise_surfels, {"with_depth": True}),
        (differentiate_gaussians, rasterise.rasterise, {"with_depth": True, "with_coverage": True, "near_plane": 2.0}),
        (differentiate_gaussians, rasterise.rasterise, {"with_depth": True, "antialiased": True, "blur": 0.1}),
    ],
)
def test_both_back_ends_mean_the_same(differentiate, render, options, use_gsplat):
    def outcome(dtype):
        images, gradients, info = differentiate(render, random_scene(2, 100, 40, 33), dtype, sh_degree=2, **options)
        return gradients | {"images": images, "screen": info["means2d"].grad, "coverage": info.get("coverage", images)}

    ours = outcome(torch.float32)
    use_gsplat()
    for name, theirs in outcome(torch.float64).items():
        assert (ours[name] - theirs).norm() <= 2e-3 * theirs.norm(), name
