"""A method's images and gradients on the CPU and on another device, for the same trained Gaussians."""

from typing import Any

import torch
from torch import Tensor

from gpu_check.scene import packed
from gpu_check.training import summary_of
from lpm_nerfstudio.bench.speed.ns_train import ns_train

IMAGE_TOLERANCE, GRADIENT_TOLERANCE = 2e-3, 2e-2
"""Of the norm. Fast arithmetic tips a few alphas over 1/255, and a few of L1's signs."""


def train_and_compare(command: list[str], scene: str) -> dict:
    with packed(scene, with_times=command[1].endswith("spacetime")):
        trainer = ns_train(command, lambda _: None)
        return {"training": summary_of(trainer)} | compare(
            trainer.config, trainer.pipeline.state_dict(), trainer.device
        )


def compare(config: Any, state: dict[str, Tensor], device: str) -> dict:
    step = config.max_num_iterations // 4 * 2 - 2  # past the coarse start, still growing, with every loss
    # Devices draw other random numbers, and only the CPU leaves out what weighs little.
    vars(config.pipeline.model).update(background_color="white", max_dropout=0.0, least_weight=0.0)
    ours, theirs = (_outcome(config, state, step, each) for each in ("cpu", device))
    differences: dict[str, dict[str, float]] = {
        kind: {name: _difference(values, theirs[kind][name]) for name, values in ours[kind].items()} for kind in ours
    }
    limits = {"images": IMAGE_TOLERANCE, "losses": GRADIENT_TOLERANCE, "gradients": GRADIENT_TOLERANCE}
    beyond = [name for kind in limits for name, value in differences[kind].items() if not value <= limits[kind]]
    return {"differences": differences, "tolerances": limits, "beyond_tolerance": beyond}


def _outcome(config: Any, state: dict[str, Tensor], step: int, device: str) -> dict[str, dict[str, Tensor]]:
    pipeline = config.pipeline.setup(device=device, test_mode="test").train()
    model, datamanager = pipeline.model, pipeline.datamanager
    model.use_capture(datamanager.train_dataset.cameras, datamanager.match_training_views(), datamanager.photograph)
    pipeline.load_exactly(state, step)
    outputs, losses, _ = pipeline.get_train_loss_dict(step)
    torch.stack(list(losses.values())).sum().backward()
    gradients = {name: values.grad for name, values in model.gauss_params.items() if values.grad is not None}
    gradients |= {"screen": model.info["means2d"].grad, "absolute screen": model.info["means2d"].absgrad}
    gradients |= {name: model.info[name] for name in ("coverage",) if name in model.info}
    images = {name: outputs[name] for name in ("rgb", "accumulation")}
    if outputs["depth"] is not None:  # Where little is drawn, depth is a ratio of roundings.
        images["depth"] = outputs["depth"] * outputs["accumulation"]
    return {"images": images, "losses": losses, "gradients": gradients}


def _difference(ours: Tensor, theirs: Tensor) -> float:
    if ours.shape != theirs.shape:
        return float("inf")
    ours, theirs = ours.detach().double(), theirs.detach().cpu().double()
    return float((ours - theirs).norm() / ours.norm().clamp(min=1e-30))
