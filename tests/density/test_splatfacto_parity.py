"""`-paper` without LPM against nerfstudio's own `SplatfactoModel`, through growth, an opacity reset and a cull."""

import pytest
import torch
import torchmetrics.image.lpip
from nerfstudio.cameras.cameras import Cameras
from nerfstudio.models import splatfacto
from wall import FOCAL, RATES, SIDE, cameras, draw, painted_wall, wall_points

from lpm_nerfstudio.plugin.model_config import LpmModelConfig
from lpm_nerfstudio.render.rasterise import rasterise
from lpm_nerfstudio.render.types import Gaussians

STEPS, RESET = 81, 40
SETTINGS = {
    **{"warmup_length": 5, "refine_every": 10, "reset_alpha_every": 4, "stop_split_at": 79, "stop_screen_size_at": 30},
    **{"resolution_schedule": 10, "num_downscales": 1, "sh_degree_interval": 20, "background_color": "black"},
    **{"densify_grad_thresh": 0.004, "densify_size_thresh": 0.08, "cull_scale_thresh": 0.2, "cull_alpha_thresh": 0.1},
}


def rasterization(means, quats, scales, opacities, colors, viewmats, Ks, width, height, sh_degree, **_):
    """gsplat's needs CUDA. Ours is held to gsplat's reference in tests/render."""
    gaussians = Gaussians(means, quats, scales, opacities, colors[:, 0].contiguous(), colors[:, 1:].contiguous())
    drawn = rasterise(gaussians, viewmats[0], Ks[0], width, height, background=torch.zeros(3), sh_degree=sh_degree)
    return drawn.colour[None], drawn.alpha[None], drawn.info


@pytest.fixture(autouse=True)
def stock_on_a_cpu(monkeypatch):
    """The two keep their Gaussians in different orders, so a split's children get fixed offsets."""
    monkeypatch.setattr(torch.Tensor, "cuda", lambda self: self)
    monkeypatch.setattr(torchmetrics.image.lpip, "LearnedPerceptualImagePatchSimilarity", lambda **_: None)
    monkeypatch.setattr(splatfacto, "rasterization", rasterization)
    monkeypatch.setattr(
        splatfacto, "get_viewmat", getattr(splatfacto.get_viewmat, "__wrapped__", splatfacto.get_viewmat)
    )
    sides = torch.tensor([0.5, -0.5])
    monkeypatch.setattr(torch, "randn", lambda *shape, **_: sides[:, None, None].expand(shape))
    monkeypatch.setattr(torch, "randn_like", lambda like: sides.repeat_interleave(like.numel() // 2).view_as(like))


def trained(config):
    """The count and the highest opacity after each step, and the last loss of each view."""
    views, points = cameras(), wall_points(20)
    poses = (views.world_to_camera.inverse() * torch.tensor([1, -1, -1, 1]))[:, :3]
    posed = Cameras(poses, FOCAL, FOCAL, SIDE / 2, SIDE / 2, SIDE, SIDE)
    photographs = [(255 * draw(painted_wall(), views[index]).colour).byte() for index in range(len(views))]
    torch.manual_seed(0)
    model = config.setup(scene_box=None, num_train_data=len(views), seed_points=(points, torch.full_like(points, 128)))
    if isinstance(config, LpmModelConfig):
        model.use_capture(posed, None)
    for values in model.gauss_params.values():
        values.data = values.data.contiguous()
    optimizers = {name: torch.optim.Adam([model.gauss_params[name]], rate, eps=1e-15) for name, rate in RATES.items()}
    model.optimizers, counts, opacities, losses = optimizers, [], [], []
    for step in range(STEPS):
        model.step, index = step, step % len(views)
        outputs = model.get_outputs(posed[index : index + 1])
        loss = sum(model.get_loss_dict(outputs, {"image": photographs[index], "image_idx": index}).values())
        loss.backward()
        for optimizer in optimizers.values():
            optimizer.step()
            optimizer.zero_grad()
        model.step_post_backward(step)
        if isinstance(config, LpmModelConfig):
            model.on_step_end(step)
        counts.append(model.num_points)
        opacities.append(float(model.gauss_params["opacities"].detach().sigmoid().max()))
        losses.append(float(loss.detach()))
    return counts, opacities, losses


def test_it_grows_resets_culls_and_learns_as_splatfacto_does():
    ours, theirs = trained(LpmModelConfig(**SETTINGS)), trained(splatfacto.SplatfactoModelConfig(**SETTINGS))
    counts, opacities, _ = theirs
    assert opacities[RESET] == pytest.approx(0.2) and opacities[RESET - 1] > 0.3
    assert counts[0] != counts[RESET] != counts[-1]
    for own, stock in zip(ours, theirs, strict=True):
        assert own == pytest.approx(stock, rel=0.02)
