"""Seed points in a .ply file."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from io import TextIOWrapper
from itertools import islice
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from lpm_nerfstudio.capture.files import NOT_A_NUMBER, visible
from lpm_nerfstudio.capture.scene import Capture, note
from lpm_nerfstudio.errors import UserError

_USUAL_NAMES = re.compile(r"points3d.*|sparse(_pc)?|(global_)?points|point_?cloud|init|input|fused", re.IGNORECASE)
_TYPES = {"char": "i1", "uchar": "u1", "int": "i4", "uint": "u4", "float": "f4"}
"""NumPy knows PLY's other names."""
_COLOUR_NAMES = ("red green blue", "diffuse_red diffuse_green diffuse_blue", "r g b")
_GREY = 128


@np.errstate(invalid="ignore")  # Points that are not finite are left out later.
def with_point_cloud(capture: Capture, path: Path, to_world: np.ndarray | None = None) -> Capture:
    points, colours = read_point_cloud(path)
    points = points if to_world is None else points @ to_world[:3, :3].T
    return replace(capture, points=points, colours=colours, points_source=path)


def with_point_cloud_from(capture: Capture, folders: Sequence[Path], to_world: np.ndarray | None = None) -> Capture:
    """Unless it has points: those of the first .ply with a usual name, or else of the only one that is no splat."""
    if len(capture.points):
        return capture
    paths = [path for folder in dict.fromkeys(folders) for path in visible(folder) if path.suffix.lower() == ".ply"]
    usual = [path for path in paths if _USUAL_NAMES.fullmatch(path.stem)]
    paths = usual[:1] or [path for path in paths if not _is_splat(path)]
    if len(paths) != 1:
        names = [path.name for path in paths]
        unread = note("Not read as seed points. Name one points3D.ply", names)
        return replace(capture, notes=tuple(dict.fromkeys(capture.notes + unread)))
    return with_point_cloud(capture, paths[0], to_world)


def _is_splat(path: Path) -> bool:
    """An earlier result may have been trained on the images that are now held out."""
    with path.open("rb") as file:
        return bool(re.search(rb"property \w+ (f_dc_0|packed_position)", file.read(4096)))


def read_point_cloud(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Positions in double precision, and colours in bytes.

    NumPy does the reading. Trimesh takes gigabytes for a large text file, and Open3D accepts one that is cut short.
    """
    try:
        with path.open("rb") as file:
            vertices = _read_vertices(file)
        points = structured_to_unstructured(vertices[["x", "y", "z"]], np.dtype(float))
    except (ValueError, IndexError, KeyError, TypeError) as error:
        raise UserError(f"{path} is cut short or not a point cloud ({error}). Export it again, or remove it.") from None
    for names in map(str.split, _COLOUR_NAMES):
        if set(names) <= set(vertices.dtype.names or ()) and len(points):
            colours = structured_to_unstructured(vertices[names])
            brightest = np.nanmax(colours)
            white = 1 if colours.dtype.kind == "f" and brightest <= 1 else 255 if brightest <= 255 else 65535
            return points, np.nan_to_num(colours * np.float32(255 / white)).round().astype(np.uint8)
    return points, np.full(points.shape, _GREY, np.uint8)


def _read_vertices(file: BinaryIO) -> np.ndarray:
    header: list[list[str]] = []
    while (words := file.readline(1000).decode("latin-1").split()) != ["end_header"]:
        header.append(words or [""])
        if not header[0][0].endswith("ply") or len(header) > 1000:
            raise ValueError("it has no PLY header")
    encoding = {words[0]: words for words in header}["format"][1]
    first, last, *_ = *(row for row, words in enumerate(header) if words[0] == "element"), len(header)
    if header[first][1] != "vertex":
        raise ValueError("it does not start with vertices")
    order: Literal["<", ">"] = ">" if encoding == "binary_big_endian" else "<"
    properties = [words for words in header[first:last] if words[0] == "property"]
    row = np.dtype([(name, np.dtype(_TYPES.get(kind, kind)).newbyteorder(order)) for _, kind, name in properties])
    count = int(header[first][2])
    if encoding == "ascii" and count:
        row = np.dtype([(name, "f8" if name in ("x", "y", "z") else "f4") for *_, name in properties])
        with TextIOWrapper(file, "latin-1") as text:
            vertices = np.loadtxt(islice(numeric_lines(text), count), row, ndmin=1)
    else:
        vertices = np.frombuffer(file.read(), row, count)
    if len(vertices) != count:
        raise ValueError("points are missing")
    return vertices


def numeric_lines(lines: Iterable[str]) -> Iterator[str]:
    """The lines that are neither blank nor comments, with NaN spelt as NumPy reads it."""
    for line in map(str.strip, lines):
        if line and line[0] != "#":
            yield NOT_A_NUMBER.sub("nan", line) if "#" in line or "(" in line else line
