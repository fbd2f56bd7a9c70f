"""The yardstick's own training loop and renderer, on a replica. Importing it patches nerfstudio and torch."""

import importlib
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from lpm_nerfstudio.bench.speed.plan import FIRST_STEP, NEVER, UNMOVED, WARM_UP_STEPS
from lpm_nerfstudio.bench.speed.replicas import read_replica
from lpm_nerfstudio.bench.speed.stopwatch import median_seconds, step_times
from lpm_nerfstudio.bench.speed.training import spread_cameras
from lpm_nerfstudio.schedule import FULL_RUN

_PLACEHOLDER_POINTS = 16


def time_steps(yardstick: str, replica: str, steps: int, frames: int) -> dict:
    sys.path.insert(0, yardstick)
    stock = importlib.import_module("stock")
    data = _datamanager(Path(replica))
    model = stock.build(data, FULL_RUN, refine_every=NEVER)
    for name, values in read_replica(replica)[0].items():
        model.gauss_params[name].data = values
    step_ends: list[float] = []

    def next_train(step: int) -> Any:
        model.step = FIRST_STEP + step  # its loop counts from 0, where images are reduced and harmonics unused
        return data.next_train(step)

    def after_step(step: int) -> None:
        model.step_post_backward(model.step)
        step_ends.append(time.perf_counter())

    stock.train(model, SimpleNamespace(next_train=next_train), WARM_UP_STEPS + steps, after_step=after_step)
    with torch.no_grad():
        frame = median_seconds(model.eval().get_outputs, spread_cameras(data.train_dataset.cameras, frames))
    return step_times(step_ends) | {"frame_seconds": frame, "gaussians": model.num_points}


def _datamanager(replica: Path) -> Any:
    """Nerfstudio's own, which serves the views in the order that our run with seed 42 sees them."""
    from nerfstudio.data.datamanagers.full_images_datamanager import FullImageDatamanagerConfig
    from nerfstudio.data.dataparsers.nerfstudio_dataparser import NerfstudioDataParserConfig

    parser = NerfstudioDataParserConfig(data=replica, **UNMOVED)
    data = FullImageDatamanagerConfig(dataparser=parser, cache_images_type="uint8").setup(device="cpu")
    points = torch.rand(_PLACEHOLDER_POINTS, 3)
    data.train_dataparser_outputs.metadata |= {"points3D_xyz": points, "points3D_rgb": points}
    return data
