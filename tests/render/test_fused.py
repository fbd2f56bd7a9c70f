"""The fused loss and Adam against the libraries that Splatfacto uses."""

import pytest
import pytorch_msssim
import torch
from render_scenes import BACKGROUND, random_scene

from lpm_nerfstudio.render.adam import FusedAdam
from lpm_nerfstudio.render.loss import photometric_loss
from lpm_nerfstudio.render.rasterise import rasterise, rasterise_surfels
from lpm_nerfstudio.render.types import Gaussians


@pytest.mark.parametrize(("height", "width"), [(11, 11), (12, 16), (40, 91), (300, 23), (270, 200)])
@pytest.mark.parametrize("huber_weight", [0, 1.2])
def test_the_loss_and_its_gradient_are_splatfactos_plus_hubers(height, width, huber_weight):
    torch.manual_seed(0)
    photograph = torch.rand(height, width, 3)
    rendered = (photograph + 0.2 * torch.randn(height, width, 3)).clamp(0, 1)
    rendered[:3] = photograph[:3]
    ours, theirs = rendered.clone().requires_grad_(), rendered.double().requires_grad_()
    loss = photometric_loss(ours, photograph, 0.2, huber_weight)
    ssim = pytorch_msssim.ssim(theirs.permute(2, 0, 1)[None], photograph.double().permute(2, 0, 1)[None], data_range=1)
    truth = 0.8 * (theirs - photograph).abs().mean() + 0.2 * (1 - ssim)
    truth = truth + huber_weight * torch.nn.functional.smooth_l1_loss(theirs, photograph.double(), beta=0.1)
    (3 * loss).backward(), (3 * truth).backward()
    assert loss.item() == pytest.approx(truth.item(), rel=1e-5)
    torch.testing.assert_close(ours.grad.double(), theirs.grad, rtol=0, atol=1e-4 * theirs.grad.abs().max().item())


@pytest.mark.parametrize("height", [1, 4, 10])
def test_images_smaller_than_the_window_still_have_a_loss(height):
    image = torch.rand(height, 30, 3)
    assert photometric_loss(image, image, 0.2) == pytest.approx(0, abs=1e-5)
    assert photometric_loss(image, 1 - image, 0.2) > 0.1


@pytest.mark.parametrize("weight_decay", [0, 0.1])
@pytest.mark.parametrize("shape", [(0, 3), (5, 1), (16, 4), (333, 15, 3)])
def test_adam_follows_torch(shape, weight_decay):
    torch.manual_seed(0)
    ours = torch.nn.Parameter(torch.randn(shape))
    theirs = torch.nn.Parameter(ours.detach().clone())
    settings = {"lr": 0.01, "eps": 1e-15, "weight_decay": weight_decay}
    optimisers = FusedAdam([ours], **settings), torch.optim.Adam([theirs], **settings)
    for _ in range(20):
        ours.grad = torch.randn(shape) * 1e-6 * (torch.rand(shape) < 0.5)
        theirs.grad = ours.grad.clone()
        for optimiser in optimisers:
            optimiser.step()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(optimisers[0].state[ours], optimisers[1].state[theirs], atol=1e-12, rtol=1e-4)


@pytest.mark.parametrize("weight_decay", [0, 1e-30])  # With any decay, the step is torch's, as on a GPU.
@pytest.mark.parametrize("shape", [(700, 1), (700, 15, 3), (700, 0, 3)])
def test_a_step_on_selected_rows_is_adam_on_those_alone(shape, weight_decay):
    torch.manual_seed(0)
    start, rows = torch.randn(shape), torch.randperm(700)[:555]
    ours, theirs = torch.nn.Parameter(start.clone()), torch.nn.Parameter(start[rows])
    optimiser, reference = FusedAdam([ours], 0.1, 1e-15, weight_decay), torch.optim.Adam([theirs], 0.1, eps=1e-15)
    for _ in range(4):
        theirs.grad = optimiser.select(rows).grad = torch.randn_like(theirs)
        optimiser.step()
        reference.step()
    torch.testing.assert_close(ours.detach(), start.index_copy(0, rows, theirs.detach()))


@pytest.mark.parametrize("render", [rasterise, rasterise_surfels])
def test_stepping_the_harmonics_in_the_backward_pass_changes_no_bit(render):
    def train(is_fused):
        gaussians, *camera = random_scene(1, 601, 40, 30)
        gaussians = Gaussians(*map(torch.nn.Parameter, vars(gaussians).values()))
        optimiser = FusedAdam([gaussians.harmonics], lr=0.01, eps=1e-15)
        options = {"background": BACKGROUND, "harmonics_optimizer": optimiser if is_fused else None}
        for degree in 3, 1, 2:
            optimiser.zero_grad()
            render(gaussians, *camera, sh_degree=degree, **options).colour.square().sum().backward()
            assert (gaussians.harmonics.grad is None) == is_fused
            optimiser.step()
        return gaussians.harmonics, gaussians.means.grad, *optimiser.state[gaussians.harmonics].values()

    assert all(one.equal(other) for one, other in zip(train(True), train(False), strict=True))
