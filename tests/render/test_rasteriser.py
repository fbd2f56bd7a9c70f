"""The CPU rasteriser against gsplat's torch reference with dense blending, in double precision."""

import dataclasses
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from render_scenes import BACKGROUND, random_scene

from lpm_nerfstudio.render.rasterise import rasterise, rasterise_surfels
from lpm_nerfstudio.render.scratch import borrow, release_scratch
from lpm_nerfstudio.render.types import Gaussians
from reference.dense import rasterise_densely


def differentiate(render, scene, dtype, **options):
    """The images, and the gradients of one fixed random function of them."""
    gaussians, pose, intrinsics, width, height = scene
    leaves = {name: x.to(dtype).clone().requires_grad_() for name, x in {**vars(gaussians), "pose": pose}.items()}
    *parameters, pose = leaves.values()
    out = render(Gaussians(*parameters), pose, intrinsics.to(dtype), width, height, background=BACKGROUND, **options)
    images = torch.cat([out.colour, out.alpha, out.depth * out.alpha], dim=-1)
    if "offsets" in out.info:
        out.info["offsets"].retain_grad()
    (images * torch.randn(images.shape, generator=torch.Generator().manual_seed(0))).sum().backward()
    return images.detach(), {name: leaf.grad for name, leaf in leaves.items()}, out.info


def assert_agrees(scene, tolerance=1e-3, **options):
    images, gradients, info = differentiate(rasterise, scene, torch.float32, with_depth=True, **options)
    true_images, true_gradients, true_info = differentiate(rasterise_densely, scene, torch.float64, **options)
    for name, measure in ("grad", torch.positive), ("absgrad", torch.abs):
        gradients[name] = getattr(info["means2d"], name)[0]
        true_gradients[name] = torch.zeros_like(gradients[name], dtype=torch.float64)
        true_gradients[name][true_info["order"]] = measure(true_info["offsets"].grad).sum((0, 1))
    torch.testing.assert_close(info["radii"], true_info["radii"], atol=0, rtol=1e-5)
    torch.testing.assert_close(images.double(), true_images, atol=tolerance / 10, rtol=tolerance / 10)
    for name, truth in true_gradients.items():
        truth = torch.zeros_like(gradients[name]) if truth is None else truth
        assert (gradients[name] - truth).norm() <= tolerance * truth.norm() + 1e-6, name


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 1000),
    count=st.sampled_from([1, 15, 16, 17, 100, 300]),
    width=st.integers(1, 50),
    height=st.integers(1, 50),
    degrees=st.lists(st.integers(0, 4), min_size=2, max_size=2).map(sorted),
    antialiased=st.booleans(),
)
def test_images_and_gradients_match_the_reference(seed, count, width, height, degrees, antialiased):
    assert_agrees(random_scene(seed, count, width, height, degrees[1]), sh_degree=degrees[0], antialiased=antialiased)


@pytest.mark.parametrize("antialiased", [False, True])
@pytest.mark.parametrize("scales", [(300, 200, 100), (20, 1e-3, 1e-3), (0.3, 0.3, 1e-9), (1e-7, 1e-7, 1e-7)])
def test_huge_and_degenerate_shapes(scales, antialiased):
    scene = random_scene(1, 40, 37, 21)
    scene[0].scales[::4], scene[0].opacities[::4] = torch.tensor(scales), 0.3
    assert_agrees(scene, tolerance=5e-3, sh_degree=3, antialiased=antialiased)


@pytest.mark.parametrize("absgrad", [False, True])
def test_what_is_not_asked_for_changes_no_other_gradient(absgrad):
    def gradients(**options):
        gaussians, *camera = random_scene(10, 200, 40, 30)
        leaves = [values.requires_grad_() for values in vars(gaussians).values()]
        rendering = rasterise(gaussians, *camera, background=BACKGROUND, sh_degree=3, **options)
        results = torch.autograd.grad(rendering.colour.square().sum(), leaves)
        return *results, *[rendering.info["means2d"].absgrad] * absgrad

    torch.testing.assert_close(gradients(absgrad=absgrad), gradients(with_depth=True, with_coverage=True))


def test_a_narrower_blur():
    assert_agrees(random_scene(7, 200, 40, 30), sh_degree=1, antialiased=True, blur=0.1)


