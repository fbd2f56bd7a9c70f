"""What each host adds, against its paper's formula or plain geometry."""

import math

import numpy as np
import pytest
import torch

from lpm_nerfstudio.density.operations import axes
from lpm_nerfstudio.density.statistics import add_screen_statistics
from lpm_nerfstudio.export.fusion import DepthImage, fuse
from lpm_nerfstudio.hosts.config import HostConfig, MipConfig, PixelConfig, SurfelConfig
from lpm_nerfstudio.hosts.surfels import distortion_loss, normal_loss
from lpm_nerfstudio.render.types import Gaussians, Surface
from lpm_nerfstudio.views import Views


def views_at(centres, focal_lengths, width=40, height=30):
    """All look along z."""
    poses = torch.eye(4).repeat(len(centres), 1, 1)
    poses[:, :3, 3] = -torch.tensor(centres, dtype=torch.float32)
    lenses = torch.tensor([[[f, 0, width / 2], [0, f, height / 2], [0, 0, 1]] for f in focal_lengths])
    return Views(poses, lenses, torch.tensor([[width, height]] * len(centres)))


def ball(centre, size, opacity):
    shapes = torch.tensor([centre]), torch.tensor([[1.0, 0, 0, 0]]), torch.full((1, 3), size), torch.tensor([opacity])
    return Gaussians(*(x.requires_grad_() for x in shapes), torch.ones(1, 3), torch.zeros(1, 0, 3))


def draw(host, gaussians, view):
    camera = view.world_to_camera, view.intrinsics, *view.sizes.tolist()
    return host.draw(gaussians, *camera, background=torch.zeros(3), sh_degree=0)


def test_the_3d_filter_follows_the_view_that_sees_a_gaussian_largest():
    host = MipConfig().setup()
    host.use_views(views_at([(0, 0, 0), (0, 0, 3), (0, 0, -4)], [50, 50, 200]))
    means = torch.tensor([[0, 0, 4.0], [1, 0, 4], [0, 0, 2], [0, 0, -9]])  # the second is outside the nearest view
    params = host.with_own_parameters({"means": means, "opacities": torch.zeros(4, 1)})
    host.on_step_end(params, 0)
    expected = math.sqrt(0.2) * torch.tensor([1 / 50, 8 / 200, 6 / 200, 12 / 50])
    torch.testing.assert_close(params["filters"][:, 0], expected)

    means[0, 2] = 5
    for step in range(1, 101):
        host.on_step_end(params, step)
    assert params["filters"][0, 0] == pytest.approx(math.sqrt(0.2) * 2 / 50)


def test_the_3d_filter_has_the_gradient_of_its_formula():
    torch.manual_seed(0)
    scales, logits, filters = (torch.randn(9, width, dtype=torch.float64) for width in (3, 1, 1))

    def smoothed(scales, logits):
        params = {"means": None, "quats": None, "scales": scales, "opacities": logits, "filters": filters.abs()}
        shapes = MipConfig().setup().shapes(params)
        return shapes["scales"], shapes["opacities"]

    assert torch.autograd.gradcheck(smoothed, (scales.requires_grad_(), logits.requires_grad_()))


