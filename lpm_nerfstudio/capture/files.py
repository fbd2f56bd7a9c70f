"""Finds the files that a capture means, however their names were spelt and wherever it was made."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath

from lpm_nerfstudio.capture.images import IMAGE_SUFFIXES, UNREADABLE_SUFFIXES, VIDEO_SUFFIXES, read_header

REDUCED_IMAGES = re.compile(r"images_[0-9]+")
IMAGES_FOLDER = re.compile(r"images(_[0-9]+)?|image|input|rgb|ims|_geometry", re.IGNORECASE)
NOT_PHOTOGRAPHS = re.compile(
    r"[_@#!]?(masks?|depths?|normals?)(_\d+)?|thumbnails|outputs|__MACOSX|@eaDir", re.IGNORECASE
)
NOT_A_NUMBER = re.compile(r"[-+]?(?:\d\.#\w+|\bnan\w*(?:\(\w*\))?|\binf\w*)", re.IGNORECASE)
"""NaN and infinity as C, Python, JavaScript and Microsoft's compilers print them."""
_MASKS_FOLDER = re.compile(r"[._@#!]?masks?(_[0-9]+)?", re.IGNORECASE)
_MASK_MARKS = tuple(f"{separator}mask" for separator in "._-@#!")
"""RealityScan, OpenMVS and Metashape put one after the photograph's name."""


def visible(folder: Path) -> list[Path]:
    """What a folder holds, by name, without hidden files. Nothing if it is no folder."""
    return sorted(path for path in folder.iterdir() if not path.name.startswith(".")) if folder.is_dir() else []


def is_media(path: Path) -> bool:
    return any(path.suffix.lower() in kind for kind in (IMAGE_SUFFIXES, VIDEO_SUFFIXES, UNREADABLE_SUFFIXES))


def photographs_in(folder: Path) -> Iterator[Path]:
    return (path for path in files_in(folder) if path.suffix.lower() in IMAGE_SUFFIXES)


def files_in(
    folder: Path, subfolders: bool = True, passed_over: list[Path] | None = None, above: tuple[Path, ...] = ()
) -> Iterator[Path]:
    """Without masks. Folders of depth maps, reduced copies and the like are added to `passed_over` instead."""
    paths = visible(folder)
    names = {_plain(name) for path in paths for name in (path.name, path.stem)}
    for path in paths:
        if not path.is_dir():
            stem = _plain(path.stem)
            if not stem.endswith(".mask") and not (stem.endswith(_MASK_MARKS) and stem[: -len("_mask")] in names):
                yield path
        elif NOT_PHOTOGRAPHS.fullmatch(path.name) or (subfolders and _is_reduced_copy(path)):
            if passed_over is not None and not _MASKS_FOLDER.fullmatch(path.name):
                passed_over.append(path)
        elif subfolders and path.resolve() not in above:  # a link may lead back up
            yield from files_in(path, True, passed_over, (*above, folder.resolve()))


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
        self._mask_folders: dict[tuple[Path, Path], list[tuple[Path, Path]]] = {}

    def listed(self, folder: Path, name: str) -> Path | None:
        """The file that a list of cameras in `folder` calls `name`."""
        parts = PurePosixPath(with_slashes(name)).parts
        if PureWindowsPath(name).anchor:
            # It may be a path on another machine, of which only the end still holds.
            tails = (self._follow(folder, parts[start:]) for start in range(1, len(parts)))
            return next(filter(None, tails), Path(name) if os.path.isfile(name) else None)
        return self._follow(folder, parts)

    def reduced_copy(self, image: Path, factor: int) -> Path | None:
        """The same name in a folder such as `images_4`, beside that of the images."""
        for folder in image.parents[:3]:
            if folder.name.lower() == "images" or REDUCED_IMAGES.fullmatch(folder.name):
                return self._follow(folder.parent, (f"images_{factor}", *image.relative_to(folder).parts))
        return None

    def mask(self, image: Path, project: Path) -> Path | None:
        """In a folder of masks under the photograph's name, or beside it with a mark. Else `mask.png`, for all."""
        plain = [image.name, image.stem]
        marked = [name + mark for name in plain for mark in _MASK_MARKS]
        folders = self.mask_folders(image.parent, project)
        places = [(root / within, plain + marked) for root, within in folders]
        for folder, names in (*places, (image.parent, marked), *((root, ["mask"]) for root, _ in folders)):
            for found in filter(None, (self._listing(folder).get(_plain(name)) for name in names)):
                if found.suffix.lower() in IMAGE_SUFFIXES:
                    return found
        return None

    def mask_folders(self, folder: Path, project: Path) -> list[tuple[Path, Path]]:
        """For the photographs of one folder: each folder of masks that there is, and where in it theirs would be."""
        if (folder, project) not in self._mask_folders:
            trees = [above for above in (folder, *folder.parents[:2]) if IMAGES_FOLDER.fullmatch(above.name)]
            places = [(tree.parent, folder.relative_to(tree)) for tree in trees[:1]]
            places += [(project, folder.relative_to(project) if folder.is_relative_to(project) else Path())]
            self._mask_folders[folder, project] = [
                (root, within)
                for place, within in dict.fromkeys([*places, (folder, Path())])
                for root in (*self._listing(place).values(), place / ".mask")  # RealityScan's, and hidden
                if _MASKS_FOLDER.fullmatch(root.name) and root.is_dir()
            ]
        return self._mask_folders[folder, project]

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
