"""Lists of cameras in JSON: nerfstudio's, instant-ngp's and Blender's, which differ only in what they leave out.

Nerfstudio's three parsers round poses to single precision, and each fails on the files of the other two.
"""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from lpm_nerfstudio.capture.checks import check_most_images
from lpm_nerfstudio.capture.files import NOT_A_NUMBER, Finder, with_slashes
from lpm_nerfstudio.capture.images import read_header
from lpm_nerfstudio.capture.lens import Lens
from lpm_nerfstudio.capture.point_cloud import with_point_cloud
from lpm_nerfstudio.capture.scene import OPENCV_TO_OPENGL, Capture, Photograph, note, skipped_note, without
from lpm_nerfstudio.errors import UserError

SPLITS = ("train", "val", "test")
BAD_VALUE = (KeyError, ValueError, TypeError, AttributeError, ArithmeticError)
_NOT_JSON = re.compile(rf'("(?:[^"\\]|\\.)*")|(//.*)|{NOT_A_NUMBER.pattern}', re.IGNORECASE)
_PERSPECTIVE = ("SIMPLE_PINHOLE", "PINHOLE", "SIMPLE_RADIAL", "RADIAL", "OPENCV")
_CAMERA_TYPES = dict.fromkeys(_PERSPECTIVE, "PERSPECTIVE") | {"OPENCV_FISHEYE": "FISHEYE"}


def read_blender_set(folder: Path, finder: Finder) -> Capture:
    """One list for each split."""
    paths = {split: path for split in SPLITS if (path := folder / f"transforms_{split}.json").is_file()}
    parts = {split: read_transforms(path, finder) for split, path in paths.items()}
    photographs: dict[Path, Photograph] = {}
    for split, part in parts.items():
        for photograph in part.photographs:
            earlier = photographs.get(photograph.path, photograph).splits
            photographs[photograph.path] = replace(photograph, splits=earlier | {split})
    notes = tuple(line for part in parts.values() for line in part.notes)
    rejected = tuple(name for part in parts.values() for name in part.rejected)
    return replace(
        parts["train"], kind="Blender set", photographs=[*photographs.values()], rejected=rejected, notes=notes
    )


def read_transforms(path: Path, finder: Finder) -> Capture:
    with blaming(path):
        content = read_json(path)
        frames = content["frames"]
        check_most_images(path, len(frames))
        splits = {
            split: {finder.listed(path.parent, name) for name in content.get(f"{split}_filenames", ())}
            for split in SPLITS
        }
        photographs: dict[Path, Photograph] = {}
        absent, repeated, faults = [], [], {}
        for number, frame in enumerate(frames):
            if not (isinstance(frame, dict) and isinstance(frame.get("file_path"), str)):
                absent.append(f"frame {number}, which has no file_path")
            elif not (image := finder.listed(path.parent, frame["file_path"])):
                absent.append(frame["file_path"])
            elif image in photographs:  # It could otherwise be both held out and trained on.
                repeated.append(frame["file_path"])
            else:
                try:
                    photograph = _photograph(path, content | frame, image, finder)
                    photographs[image] = replace(photograph, splits=frozenset(s for s in SPLITS if image in splits[s]))
                except BAD_VALUE as error:
                    faults[with_slashes(frame["file_path"])] = describe_fault(error)
        notes = skipped_note(absent) + note("Taken as first listed, because they are listed more than once", repeated)
        # Polycam's and RealityScan's converters say this way that z is up.
        up = (0, 0, 1) if content.get("orientation_override") == "none" else None
        capture = without(Capture(path, "list of cameras", list(photographs.values()), up=up, notes=notes), faults)
        if "applied_transform" in content:
            capture = replace(capture, input_to_world=pose_matrix(content["applied_transform"]))
        return _with_points(capture, content.get("ply_file_path"), finder)


