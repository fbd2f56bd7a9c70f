"""A capture as a run would store it, with its photographs undistorted and matched. Reading it needs no pycolmap."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image

from lpm_nerfstudio.capture.images import read_image
from lpm_nerfstudio.capture.sources import Source
from lpm_nerfstudio.commands import make_folder
from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.plugin.datamanager import LpmDatamanager
from lpm_nerfstudio.plugin.dataparser import CaptureParserConfig
from lpm_nerfstudio.plugin.run_config import LpmDatamanagerConfig
from lpm_nerfstudio.plugin.runs.cameras import store_cameras
from lpm_nerfstudio.views import Matches

_MATCHES, _TIMED = "matches.pt", "timed"


def pack(capture: Path, folder: Path, downscale_factor: int | None) -> None:
    parser = CaptureParserConfig(downscale_factor=downscale_factor)
    manager = LpmDatamanagerConfig(data=capture, dataparser=parser, train_cameras_sampling_seed=0).setup()
    torch.save(vars(manager.match_training_views()), make_folder(folder) / _MATCHES)
    splits = {
        "train": (manager.train_dataset, manager.cached_train),
        "test": (manager.eval_dataset, manager.cached_eval),
    }
    for split, (dataset, items) in splits.items():
        outputs = dataset._dataparser_outputs
        outputs.metadata.pop("tracks", None)
        outputs.image_filenames = [folder / f"{split}{view:05}.jpg" for view in range(len(items))]
        for path, item in zip(outputs.image_filenames, items, strict=True):
            if "mask" in item or item["image"].shape[-1] != 3:
                raise UserError(f"{capture} has masks or transparency. Choose a capture of plain photographs.")
            Image.fromarray(item["image"].numpy()).save(path, quality=95, subsampling=0)
    manager.config.dataparser = CaptureParserConfig(data=folder)
    store_cameras(folder, manager)
    for dataset, _ in splits.values():
        if (cameras := dataset._dataparser_outputs.cameras).times is None:
            cameras.times = torch.linspace(0, 1, len(cameras))[:, None]
    store_cameras(make_folder(folder / _TIMED), manager)


@contextmanager
def packed(folder: str, with_times: bool = False) -> Iterator[None]:
    """Inside it, a run whose `--data` is this folder takes the cameras, pixels and matches as they are stored.

    `with_times` takes the order of the photographs for their times, unless they have their own.
    """
    matches = Matches(**torch.load(Path(folder, _MATCHES)))
    with (
        patch.object(LpmDatamanagerConfig, "earlier_run", Path(folder, _TIMED if with_times else "")),
        patch.object(Source, "read_pixels", lambda _, path: np.array(read_image(path))),
        patch.object(LpmDatamanager, "match_training_views", return_value=matches),
    ):
        yield
