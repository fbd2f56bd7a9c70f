"""Decides when a run is saved, and never saves a ruined one over a good checkpoint."""

import time
from typing import Any

from nerfstudio.engine.optimizers import Optimizers
from nerfstudio.utils.misc import step_check

from lpm_nerfstudio.plugin.runs import vitals
from lpm_nerfstudio.plugin.runs.checkpoints import write_checkpoint
from lpm_nerfstudio.plugin.runs.state import training_state
from lpm_nerfstudio.shell import command_line

MOST_UNSAVED_SECONDS = 600


class Saver:
    def __init__(self, config: Any) -> None:
        self._config, self._saved_at = config, time.monotonic()
        self._saved_step: int | None = None
        self._removed_when_saved = 0

    def resume_from(self, step: int, model: Any) -> None:
        """A branch has yet to save that step in its own folder."""
        self._saved_step = step if self._config.is_in_place else None
        self._removed_when_saved = vitals.removed_non_finite(model)

    def is_due(self, step: int) -> bool:
        """Steps can be slow, so time counts too. Not where every checkpoint is kept, and extra ones would pile up."""
        is_late = time.monotonic() - self._saved_at > MOST_UNSAVED_SECONDS
        return step_check(step, self._config.steps_per_save) or (is_late and self._config.save_only_latest_checkpoint)

    def save(self, step: int, train_seconds: float, pipeline: Any, optimizers: Optimizers) -> None:
        if step == self._saved_step:
            return
        vitals.require_sound_scene(pipeline, step, self._removed_when_saved)
        write_checkpoint(
            self._config.get_checkpoint_dir(),
            self._config.get_base_dir(),
            {"step": step, "train_seconds": train_seconds} | training_state(pipeline, optimizers),
            keep_others=not self._config.save_only_latest_checkpoint,
        )
        self._saved_step, self._saved_at = step, time.monotonic()
        self._removed_when_saved = vitals.removed_non_finite(pipeline.model)

    def how_to_resume(self) -> str:
        if self._saved_step is None:
            return ""
        command = command_line(["ns-train", self._config.method_name, "--load-dir", str(self._config.get_base_dir())])
        if self._config.machine.num_machines > 1:
            command += ", with the --machine flags that each machine had"
        return f"The checkpoint of step {self._saved_step:,} is safe. To resume: {command}"
