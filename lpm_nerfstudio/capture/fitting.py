"""Fits a capture's cameras to its files, which may have been turned or resized since the poses were computed.

Some programs compute poses for the stored pixels, others for the picture as EXIF turns it.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from lpm_nerfstudio.capture.files import REDUCED_IMAGES, Finder, visible
from lpm_nerfstudio.capture.images import QUARTER_TURNS, Header, read_header, read_image, same_shape, size_contradiction
from lpm_nerfstudio.capture.mask_checks import check_masks_match
from lpm_nerfstudio.capture.masks import mask_turns
from lpm_nerfstudio.capture.scene import Capture, Photograph, note
from lpm_nerfstudio.capture.sources import automatic_reduction

_CLOCKWISE = np.array([[0.0, -1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
_FEWEST_POINTS = 10
_MOST_POINTS = 20_000


def fitted(capture: Capture, project: Path, downscale_factor: int | None, finder: Finder) -> Capture:
    """Each lens gets the size of its file, and each photograph its mask."""
    masked = [replace(each, mask=each.mask or finder.mask(each.path, project)) for each in capture.photographs]
    capture = replace(capture, photographs=[_smallest(each, downscale_factor, finder) for each in masked])
    headers = [read_header(photograph.path) for photograph in capture.photographs]
    photographs, resized = [], []
    stored, guessed = _posed_as_stored(capture, headers)
    for photograph, header, as_stored in zip(capture.photographs, headers, stored, strict=True):
        photograph = _turned_upright(photograph, header) if as_stored else photograph
        size = header.size if photograph.upright else header.stored_size
        if not same_shape(size, photograph.lens.size):
            raise size_contradiction(photograph.path, size, photograph.lens.size)
        if size != photograph.lens.size:
            photograph = _resized(photograph, size)
            resized += [photograph.name] * (photograph.reduced_by == 1)
        turns = mask_turns(photograph.mask, header, as_stored) if photograph.mask and photograph.upright else 0
        photographs.append(replace(photograph, mask_turns=turns))
    notes = capture.notes + note("Taken to have been resized since their poses were computed", resized)
    notes += note("Taken to be posed as they are stored, and not as EXIF turns them", guessed)
    if not any(photograph.mask for photograph in photographs):
        check_masks_match([photograph.path for photograph in photographs], project, finder)
        others = [path.name for path in visible(project) if "mask" in path.name.lower() and visible(path)]
        notes += note("Not read as masks. To use a folder, name it masks, with white for what is kept", others)
    return replace(capture, photographs=photographs, notes=notes)


def _smallest(photograph: Photograph, downscale_factor: int | None, finder: Finder) -> Photograph:
    """A ready-made reduced copy is quicker to read, and is what published scores were measured on."""
    factor = downscale_factor or automatic_reduction(photograph.lens)
    copy = finder.reduced_copy(photograph.path, factor) if factor > 1 else None
    return replace(photograph, path=copy or photograph.path)


def _resized(photograph: Photograph, size: tuple[int, int]) -> Photograph:
    is_copy = any(REDUCED_IMAGES.fullmatch(folder.name) for folder in photograph.path.parents[:3])
    reduced_by = max(1, round(photograph.lens.width / size[0])) if is_copy else 1
    return replace(photograph, lens=photograph.lens.resized(*size), reduced_by=reduced_by)


def _posed_as_stored(capture: Capture, headers: list[Header]) -> tuple[list[bool], list[str]]:
    """Whether each photograph's camera is that of its stored pixels, and the names of those for which it is a guess.

    Its shape tells, unless it is square or upside down. Then the points' colours do, or else the other photographs.
    """
    by_shape = [_by_shape(photograph, header) for photograph, header in zip(capture.photographs, headers, strict=True)]
    usual = False not in by_shape  # COLMAP and nerfstudio both ignore EXIF.
    answers, guessed = [], []
    for photograph, header, answer in zip(capture.photographs, headers, by_shape, strict=True):
        if answer is None and header.orientation != 1:
            answer = _by_colours(capture, photograph, header)
            guessed += [photograph.name] * (answer is None and usual and True not in by_shape)
        answers.append(usual if answer is None else answer)
    return answers, guessed


def _by_shape(photograph: Photograph, header: Header) -> bool | None:
    stored, upright = (same_shape(size, photograph.lens.size) for size in (header.stored_size, header.size))
    return None if stored == upright else stored


def _by_colours(capture: Capture, photograph: Photograph, header: Header) -> bool | None:
    every_few = np.arange(0, len(capture.points), len(capture.points) // _MOST_POINTS + 1)
    rows = photograph.point_ids if len(photograph.point_ids) else every_few
    if len(rows) < _FEWEST_POINTS or header.orientation not in QUARTER_TURNS:
        return None
    pose, lens = photograph.camera_to_world, photograph.lens
    fractions = lens.camera.img_from_cam((capture.points[rows] - pose[:3, 3]) @ pose[:3, :3]) / lens.size
    inside = ((fractions >= 0) & (fractions < 1)).all(1)
    colours = capture.colours[rows[inside]].astype(float)
    if len(colours) < _FEWEST_POINTS or not colours.std(0).any():
        return None

    def mismatch(pixels: np.ndarray) -> float:
        x, y = (fractions[inside] * pixels.shape[1::-1]).astype(int).T
        return float(np.abs(pixels[y, x, :3] - colours).mean())

    upright = np.asarray(read_image(photograph.path))
    return mismatch(np.rot90(upright, QUARTER_TURNS[header.orientation])) < mismatch(upright)


def _turned_upright(photograph: Photograph, header: Header) -> Photograph:
    """From the camera of the stored pixels to that of the picture as it is viewed, so that up is up."""
    if header.orientation == 1:
        return photograph
    if header.orientation not in QUARTER_TURNS or not photograph.lens.can_turn:
        return replace(photograph, upright=False)  # No camera sees a mirror image.
    for _ in range(QUARTER_TURNS[header.orientation]):
        photograph = replace(
            photograph,
            lens=photograph.lens.turned(),
            camera_to_world=photograph.camera_to_world @ _CLOCKWISE.T,
            rays=photograph.rays @ _CLOCKWISE[:3, :3].T,
        )
    return photograph
