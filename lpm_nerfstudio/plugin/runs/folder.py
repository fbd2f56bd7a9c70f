"""A run takes its folder for itself, and never another run's."""

import itertools
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.plugin.runs import files
from lpm_nerfstudio.plugin.runs.cameras import store_cameras
from lpm_nerfstudio.plugin.runs.checkpoints import saved_steps
from lpm_nerfstudio.plugin.runs.endings import explained_endings


class RunFolder:
    """Creates and locks the folder that the config names. The system lifts the lock however the process ends."""

    def __init__(self, config: Any) -> None:
        self._config = config
        with explained_endings(config.get_base_dir()):
            self._new_parents = [parent for parent in config.get_base_dir().parents if not parent.exists()]
            self._is_new = _create(config)
            self.path: Path = config.get_base_dir()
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

    def write_cameras(self, datamanager: Any) -> None:
        store_cameras(self.path, datamanager)
        with files.replacing(self.path / files.FRAME, self.path) as staged:
            datamanager.train_dataparser_outputs.save_dataparser_transform(staged)

    @contextmanager
    def released_after(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._lock.release()

    @contextmanager
    def abandoned_on_failure(self) -> Iterator[None]:
        """Leaves nothing of a new run that could not start."""
        try:
            yield
        except BaseException:
            self._lock.release()
            if self._is_new:
                shutil.rmtree(self.path, ignore_errors=True)
                with suppress(OSError):  # Another run may have moved in.
                    for parent in self._new_parents:
                        parent.rmdir()
            raise


def _create(config: Any) -> bool:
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