def test_coverage_is_each_gaussians_share_of_the_pixels():
    scene = random_scene(8, 200, 40, 30)
    info = differentiate(rasterise, scene, torch.float32, sh_degree=0, with_depth=True, with_coverage=True)[2]
    truth = differentiate(rasterise_densely, scene, torch.float64, sh_degree=0)[2]
    shares = torch.zeros(200).index_copy(0, truth["order"], truth["weights"].sum((0, 1)).float())
    torch.testing.assert_close(info["coverage"][0], shares, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_a_least_weight_leaves_out_only_what_barely_shows(seed):
    scene, least = random_scene(seed, 1500, 40, 30), 0.004
    options = {"sh_degree": 1, "with_depth": True, "least_weight": least}
    images, gradients, _ = differentiate(rasterise, scene, torch.float32, **options)
    true_images, true_gradients, truth = differentiate(rasterise_densely, scene, torch.float64, sh_degree=1)
    assert (images - true_images)[..., :4].abs().mean() < least
    for name, true_gradient in true_gradients.items():
        assert (gradients[name] - true_gradient).norm() < 0.1 * true_gradient.norm(), name
    weights, is_drawn = truth["weights"].amax((0, 1)), gradients["opacities"][truth["order"]] != 0
    assert is_drawn[weights > 1.01 * least].all()
    assert is_drawn[(weights > 0) & (weights < least / 4)].float().mean() < 0.5


def test_a_thick_opaque_stack_stops_where_gsplat_does():
    scene = random_scene(2, 600, 33, 18)
    scene[0].opacities[:], scene[0].scales[:] = 1, scene[0].scales * 4
    assert_agrees(scene, sh_degree=1)


@pytest.mark.parametrize("count", [0, 20])
def test_nothing_in_view_gives_the_background_and_no_gradient(count):
    gaussians, _, *lens = random_scene(3, count, 19, 7)
    gaussians.means[:, 2] = -1
    images, gradients, _ = differentiate(
        rasterise, (gaussians, torch.eye(4), *lens), torch.float32, sh_degree=3, with_depth=True
    )
    assert (images == torch.tensor([*BACKGROUND, 0, 0])).all()
    assert not any(gradient.any() for gradient in gradients.values())


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", ["means", "quats", "scales"])
def test_a_gaussian_that_is_not_finite_is_left_out(name, poison):
    gaussians, *camera = random_scene(4, 50, 40, 30)
    healthy = Gaussians(*(values[10:] for values in vars(gaussians).values()))
    getattr(gaussians, name)[:10, 0] = poison
    images, gradients, _ = differentiate(rasterise, (gaussians, *camera), torch.float32, sh_degree=3, with_depth=True)
    assert images.equal(differentiate(rasterise, (healthy, *camera), torch.float32, sh_degree=3, with_depth=True)[0])
    assert all(gradient.isfinite().all() for gradient in gradients.values())


@pytest.mark.parametrize("render", [rasterise, rasterise_surfels])
@pytest.mark.parametrize("unit", [1e-4, 1, 1e4])
def test_the_near_plane_leaves_out_nearer_centres_at_any_scale(render, unit):
    gaussians, pose, *lens = random_scene(9, 200, 40, 30)
    beyond = gaussians.means @ pose[2, :3] + pose[2, 3] > 2
    options = {"background": BACKGROUND, "sh_degree": 3}
    truth = render(Gaussians(*(values[beyond] for values in vars(gaussians).values())), pose, *lens, **options)
    pose[:3, 3] *= unit
    scaled = dataclasses.replace(gaussians, means=gaussians.means * unit, scales=gaussians.scales * unit)
    rendering = render(scaled, pose, *lens, near_plane=2 * unit, **options)
    torch.testing.assert_close(rendering.colour, truth.colour, atol=1e-3, rtol=0)
    assert not rendering.info["radii"][0, ~beyond].any()


def test_the_number_of_threads_changes_no_bit():
    scene, usual, results = random_scene(5, 3000, 130, 70), torch.get_num_threads(), []
    for threads in 1, 2:
        torch.set_num_threads(threads)
        images, gradients, _ = differentiate(rasterise, scene, torch.float32, sh_degree=3, with_depth=True)
        results.append([images, *(gradients[name] for name in vars(scene[0]))])
    torch.set_num_threads(usual)
    assert all(one.equal(two) for one, two in zip(*results, strict=True))


def test_released_scratch_is_freed_but_not_while_a_frame_needs_it():
    def draw_and_release(*arguments, **options):
        rendering = rasterise(*arguments, **options)
        release_scratch()
        rasterise(*random_scene(3, 200, 40, 30), background=BACKGROUND, sh_degree=3)
        return rendering

    scene, options = random_scene(2, 200, 40, 30), {"sh_degree": 3, "with_depth": True}
    released, kept = (
        differentiate(each, scene, torch.float32, **options)[:2] for each in (draw_and_release, rasterise)
    )
    torch.testing.assert_close(released, kept, atol=0, rtol=0)
    block = weakref.ref(borrow("splats", 1).base.base.obj)
    assert block() is not None
    release_scratch()
    assert block() is None


def test_wrong_shapes_are_refused_before_any_kernel_runs():
    gaussians, *camera = random_scene(6, 20, 8, 8, stored_degree=1)
    with pytest.raises(ValueError, match="degree 2"):
        rasterise(gaussians, *camera, background=BACKGROUND, sh_degree=2)
    with pytest.raises(ValueError, match="reshape"):
        rasterise(dataclasses.replace(gaussians, scales=torch.ones(5, 3)), *camera, background=BACKGROUND, sh_degree=1)
