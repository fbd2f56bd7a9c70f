"""Checkpoint files: nerfstudio's names and its `step` and `pipeline` entries, with the rest of a run's state."""

import re
from pathlib import Path
from typing import Any

from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.plugin.runs.files import read_tensors, write_tensors

GAUSSIANS = "_model.gauss_params."
"""How the names of the per-Gaussian tensors begin, in a checkpoint's `pipeline`."""


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / f"step-{step:09d}.ckpt"


def saved_steps(folder: Path) -> list[int]:
    """In order. Files that are not checkpoints are ignored."""
    names = (re.fullmatch(r"step-([0-9]{9})\.ckpt", path.name) for path in folder.glob("*.ckpt"))
    return sorted(int(name[1]) for name in names if name)


def choose_step(folder: Path, wanted: int | None) -> int:
    """The latest step, unless another is wanted."""
    steps = saved_steps(folder)
    if not steps:
        raise UserError(f"There is no checkpoint in {folder}. Check the path, or let the run train until it saves one.")
    if wanted is not None and wanted not in steps:
        raise UserError(f"{folder} has no checkpoint of step {wanted}. Choose from {', '.join(map(str, steps))}.")
    return steps[-1] if wanted is None else wanted


def read_checkpoint(path: Path, *, lazily: bool = False) -> dict[str, Any]:
    """One of ours or, without a `format_version`, one of Splatfacto's."""
    has_others = len(saved_steps(path.parent)) > 1
    remedy = "Remove it to use the checkpoint before it." if has_others else "Copy it again, or train again."
    checkpoint = read_tensors(path, remedy, lazily=lazily)
    if f"{GAUSSIANS}means" not in checkpoint.get("pipeline", ()):
        raise UserError(f"{path} holds no Gaussians. Give a checkpoint of splatfacto or of a splatfacto-lpm method.")
    return checkpoint


def write_checkpoint(folder: Path, run: Path, checkpoint: dict[str, Any], *, keep_others: bool) -> None:
    """The others go only once this one is whole and on the disk."""
    write_tensors(checkpoint_path(folder, checkpoint["step"]), run, checkpoint)
    if not keep_others:
        for step in set(saved_steps(folder)) - {checkpoint["step"]}:
            checkpoint_path(folder, step).unlink()
