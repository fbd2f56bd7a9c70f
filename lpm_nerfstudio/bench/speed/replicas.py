"""A trained run at another size: more Gaussians on the same surfaces, and its photographs resized."""

import json
import math
import shutil
from pathlib import Path
from typing import Any

import torch
from gsplat.utils import normalized_quat_to_rotmat
from nerfstudio.cameras.cameras import Cameras
from PIL import Image
from torch import Tensor

from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.views import Matches

_HARMONICS = 15


def replicate(config: str, folder: str, gaussians: int, width: int, height: int) -> dict:
    """Writes a capture for nerfstudio's own parser, and `replica.pt` with the Gaussians and matches that go with it."""
    from nerfstudio.utils.eval_utils import eval_setup

    trained, pipeline, _, _ = eval_setup(Path(config))
    if not str(trained.method_name).startswith("splatfacto-lpm"):
        raise UserError(f"{config} is a run of {trained.method_name}. Give --load-config a run of splatfacto-lpm.")
    datamanager: Any = pipeline.datamanager
    params = {name: values.detach() for name, values in pipeline.model.gauss_params.items()}
    _write_capture(Path(folder), datamanager, width, height)
    matches = vars(datamanager.match_training_views())  # on the image plane, so they hold at any size
    torch.save({"gaussians": subdivided(params, gaussians), "matches": matches}, Path(folder, "replica.pt"))
    return {"source_gaussians": len(params["means"])}


def read_replica(folder: str) -> tuple[dict[str, Tensor], Matches]:
    replica = torch.load(Path(folder, "replica.pt"))
    return replica["gaussians"], Matches(**replica["matches"])


def subdivided(params: dict[str, Tensor], count: int) -> dict[str, Tensor]:
    """`count` Gaussians that fill the same space with the same total area, and so the same overdraw.

    Each of a Gaussian's k children has 1/k of its variance, and their centres are spread with the rest.
    """
    random, children_each = torch.Generator().manual_seed(0), count / len(params["means"])
    parents = (torch.arange(count) * len(params["means"]) // count)[torch.randperm(count, generator=random)]
    children = {name: values[parents] for name, values in params.items()}
    spread = children["scales"].exp() * math.sqrt(max(0, 1 - 1 / children_each))
    rotations = normalized_quat_to_rotmat(torch.nn.functional.normalize(children["quats"]))
    children["means"] += (rotations * (spread * torch.randn(count, 3, generator=random))[:, None]).sum(-1)
    children["scales"] -= math.log(children_each) / 2
    rest = children["features_rest"]
    children["features_rest"] = torch.nn.functional.pad(rest, (0, 0, 0, _HARMONICS - rest.shape[1]))
    return children


def _write_capture(folder: Path, datamanager: Any, width: int, height: int) -> None:
    """Views are stretched rather than cropped, so that each still sees the same share of the scene."""
    shutil.rmtree(folder / "images", ignore_errors=True)
    (folder / "images").mkdir()
    frames, names = [], {}
    for split, dataset, items in (
        ("train", datamanager.train_dataset, datamanager.cached_train),
        ("test", datamanager.eval_dataset, datamanager.cached_eval),
    ):
        names[split] = [f"images/{split}{view:06}.jpg" for view in range(len(dataset))]
        for view, name in enumerate(names[split]):
            photograph = Image.fromarray(items[view]["image"].numpy()).convert("RGB")
            photograph.resize((width, height), Image.Resampling.BICUBIC).save(folder / name, quality=95)
            frames.append({"file_path": name, **_frame(dataset.cameras[view], width, height)})
    splits = {"train_filenames": names["train"], "val_filenames": names["test"], "test_filenames": names["test"]}
    (folder / "transforms.json").write_text(json.dumps({"w": width, "h": height, "frames": frames, **splits}))


def _frame(camera: Cameras, width: int, height: int) -> dict:
    across, down = width / int(camera.width), height / int(camera.height)
    return {
        "transform_matrix": [*camera.camera_to_worlds.tolist(), [0, 0, 0, 1]],
        "fl_x": float(camera.fx) * across,
        "fl_y": float(camera.fy) * down,
        "cx": float(camera.cx) * across,
        "cy": float(camera.cy) * down,
    }
