"""Finds the files that a capture means, however their names were spelt and wherever it was made."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath

from lpm_nerfstudio.capture.images import IMAGE_SUFFIXES, read_header

REDUCED_IMAGES = re.compile(r"images_[0-9]+")
_NOT_PHOTOGRAPHS = re.compile(r"(masks?|depths?|normals?)(_\d+)?|thumbnails|outputs|__MACOSX|@eaDir", re.IGNORECASE)


def visible(folder: Path) -> list[Path]:
    """What a folder holds, by name, without hidden files. Nothing if it is no folder."""
    return sorted(path for path in folder.iterdir() if not path.name.startswith(".")) if folder.is_dir() else []


def photographs_in(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Those in subfolders too, but not masks, depth maps, or reduced copies of a folder that is there itself."""
    for path in visible(folder):
        if not path.is_dir():
            if path.suffix.lower() in IMAGE_SUFFIXES:
                yield path
        elif _is_reduced_copy(path):
            continue
        elif not _NOT_PHOTOGRAPHS.fullmatch(path.name) and path.resolve() not in above:  # a link may lead back up
            yield from photographs_in(path, (*above, folder.resolve()))


def _is_reduced_copy(folder: Path) -> bool:
    """Batches of different photographs get such names too, so a larger twin has to show it."""
    if not REDUCED_IMAGES.fullmatch(folder.name):
        return False
    originals, finder = largest_images(folder.parent), Finder()
    for path in photographs_in(folder):
        if twin := finder.listed(originals, path.relative_to(folder).as_posix()):
            return max(read_header(twin).size) > max(read_header(path).size)
    return False


def largest_images(project: Path) -> Path:
    """`images`, or if only its reduced copies were downloaded, the largest of them."""
    folders = [project / f"images{suffix}" for suffix in ("", "_2", "_4", "_8", "_16")]
    return next((folder for folder in folders if folder.is_dir()), folders[0])


def with_slashes(listed: str) -> str:
    return PureWindowsPath(listed).as_posix()


def _plain(name: str) -> str:
    """Windows and macOS ignore letter case, and macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name).casefold()


def _without_dots(path: Path) -> Path:
    """Links are kept, unless a `..` climbs out of one."""
    plain = Path(os.path.normpath(path))
    return plain if plain == path or plain.resolve() == path.resolve() else path.resolve()


class Finder:
    """Reads each folder once."""

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str, Path]] = {}

    def listed(self, folder: Path, name: str) -> Path | None:
        """The file that a list of cameras in `folder` calls `name`."""
        parts = PurePosixPath(with_slashes(name)).parts
        if PureWindowsPath(name).anchor:
            # It may be a path on another machine, of which only the end still holds.
            tails = (self._follow(folder, parts[start:]) for start in range(1, len(parts)))
            return next(filter(None, tails), Path(name) if os.path.isfile(name) else None)
        return self._follow(folder, parts)

    def reduced_copy(self, image: Path, factor: int) -> Path | None:
        return self._counterpart(image, f"images_{factor}")

    def mask(self, image: Path, project: Path) -> Path | None:
        """In `masks`, under the photograph's name with any suffix, or with .png added as COLMAP has it."""
        within = image.relative_to(project).parts if image.is_relative_to(project) else (image.name,)
        return self._counterpart(image, "masks") or self._follow(project, ("masks", *within))

    def _counterpart(self, image: Path, folder_name: str) -> Path | None:
        """The same name in a folder beside that of the images."""
        for folder in image.parents[:3]:
            if folder.name.lower() == "images" or REDUCED_IMAGES.fullmatch(folder.name):
                return self._follow(folder.parent, (folder_name, *image.relative_to(folder).parts))
        return None

    def _follow(self, folder: Path, parts: tuple[str, ...]) -> Path | None:
        if os.path.isfile(exact := folder.joinpath(*parts)):
            return _without_dots(exact)
        if not parts:
            return None
        for part in parts[:-1]:
            fallback = largest_images(folder) if part == "images" else folder / part
            folder = self._listing(folder).get(_plain(part), fallback)
        listing, name = self._listing(folder), _plain(parts[-1])
        stem, suffix = os.path.splitext(name)
        found = listing.get(name) or (listing.get(stem) if suffix in IMAGE_SUFFIXES else None)
        return _without_dots(found) if found and found.is_file() else None

    def _listing(self, folder: Path) -> dict[str, Path]:
        """Images are also there without their suffix, which Blender's sets leave out and converters change."""
        if folder not in self._listings:
            paths = visible(folder)
            stems = {_plain(path.stem): path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES}
            self._listings[folder] = stems | {_plain(path.name): path for path in paths}
        return self._listings[folder]


def file_digest(path: Path) -> str:
    """Cache keys follow what files hold, so that they survive a move and never outlive an edit."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def key_of(*inputs: object) -> str:
    return hashlib.sha256(ascii(inputs).encode()).hexdigest()
