"""The files of a run's folder, and how they are written and read."""

import os
import pickle
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar, cast

import torch
import yaml
from nerfstudio.engine.trainer import TrainerConfig

from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.plugin.compat import load_tensors

CONFIG = "config.yml"
CAMERAS = "cameras.pt"
FRAME = "dataparser_transforms.json"
LOG = "train.log"
METRICS = "metrics.jsonl"
SUMMARY = "summary.json"

FORMAT_VERSION = 1
"""Of checkpoints and stored cameras. Raise it when an older version would misread them."""

Tree = TypeVar("Tree")
_STAGED = ".partial"
_DAMAGE = (zipfile.BadZipFile, zlib.error, pickle.UnpicklingError, OSError, RuntimeError, EOFError, ValueError)


@contextmanager
def replacing(path: Path, run: Path) -> Iterator[Path]:
    """Gives a file to write, which is synced to the disk and then becomes `path` in one move."""
    staged = run / _STAGED  # not beside the checkpoints, where nerfstudio takes every file for one
    try:
        yield staged
        with staged.open("r+b") as file:  # Windows syncs only what is open for writing.
            os.fsync(file.fileno())
        path.parent.mkdir(parents=True, exist_ok=True)
        _move(staged, path)
    finally:
        staged.unlink(missing_ok=True)


def _move(staged: Path, path: Path) -> None:
    """Windows refuses while either file is open elsewhere, as a new one briefly is in a virus scanner."""
    for pause in 0.1, 0.5, 2, 5:
        try:
            return os.replace(staged, path)
        except PermissionError:
            time.sleep(pause)
    os.replace(staged, path)


def write_text(run: Path, name: str, text: str) -> None:
    with replacing(run / name, run) as staged:
        staged.write_text(text, "utf8")


class _PortableDumper(yaml.Dumper):
    """Writes `Path` where YAML would write `PosixPath` or `WindowsPath`, which only one system can read."""

    def represent_data(self, data: object) -> yaml.Node:
        if isinstance(data, Path):
            self.alias_key = None
            return self.represent_sequence("tag:yaml.org,2002:python/object/apply:pathlib.Path", [data.as_posix()])
        return super().represent_data(data)


def write_settings(run: Path, settings: TrainerConfig) -> None:
    write_text(run, CONFIG, yaml.dump(settings, Dumper=_PortableDumper))


def read_settings(path: Path) -> TrainerConfig:
    try:
        settings = yaml.load(path.read_text("utf8"), yaml.Loader)  # as every nerfstudio command reads it
    except (yaml.YAMLError, OSError, ValueError):
        settings = None
    if not isinstance(settings, TrainerConfig) or not hasattr(settings, "vis"):  # the last entry of the file
        raise UserError(
            f"{path} is damaged, or names settings that are not installed here. Copy it again, or upgrade "
            "lpm-nerfstudio if a newer version wrote it."
        )
    return settings


def write_tensors(path: Path, run: Path, contents: Mapping[str, object]) -> None:
    assert is_plain(contents), "A file that cannot be read back must not replace one that can."
    with replacing(path, run) as staged:
        try:
            with staged.open("wb") as file:
                torch.save({"format_version": FORMAT_VERSION, **contents}, file)
        except RuntimeError as error:  # torch hides a failed write behind its own failure to finish the archive
            raise error.__context__ or error from None


def read_tensors(path: Path, remedy: str, *, lazily: bool = False) -> dict[str, object]:
    """Runs no code from the file. `remedy` is what to do if it is damaged. `lazily` leaves the values on the disk."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:  # torch does not compare the checksums that it writes
                raise ValueError("a checksum does not match")
        contents = load_tensors(path, "meta" if lazily else "cpu")
        if not isinstance(contents, dict):
            raise ValueError("it holds something else")
    except _DAMAGE as error:
        cause = "it holds more than tensors and numbers" if isinstance(error, pickle.UnpicklingError) else error
        raise UserError(f"{path} is damaged or unreadable ({cause}). {remedy}") from None
    if contents.get("format_version", 0) > FORMAT_VERSION:
        raise UserError(
            f"{path} has format {contents['format_version']}, from a newer lpm-nerfstudio; this one reads up to "
            f"{FORMAT_VERSION}. Upgrade lpm-nerfstudio."
        )
    return contents


def mapped(tree: Tree, change: Callable[[object], object]) -> Tree:
    """Nested dicts, lists and tuples, with `change` applied to everything else in them."""
    if isinstance(tree, dict):
        return cast(Tree, {key: mapped(value, change) for key, value in tree.items()})
    if isinstance(tree, list | tuple):
        return type(tree)(mapped(value, change) for value in tree)
    return cast(Tree, change(tree))


def is_plain(tree: object) -> bool:
    """Whether `weights_only` can load it."""
    leaves: list[object] = []
    mapped(tree, leaves.append)
    return all(torch.is_tensor(leaf) or type(leaf) in (str, int, float, bool, type(None)) for leaf in leaves)


def mapped_tensors(tree: Tree, change: Callable[[torch.Tensor], object]) -> Tree:
    return mapped(tree, lambda value: change(value) if isinstance(value, torch.Tensor) else value)
