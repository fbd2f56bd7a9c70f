"""A run's folder: one process holds it, and it never overwrites another run's."""

import itertools
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from filelock import FileLock, Timeout
from nerfstudio.utils.misc import step_check

from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.plugin.datamanager import LpmDatamanager
from lpm_nerfstudio.plugin.run_config import LpmTrainerConfig
from lpm_nerfstudio.plugin.runs import files
from lpm_nerfstudio.plugin.runs.cameras import store_cameras
from lpm_nerfstudio.plugin.runs.checkpoints import Checkpoint, saved_steps, write_checkpoint
from lpm_nerfstudio.plugin.runs.console import explained_endings, logged_to
from lpm_nerfstudio.shell import command_line

MOST_UNSAVED_SECONDS = 600


class RunFolder:
    """Creates and locks the folder that the config names. The system lifts the lock however the process ends."""

    def __init__(self, config: LpmTrainerConfig) -> None:
        self._config, self._saved_at = config, time.monotonic()
        self.saved_step: int | None = None
        with explained_endings(config.get_base_dir()):
            self._new_parents = [parent for parent in config.get_base_dir().parents if not parent.exists()]
            self._is_new = _create(config)
            self.path = config.get_base_dir()
            self._lock = FileLock(self.path / ".lock")
            self._take()

    def _take(self) -> None:
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise UserError(
                f"Another process is training in {self.path}. Stop it first, or choose another --output-dir."
            ) from None
        if not self._config.is_in_place and saved_steps(self._config.get_checkpoint_dir()):
            self._lock.release()
            raise UserError(
                f"{self.path} already holds a run, which this one would overwrite. Choose another --timestamp or "
                "--output-dir, or resume that run by giving only its folder, as --load-dir."
            )

    def write_config(self) -> None:
        files.write_settings(self.path, self._config)

    def write_cameras(self, datamanager: LpmDatamanager) -> None:
        store_cameras(self.path, datamanager)
        with files.replacing(self.path / files.FRAME, self.path) as staged:
            datamanager.train_dataparser_outputs.save_dataparser_transform(staged)

    def is_checkpoint_due(self, step: int) -> bool:
        """By the step or, since steps can be slow, by the clock. Not by the clock if every checkpoint is kept."""
        is_late = time.monotonic() - self._saved_at > MOST_UNSAVED_SECONDS
        return step_check(step, self._config.steps_per_save) or (is_late and self._config.save_only_latest_checkpoint)

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        keep_others = not self._config.save_only_latest_checkpoint
        write_checkpoint(self._config.get_checkpoint_dir(), self.path, checkpoint, keep_others=keep_others)
        self.saved_step, self._saved_at = checkpoint["step"], time.monotonic()

    def how_to_resume(self) -> str:
        if self.saved_step is None:
            return ""
        command = command_line(["ns-train", self._config.method_name, "--load-dir", self.path])
        if self._config.machine.num_machines > 1:
            command += ", with the --machine flags that each machine had"
        return f"The checkpoint of step {self.saved_step:,} is safe. To resume: {command}"

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Logs the set-up, and leaves nothing of a new run that could not start."""
        try:
            with logged_to(self.path / files.LOG), explained_endings(self.path, self.how_to_resume):
                yield
        except BaseException:
            self._lock.release()
            if self._is_new:
                shutil.rmtree(self.path, ignore_errors=True)
                with suppress(OSError):  # Another run may have moved in.
                    for parent in self._new_parents:
                        parent.rmdir()
            raise

    @contextmanager
    def training(self) -> Iterator[None]:
        """Logs the training, and then lets go of the folder."""
        try:
            with logged_to(self.path / files.LOG), explained_endings(self.path, self.how_to_resume):
                yield
        finally:
            self._lock.release()


def _create(config: LpmTrainerConfig) -> bool:
    """Whether the folder is new. Runs that start within one second get a timestamp each."""
    first_choice, attempts = config.timestamp, itertools.count(2)
    config.get_base_dir().parent.mkdir(parents=True, exist_ok=True)
    while True:
        try:
            config.get_base_dir().mkdir()
            return True
        except FileExistsError:
            if config.is_in_place or not config.has_automatic_timestamp:
                return False
            config.timestamp = f"{first_choice}-{next(attempts)}"
