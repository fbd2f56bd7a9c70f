"""Photographs that EXIF turns for viewing. Some programs compute poses for the stored pixels, others for the turned."""

from dataclasses import replace

import numpy as np

from lpm_nerfstudio.capture.images import QUARTER_TURNS, Header, read_image, same_shape
from lpm_nerfstudio.capture.scene import Capture, Photograph

_CLOCKWISE = np.array([[0.0, -1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
_FEWEST_POINTS = 10
_MOST_POINTS = 20_000


def posed_as_stored(capture: Capture, headers: list[Header]) -> tuple[list[bool], list[str]]:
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


def turned_upright(photograph: Photograph, header: Header) -> Photograph:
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
