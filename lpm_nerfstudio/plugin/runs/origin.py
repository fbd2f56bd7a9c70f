"""The earlier run that `--load-dir` names."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import cast

import torch
from nerfstudio.data.dataparsers.base_dataparser import DataparserOutputs
from nerfstudio.engine.trainer import TrainerConfig

from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.plugin.run_config import LpmTrainerConfig
from lpm_nerfstudio.plugin.runs.checkpoints import (
    Checkpoint,
    checkpoint_path,
    choose_step,
    read_checkpoint,
    saved_steps,
)
from lpm_nerfstudio.plugin.runs.files import CONFIG, FRAME, read_settings


@dataclass(frozen=True)
class Origin:
    folder: Path
    settings: LpmTrainerConfig | None
    """None if only the checkpoint was kept. Splatfacto's have only the fields that ours share with them."""
    file: Path | None
    """The checkpoint. None if it was stopped before its first."""
    is_latest: bool

    @cached_property
    def checkpoint(self) -> Checkpoint | None:
        return None if self.file is None else read_checkpoint(self.file)

    @property
    def is_splatfacto(self) -> bool:
        return self.checkpoint is not None and "format_version" not in self.checkpoint

    def require_steps_left(self, run_length: int) -> None:
        if self.checkpoint is not None and not self.is_splatfacto and self.checkpoint["step"] >= run_length:
            raise UserError(
                f"{self.folder} has done {self.checkpoint['step'] + 1:,} steps. --max-num-iterations is the length of "
                "the whole run: leave it out, or raise it to train longer."
            )

    def require_same_frame(self, outputs: DataparserOutputs) -> None:
        """The Gaussians are in the frame that their dataparser chose, and make no sense in another."""
        if not (self.folder / FRAME).exists():
            return
        frame = json.loads((self.folder / FRAME).read_text())
        theirs = torch.tensor(frame["transform"], dtype=torch.float64)
        same_scale = abs(outputs.dataparser_scale / frame["scale"] - 1) < 1e-3
        if not (same_scale and torch.allclose(outputs.dataparser_transform.double(), theirs, rtol=1e-4, atol=1e-3)):
            raise UserError(
                f"The cameras are not in the frame that {self.folder / FRAME} records, so the Gaussians would not "
                "line up with them. Give the capture that the run was trained on, and leave out dataparser options."
            )


def find_origin(given: Path, config: TrainerConfig) -> Origin:
    """Takes a run's folder, its config, its folder of checkpoints or one checkpoint."""
    path = given.expanduser().absolute()
    run = next((place for place in (path, *path.parents[:2]) if (place / CONFIG).is_file()), None)
    if run is None:
        return Origin(path.parent, None, _checkpoint_at(path, config.load_step), is_latest=False)
    settings = cast(LpmTrainerConfig, read_settings(run / CONFIG))
    models = run / settings.relative_model_dir
    path, steps = models if path in (run, run / CONFIG) else path, saved_steps(models)
    if path == models and not steps and config.load_step is None and settings.method_name == config.method_name:
        return Origin(run, settings, None, is_latest=True)
    file = _checkpoint_at(path, config.load_step)
    return Origin(run, settings, file, bool(steps) and file == checkpoint_path(models, steps[-1]))


def _checkpoint_at(path: Path, step: int | None) -> Path:
    return path if path.is_file() else checkpoint_path(path, choose_step(path, step))