def test_the_2d_filter_keeps_a_gaussians_share_of_the_picture_as_it_recedes():
    def share(config, reduction):
        view = views_at([(0, 0, 0)], [256 / reduction], 128 // reduction, 128 // reduction)[0]
        return draw(config.setup(), ball((0.013, 0.027, 1.0), 0.012, 0.8), view).alpha.mean().item()

    truth = 0.8 * 2 * math.pi * (0.012 * 2) ** 2
    assert [share(MipConfig(), reduction) for reduction in (1, 8)] == pytest.approx([truth] * 2, rel=0.05)
    assert share(HostConfig(), 8) > 2.5 * truth


def test_pixel_gs_weighs_views_by_pixels_and_damps_those_that_are_near():
    host, views = PixelConfig().setup(), views_at([(0, 0, 0), (0, 0, -9)], [30, 30])
    host.use_views(views)
    state, pixels, scores = {}, [], []
    for view, depth in (views[0], 1), (views[1], 10):
        rendering = draw(host, ball((0.0, 0.0, 1.0), 0.2, 0.5), view)
        (rendering.colour * torch.arange(40.0)[:, None]).sum().backward()
        add_screen_statistics(state, rendering.info, absolute=False, count=1)
        gradient = (rendering.info["means2d"].grad[0, 0] * torch.tensor([20, 15])).norm()
        pixels.append(rendering.alpha.sum().item())
        scores.append(min(1, (depth / (0.37 * 1.1 * 4.5)) ** 2) * gradient.item())
    assert (state["grad2d"] / state["count"]).item() == pytest.approx(np.average(scores, weights=pixels), rel=1e-3)


def test_pixel_gs_does_not_damp_the_whole_of_a_street():
    host = PixelConfig().setup()
    host.use_views(views_at([(0, 0, 0), (500, 0, 0)], [30, 30]), depth=2.0)
    rendering = draw(host, ball((0.0, 0.0, 2.0), 0.2, 0.5), host.views[0])
    assert rendering.info["gradient_factors"].item() == 1


def test_the_normal_loss_is_one_minus_the_cosine_to_a_planes_normal():
    view, normal, other = (
        views_at([(0, 0, 0)], [30])[0],
        torch.tensor([0.48, -0.36, -0.8]),
        torch.tensor([0, 0.6, -0.8]),
    )
    x, y = torch.meshgrid((torch.arange(40) - 19.5) / 30, (torch.arange(30) - 14.5) / 30, indexing="xy")
    nearness, alpha = (normal[0] * x + normal[1] * y + normal[2]) / -3, torch.full((30, 40), 0.5)
    for drawn in normal, other:
        surface = Surface(*(drawn[:, None, None] * alpha), nearness * alpha, None, None)
        torch.testing.assert_close(normal_loss(surface, alpha, view.intrinsics), 0.5 * (1 - drawn @ normal))


@pytest.mark.parametrize("unit", [1e-3, 1, 1e3])
def test_the_distortion_loss_is_the_sum_over_pairs_in_any_unit(unit):
    weights, nearness = torch.tensor([0.5, 0.2, 0.1]), torch.tensor([1, 0.8, 0.3])
    pairs = (weights[:, None] * weights * (nearness[:, None] - nearness) ** 2).sum() / 2
    surface = Surface(None, None, None, weights @ (nearness / unit), weights @ (nearness / unit) ** 2, None)
    torch.testing.assert_close(distortion_loss(surface, weights.sum()), pairs * 0.8 / (weights @ nearness**2))


def test_the_surface_losses_start_at_their_shares_of_the_run():
    config = SurfelConfig(distortion_weight=0)
    config.fit_to_run(300)
    assert min(filter(config.setup().needs_depth, range(300))) == 70


def test_splatfactos_gaussians_lose_their_thinnest_axis():
    torch.manual_seed(0)
    rows = {"scales": torch.randn(30, 3), "quats": torch.randn(30, 4)}
    thinned = rows | {"scales": rows["scales"].scatter(1, rows["scales"].argmin(1, keepdim=True), -20)}
    discs = SurfelConfig().setup().from_checkpoint(rows)
    torch.testing.assert_close(axes(discs) @ axes(discs).mT, axes(thinned) @ axes(thinned).mT, atol=1e-4, rtol=1e-4)


def test_fusion_finds_a_slanted_plane_and_keeps_to_its_voxels():
    views, normal = views_at([(0, 0, 0), (0.2, 0, 0), (0, 0.2, 0.1)], [60] * 3, 80, 60), np.array([0.6, 0, 0.8])
    y, x = (np.indices((60, 80)) - np.array([29.5, 39.5])[:, None, None]) / 60

    def image(view):
        depth = (2 - view.centres.numpy() @ normal) / (normal[0] * x + normal[1] * y + normal[2])
        return DepthImage(
            depth, np.tile([1, 0.5, 0], (60, 80, 1)), view.world_to_camera.numpy(), view.intrinsics.numpy()
        )

    images = [image(views[index]) for index in range(3)]
    mesh = fuse(images, voxel_size=0.05, max_depth=3, max_voxels=10**6)
    misses = mesh.vertices @ normal - 2
    assert abs(misses.mean()) < 0.003 and misses.std() < 0.01  # half a pixel would shift it by 0.012
    assert mesh.vertices[:, 2].max() < 3.1 and (mesh.face_normals @ normal).mean() < -0.9
    assert np.abs(mesh.visual.vertex_colors[:, :3].mean(0) - [255, 127, 0]).max() < 3
    assert fuse(images, voxel_size=0.05, max_depth=3, max_voxels=10**4) is None
