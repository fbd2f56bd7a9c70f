"""Loads a COLMAP model through pycolmap, which cannot be given just any file.

On a binary file that is cut short it returns nonsense, or allocates without end. In a text file it rejects a byte-order
mark, and ends a name at its first space.
"""

import math
import re
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote, unquote

import pycolmap

from lpm_nerfstudio.capture.checks import check_most_images, not_finite_pose
from lpm_nerfstudio.errors import UserError

_PARTS = ("cameras", "images", "points3D")
"""Newer models also have rigs and frames, whose poses `images` repeats."""
_REMEDY = "Copy the model again from its source, or export it again."


def is_model(folder: Path) -> bool:
    return any(
        (folder / f"{part}{suffix}").is_file() for part in ("cameras", "points3D") for suffix in (".bin", ".txt")
    )


def load_model(folder: Path) -> pycolmap.Reconstruction:
    suffix = max(".bin", ".txt", key=lambda suffix: sum((folder / f"{part}{suffix}").is_file() for part in _PARTS))
    with tempfile.TemporaryDirectory() as vetted:
        for path in (folder / f"{part}{suffix}" for part in _PARTS):
            with _blaming(path):
                Path(vetted, path.name).write_bytes(_whole_binary(path) if suffix == ".bin" else _plain_text(path))
        with _blaming(folder):
            model = pycolmap.Reconstruction(vetted)
            for image in model.images.values():
                image.name = unquote(image.name) if suffix == ".txt" else image.name
    if suffix == ".txt":
        _check_point_count(folder / "points3D.txt", model)
    check_most_images(folder, model.num_reg_images())
    return model


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot read {path} ({error.strerror}). {_REMEDY}") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} has text that is not UTF-8. Save the model as text in that encoding.") from None
    except (struct.error, ValueError, IndexError, OverflowError, RuntimeError) as error:
        detail = f" ({str(error).strip()})" if path.is_dir() else ""
        raise UserError(f"{path} is cut short or damaged{detail}. {_REMEDY}") from None


def _whole_binary(path: Path) -> bytes:
    """Steps over the records, to see that the last one ends where the file does."""
    content, end = path.read_bytes(), 8
    end_of_record = {"cameras": _end_of_camera, "images": _end_of_image, "points3D": _end_of_point}[path.stem]
    for _ in range(_count_at(content, 0)):
        end = end_of_record(content, end)
    if end != len(content):
        raise ValueError
    return content


def _count_at(content: bytes, offset: int) -> int:
    return struct.unpack_from("<Q", content, offset)[0]


def _end_of_camera(content: bytes, start: int) -> int:
    model = pycolmap.CameraModelId(struct.unpack_from("<i", content, start + 4)[0])
    return start + 24 + 8 * len(pycolmap.Camera.create_from_model_id(0, model, 1, 1, 1).params)


def _end_of_image(content: bytes, start: int) -> int:
    after_name = content.index(0, start + 64) + 1
    return after_name + 8 + 24 * _count_at(content, after_name)


def _end_of_point(content: bytes, start: int) -> int:
    return start + 51 + 8 * _count_at(content, start + 43)


def _plain_text(path: Path) -> bytes:
    lines = [line.strip() for line in path.read_text("utf-8-sig").split("\n") if not line.startswith("#")]
    if path.stem == "images":
        rows = enumerate(lines)
        for index, line in rows:
            if line:
                *pose, name = line.split(maxsplit=9)
                if not all(math.isfinite(float(number)) for number in pose):  # pycolmap would not say which
                    raise not_finite_pose(f"{name} in {path}")
                lines[index] = " ".join([*pose, quote(name)])
                next(rows, None)  # the image's keypoints, or an empty line
    return "\n".join([*lines, "", ""]).encode()


def _check_point_count(path: Path, model: pycolmap.Reconstruction) -> None:
    """Text that ends at a line break still parses."""
    with path.open("rb") as file:
        stated = re.search(rb"# Number of points: (\d+)", file.read(1000))
    if stated and int(stated[1]) > model.num_points3D() and not model.is_valid():
        raise UserError(f"{path} is cut short: it has {model.num_points3D()} of {int(stated[1])} points. {_REMEDY}")
