"""The contents of a capture's files, so that a resumed run notices what has changed."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from lpm_nerfstudio.capture.files import file_digest, is_media, visible
from lpm_nerfstudio.capture.images import IMAGE_SUFFIXES
from lpm_nerfstudio.capture.progress import in_parallel
from lpm_nerfstudio.plugin.runs.files import CONFIG

_POSES = re.compile(r"(cameras|images|frames|rigs)\.(bin|txt)|transforms.*\.json|.*_meta\.json|poses_bounds\.npy")
_DEPTH = 4


def digest_of(path: Path) -> str:
    """Reads a file once in a process, unless it changes."""
    status = path.stat()
    return _digest(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@cache
def _digest(path: Path, *_: int) -> str:
    return file_digest(path)


def inventory(capture: Path, used: Iterable[Path]) -> dict[Path, str]:
    """The digests of the photographs and masks that are `used`, and of the files that a new run might read."""
    used = {path for path in used if path.is_file()}
    root = capture.parent if capture.suffix.lower() == ".json" else capture
    paths = {*_files_in(root), *([capture] if capture.is_file() else [])}
    if _has_poses(paths):  # Such a capture often has its images at several sizes, and depth maps.
        folders = {path.parent for path in used}
        images = {path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES and folders.isdisjoint(path.parents)}
        paths -= {path for path in images if "mask" not in str(path.relative_to(root)).lower()}
    ordered = sorted(paths | used)
    return dict(zip(ordered, in_parallel(digest_of, ordered, "Noting the capture's files"), strict=True))


def _files_in(folder: Path, depth: int = _DEPTH) -> Iterator[Path]:
    for path in visible(folder):
        if path.is_dir():
            if depth and not (path / CONFIG).exists():  # Runs may be kept inside their capture.
                yield from _files_in(path, depth - 1)
        elif path.is_file() and (is_media(path) or _POSES.fullmatch(path.name)):
            yield path


def _has_poses(paths: Iterable[Path]) -> bool:
    return any(path.suffix == ".json" or _POSES.fullmatch(path.name) for path in paths)


@dataclass(frozen=True)
class Changes:
    """How a capture differs from the one that a run was trained on."""

    changed: list[Path]
    added: list[Path]
    has_poses: bool
    is_exact: bool
    """False for a run that kept no list of its capture's files, where `added` is all that it did not train on."""
    digests: dict[Path, str]
    """Of the run's files, by where they were."""
    places: dict[Path, Path]
    """Where those of the run's files now are that the capture has unchanged, under any name."""

    def __bool__(self) -> bool:
        return bool(self.changed or self.added)


def compare(digests: dict[Path, str], moved: dict[Path, Path], capture: Path, used: Iterable[Path]) -> Changes:
    """`moved` says where each of the run's files would be in `capture`, were that the same one, as do the `used`."""
    now = inventory(capture, used)
    expected, by_digest = {moved[path]: digest for path, digest in digests.items()}, {d: p for p, d in now.items()}
    unmoved = {path: moved[path] for path, digest in digests.items() if now.get(moved[path]) == digest}
    return Changes(
        changed=[path for path, digest in now.items() if expected.get(path, digest) != digest],
        added=[path for path in now if path not in expected],
        has_poses=_has_poses(now),
        is_exact=True,
        digests=digests,
        places={path: by_digest[digest] for path, digest in digests.items() if digest in by_digest} | unmoved,
    )
