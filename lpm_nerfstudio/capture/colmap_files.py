"""Reads the files of a COLMAP model, as https://colmap.github.io/format.html describes them.

pycolmap cannot be given just any model. It allocates without end on a binary file that is cut short, ends a name at its
first space, and rejects the whole model for one NaN or one track that names a missing image.
"""

import re
import struct
from array import array
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np
import pycolmap

from lpm_nerfstudio.capture.checks import check_most_images
from lpm_nerfstudio.capture.files import NOT_A_NUMBER
from lpm_nerfstudio.capture.lens import Lens
from lpm_nerfstudio.capture.point_cloud import numeric_lines
from lpm_nerfstudio.errors import UserError

Part = TypeVar("Part")
_KEYPOINT: np.dtype = np.dtype([("xy", "<f8", 2), ("point_id", "<i8")])
_POINT = np.dtype([("id", "<i8"), ("xyz", "<f8", 3), ("rgb", "u1", 3)])
_REMEDY = "Copy the model again from its source, or export it again."


@dataclass(frozen=True)
class ModelImage:
    name: str
    camera_id: int
    pose: tuple[float, ...]
    """World to camera: a quaternion (w, x, y, z), then a translation."""
    keypoints: np.ndarray
    """The `xy` and `point_id` of those that are observations of a point."""


@dataclass(frozen=True)
class Model:
    lenses: dict[int, Lens]
    images: list[ModelImage]
    points: np.ndarray
    """The `id`, `xyz` and `rgb` of each, in order of id. Their tracks are not read, as the images repeat them."""


def is_model(folder: Path) -> bool:
    return any(
        (folder / f"{part}{suffix}").is_file() for part in ("cameras", "points3D") for suffix in (".bin", ".txt")
    )


def load_model(folder: Path) -> Model:
    parts = ("cameras", "images", "points3D")
    suffix = max(".bin", ".txt", key=lambda suffix: sum((folder / f"{part}{suffix}").is_file() for part in parts))
    cameras_file, images_file, points_file = (folder / f"{part}{suffix}" for part in parts)
    lenses = _read(cameras_file, _binary_cameras, _text_cameras)
    images = _read(images_file, _binary_images, _text_images)
    check_most_images(folder, len(images))
    has_observations = any(len(image.keypoints) for image in images)
    if not points_file.exists() and (not has_observations or any(folder.glob("*.ply"))):
        return Model(lenses, images, np.zeros(0, _POINT))  # as from a phone or a scanner
    points = _read(points_file, _binary_points, _text_points)
    _check_points(points_file, points, images)
    return Model(lenses, images, points[points["id"].argsort(kind="stable")])


def _read(path: Path, from_binary: Callable[[bytes], tuple[Part, int]], from_text: Callable[[Path], Part]) -> Part:
    try:
        if path.suffix == ".txt":
            return from_text(path)
        content = path.read_bytes()
        part, end = from_binary(content)
        if end != len(content):
            raise ValueError("its records do not end where it does")
        return part
    except OSError as error:
        raise UserError(f"Cannot read {path} ({error.strerror}). {_REMEDY}") from None
    except (struct.error, ValueError, IndexError, OverflowError, RuntimeError) as error:
        raise UserError(f"{path} is cut short or damaged ({str(error).strip()}). {_REMEDY}") from None


def _count_at(content: bytes, offset: int) -> int:
    return struct.unpack_from("<Q", content, offset)[0]


def _binary_cameras(content: bytes) -> tuple[dict[int, Lens], int]:
    lenses, at = {}, 8
    for _ in range(_count_at(content, 0)):
        camera_id, model_id, width, height = struct.unpack_from("<IiQQ", content, at)
        blank = pycolmap.Camera.create_from_model_id(0, pycolmap.CameraModelId(model_id), 1, 1, 1)
        params = struct.unpack_from(f"<{len(blank.params)}d", content, at + 24)
        lenses[camera_id] = Lens(blank.model_name, width, height, params)
        at += 24 + 8 * len(params)
    return lenses, at


def _binary_images(content: bytes) -> tuple[list[ModelImage], int]:
    images, at = [], 8
    for _ in range(_count_at(content, 0)):
        *pose, camera_id = struct.unpack_from("<4x7dI", content, at)
        end_of_name = content.index(0, at + 64)
        keypoints = np.frombuffer(content, _KEYPOINT, _count_at(content, end_of_name + 1), end_of_name + 9)
        name = content[at + 64 : end_of_name].decode()
        images.append(ModelImage(name, camera_id, tuple(pose), keypoints[keypoints["point_id"] >= 0]))
        at = end_of_name + 9 + keypoints.nbytes
    return images, at


