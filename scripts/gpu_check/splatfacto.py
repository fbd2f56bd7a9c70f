"""Training steps of nerfstudio's own Splatfacto, on the Gaussians and views of one of our runs."""

import copy
from collections.abc import Callable
from itertools import count
from unittest.mock import patch

import torch
from nerfstudio.models import splatfacto

from lpm_nerfstudio.bench.speed.plan import FIRST_STEP, NEVER
from lpm_nerfstudio.plugin.pipeline import LpmPipeline


def splatfacto_steps(pipeline: LpmPipeline) -> Callable[[], None]:
    """Each call takes one, at full resolution. Its photograph and view matrix are handed to it ready on the device."""
    ours, data, turns = pipeline.model, pipeline.datamanager, count(FIRST_STEP)
    config = splatfacto.SplatfactoModelConfig(num_random=10, refine_every=NEVER)
    with patch("torchmetrics.image.lpip.LearnedPerceptualImagePatchSimilarity"):  # which would download a network
        model = config.setup(scene_box=ours.scene_box, num_train_data=ours.num_train_data).to(ours.device).train()
    for name in model.gauss_params:
        model.gauss_params[name] = torch.nn.Parameter(ours.gauss_params[name].detach().clone())
    # On CUDA, torch gives nerfstudio's Adam these kernels. The rate keeps the scene as it is.
    model.optimizers = {name: torch.optim.Adam([p], 1e-9, foreach=True) for name, p in model.gauss_params.items()}
    camera, batch = data.next_train(data._last_step + 1)

    def take_step() -> None:
        model.step = next(turns)
        for optimizer in model.optimizers.values():
            optimizer.zero_grad()
        with patch.object(splatfacto, "get_viewmat", lambda _: camera.metadata["pinhole"].world_to_camera[None]):
            outputs = model.get_outputs(copy.copy(camera))
        losses = model.get_loss_dict(outputs, batch, model.get_metrics_dict(outputs, batch))
        (losses["main_loss"] + losses["scale_reg"]).backward()
        for optimizer in model.optimizers.values():
            optimizer.step()
        model.step_post_backward(model.step)

    return take_step
