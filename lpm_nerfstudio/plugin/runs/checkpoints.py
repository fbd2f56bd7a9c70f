"""Checkpoints: nerfstudio's file names and its `step` and `pipeline` entries, with all else that exact resuming needs.

Learning rates and the order of views are not stored, because they follow from the step.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, cast

import torch
from nerfstudio.engine.optimizers import Optimizers

from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.plugin.runs.files import mapped_tensors, read_tensors, write_tensors

if TYPE_CHECKING:
    from lpm_nerfstudio.density.population import State
    from lpm_nerfstudio.plugin.pipeline import LpmPipeline


class Checkpoint(TypedDict):
    """Splatfacto's have only the first two entries."""

    step: int
    pipeline: dict[str, torch.Tensor]
    train_seconds: float
    optimizers: dict[str, dict[int, dict[str, torch.Tensor]]]
    strategy: State
    random: dict[str, torch.Tensor]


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


def read_checkpoint(path: Path, *, lazily: bool = False) -> Checkpoint:
    """One of ours or, without a `format_version`, one of Splatfacto's."""
    has_others = len(saved_steps(path.parent)) > 1
    remedy = "Remove it to use the checkpoint before it." if has_others else "Copy it again, or train again."
    checkpoint = cast(Checkpoint, read_tensors(path, remedy, lazily=lazily))
    if f"{GAUSSIANS}means" not in checkpoint.get("pipeline", ()):
        raise UserError(f"{path} holds no Gaussians. Give a checkpoint of splatfacto or of a splatfacto-lpm method.")
    return checkpoint


def write_checkpoint(folder: Path, run: Path, checkpoint: Checkpoint, *, keep_others: bool) -> None:
    """The others go only once this one is whole and on the disk."""
    write_tensors(checkpoint_path(folder, checkpoint["step"]), run, checkpoint)
    if not keep_others:
        for step in set(saved_steps(folder)) - {checkpoint["step"]}:
            with suppress(PermissionError):  # Windows keeps a file that is being read. The next save tries again.
                checkpoint_path(folder, step).unlink()


def random_state(device: torch.device) -> dict[str, torch.Tensor]:
    return {"cpu": torch.get_rng_state()} | (
        {"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {}
    )


def restore_random_state(state: dict[str, torch.Tensor], device: torch.device) -> None:
    torch.set_rng_state(state["cpu"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)


def training_state(pipeline: LpmPipeline, optimizers: Optimizers, step: int, train_seconds: float) -> Checkpoint:
    return {
        "step": step,
        "train_seconds": train_seconds,
        "pipeline": dict(pipeline.state_dict()),
        "optimizers": {name: optimizer.state_dict()["state"] for name, optimizer in optimizers.optimizers.items()},
        "strategy": pipeline.model.strategy_state,
        "random": random_state(pipeline.device),
    }


def restore_training_state(
    checkpoint: Checkpoint, pipeline: LpmPipeline, make_optimizers: Callable[[], Optimizers]
) -> Optimizers:
    """Loading replaces the parameters, so the optimisers that point to them are made here."""
    pipeline.load_exactly(checkpoint["pipeline"], checkpoint["step"])
    device, optimizers = pipeline.device, make_optimizers()
    for name, optimizer in optimizers.optimizers.items():
        if name in checkpoint["optimizers"]:  # Only the moments: the settings are the config's.
            # A parameter that is never stepped has an empty state, which torch 2.1 cannot load.
            moments = {index: state for index, state in checkpoint["optimizers"][name].items() if state}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
    pipeline.model.strategy_state.update(mapped_tensors(checkpoint["strategy"], lambda values: values.to(device)))
    restore_random_state(checkpoint["random"], device)
    return optimizers