def _binary_points(content: bytes) -> tuple[np.ndarray, int]:
    starts, at, track_length = array("q"), 8, struct.Struct("<43xQ").unpack_from
    for _ in range(_count_at(content, 0)):
        starts.append(at)
        at += 51 + 8 * track_length(content, at)[0]
    at_every_byte: np.ndarray = np.ndarray(max(0, len(content) - _POINT.itemsize + 1), _POINT, content, strides=(1,))
    return at_every_byte[np.asarray(starts)], at


def _text_lines(path: Path) -> list[str]:
    return [line.strip() for line in path.read_text("utf-8-sig").split("\n") if not line.lstrip().startswith("#")]


def _numbers(text: str) -> list[float]:
    return [float(word) for word in (NOT_A_NUMBER.sub("nan", text) if "#" in text or "(" in text else text).split()]


def _text_cameras(path: Path) -> dict[int, Lens]:
    lenses = {}
    for line in filter(None, _text_lines(path)):
        camera_id, model, rest = line.split(maxsplit=2)
        width, height, *params = _numbers(rest)
        if len(params) != len(pycolmap.Camera.create_from_model_name(0, model, 1, 1, 1).params):
            raise ValueError(f"camera {camera_id} has {len(params)} parameters")
        width, height = np.nan_to_num([width, height], posinf=0, neginf=0)
        lenses[int(camera_id)] = Lens(model, int(width), int(height), tuple(params))
    _check_whole(path, len(lenses))
    return lenses


def _text_images(path: Path) -> list[ModelImage]:
    """Lines are told apart by their shape, since exporters and editors drop or add empty ones."""
    images: list[ModelImage] = []
    for line in filter(None, _text_lines(path)):
        words = line.split()
        if images and len(words) % 3 == 0 and re.fullmatch(r"[-+.\de]+", words[-1]):
            rows = np.reshape(_numbers(line), (-1, 3))
            rows = rows[(rows[:, 2] >= 0) & (rows[:, 2] < 2**63)]
            keypoints = np.zeros(len(rows), _KEYPOINT)
            keypoints["xy"], keypoints["point_id"] = rows[:, :2], rows[:, 2]
            images[-1] = replace(images[-1], keypoints=keypoints)
        elif len(words) >= 10 and words[0].isdigit():
            pose, name = tuple(_numbers(" ".join(words[1:8]))), line.split(maxsplit=9)[9]
            images.append(ModelImage(name, int(words[8]), pose, np.zeros(0, _KEYPOINT)))
        else:
            raise ValueError(f"a line that starts with {line[:30]!r} is neither an image nor its keypoints")
    _check_whole(path, len(images))
    return images


def _text_points(path: Path) -> np.ndarray:
    with path.open(encoding="utf-8-sig") as file:
        is_empty = next(numeric_lines(file), None) is None
        file.seek(0)
        rows = np.zeros((0, 7)) if is_empty else np.loadtxt(numeric_lines(file), usecols=range(7), ndmin=2)
    _check_whole(path, len(rows))
    points = np.zeros(len(rows), _POINT)
    points["id"], points["xyz"], points["rgb"] = rows[:, 0], rows[:, 1:4], np.nan_to_num(rows[:, 4:]).clip(0, 255)
    return points


def _check_points(path: Path, points: np.ndarray, images: list[ModelImage]) -> None:
    """A few points may have been deleted by hand, but not many that the header counts and the images observe."""
    if 0 < len(points) < 0.95 * _stated_count(path):
        observed = np.concatenate([points["id"], *(image.keypoints["point_id"] for image in images)])
        if not np.isin(observed, points["id"]).all():
            raise UserError(
                f"{path} is cut short: it has {len(points):,} of {_stated_count(path):,} points. {_REMEDY} If you "
                'removed the others on purpose, delete its line "# Number of points".'
            )


def _check_whole(path: Path, count: int) -> None:
    """Text that is cut short may still parse. People also delete records by hand, but as whole lines."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 1))
        if count < _stated_count(path) and file.read() != b"\n":
            raise ValueError(f"it has {count} of {_stated_count(path)} records, and ends within a line")


def _stated_count(path: Path) -> int:
    with path.open("rb") as file:
        return int(stated[1]) if (stated := re.search(rb"# Number of \w+: (\d+)", file.read(1000))) else 0