def read_json(path: Path) -> dict:
    """JSON has no NaN, so exporters write it as their language does. Instant-ngp also allows comments."""
    content = path.read_bytes()
    text = content.decode(json.detect_encoding(content))
    return json.loads(_NOT_JSON.sub(lambda found: found[1] or ("" if found[2] else "NaN"), text))


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is cut short or not JSON ({error}). Copy it again, or correct it.") from None
    except BAD_VALUE as error:
        raise UserError(f"Cannot use {path}: {describe_fault(error)}. Correct it, or export it again.") from None


def describe_fault(error: Exception) -> str:
    return f"there is no {error}" if isinstance(error, KeyError) else f"a value is wrong ({error})"


def _photograph(path: Path, frame: dict, image: Path, finder: Finder) -> Photograph:
    """`frame` has the settings of the whole list under its own."""
    mask = finder.listed(path.parent, frame["mask_path"]) if frame.get("mask_path") else None
    if frame.get("mask_path") and not mask:
        raise UserError(f"{path} names the mask {frame['mask_path']}, which is not there. Add it, or drop the name.")
    return Photograph(
        name=with_slashes(frame["file_path"]),
        path=image,
        lens=_lens(frame, image),
        camera_to_world=_from_opengl(pose_matrix(frame["transform_matrix"])),
        mask=mask,
        time=float(frame["time"]) if frame.get("time") is not None else None,
    )


def pose_matrix(rows: list[list[float]]) -> np.ndarray:
    matrix = np.array(rows, float)
    if matrix.shape not in ((3, 4), (4, 4)):
        raise ValueError("a matrix is neither 3 × 4 nor 4 × 4")
    return np.vstack([matrix[:3], (0, 0, 0, 1)])


def _from_opengl(pose: np.ndarray) -> np.ndarray:
    """A camera in a modelling program may also have been scaled, which does not change what it sees."""
    with np.errstate(all="ignore"):
        pose[:3, :3] /= np.linalg.norm(pose[:3, :3], axis=0)
        return pose @ OPENCV_TO_OPENGL


def _lens(frame: dict, image: Path) -> Lens:
    width, height = (int(frame["w"]), int(frame["h"])) if "w" in frame else read_header(image).size
    model = frame.get("camera_model", "OPENCV_FISHEYE" if frame.get("is_fisheye") else "OPENCV").strip().upper()
    fx, fy = _focal_length(frame, "x", width), _focal_length(frame, "y", height)
    if not (fx or fy or model == "EQUIRECTANGULAR"):
        raise KeyError("fl_x")
    intrinsics = [fx or fy, fy or fx, float(frame.get("cx", width / 2)), float(frame.get("cy", height / 2))]
    if model == "FULL_OPENCV" or (model == "OPENCV" and (frame.get("k5") or frame.get("k6"))):
        terms = [float(frame.get(name, 0)) for name in ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6")]
        return Lens("FULL_OPENCV", width, height, (*intrinsics, *terms))
    distortion = frame.get("distortion_params") or [frame.get(k, 0) for k in ("k1", "k2", "k3", "k4", "p1", "p2")]
    lens = Lens.from_nerfstudio(_CAMERA_TYPES.get(model, model), (width, height), intrinsics, [*map(float, distortion)])
    return lens.lit_within(frame.get("fisheye_crop_radius"))


def _focal_length(frame: dict, axis: str, pixels: int) -> float:
    """0 if it is not given."""
    if f"fl_{axis}" in frame:
        return float(frame[f"fl_{axis}"])
    angle = float(frame.get(f"camera_angle_{axis}") or math.radians(frame.get(f"{axis}_fov", 0)))
    return angle and pixels / 2 / math.tan(angle / 2)


def _with_points(capture: Capture, name: str | None, finder: Finder) -> Capture:
    if not name:
        return capture
    if not (path := finder.listed(capture.source.parent, name)):
        return replace(capture, notes=capture.notes + skipped_note([name]))
    return with_point_cloud(capture, path)
