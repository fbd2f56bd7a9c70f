"""Writes the output of a command whole, or leaves the earlier file as it was."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from lpm_nerfstudio.errors import UserError


@contextmanager
def output_file(path: Path) -> Iterator[IO[bytes]]:
    """Enter it before the slow work, so that an unwritable path is reported at once.

    The file has no name until the work is done, so a command that is killed leaves nothing behind.
    """
    partial = path.parent / f".{path.name}.partial"
    try:
        if path.is_dir():
            raise UserError(f"{path} is a folder. Give --output-path the name of a file.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryFile(dir=path.parent) as file:
            yield file
            file.seek(0)
            with partial.open("wb") as copy:
                shutil.copyfileobj(file, copy)
                copy.flush()
                os.fsync(copy.fileno())
        partial.replace(path)
    except OSError as error:
        raise UserError(
            f"Cannot write {path} ({error.strerror or error}). Free some space, or choose another --output-path."
        ) from None
    finally:
        with suppress(OSError):
            partial.unlink()
