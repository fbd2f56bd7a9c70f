"""Size limits, and what the cameras, points and times of any capture must satisfy."""

import math
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from lpm_nerfstudio.capture.lens import Lens
from lpm_nerfstudio.capture.scene import Capture, Photograph, note, without
from lpm_nerfstudio.capture.undistortion import undistorted_cameras
from lpm_nerfstudio.errors import UserError

MAX_PIXELS = 170_000_000
"""In one image: above medium-format sensors and 16K panoramas, and below where Pillow itself gives up."""
MAX_IMAGES = 20_000
MAX_UNPOSED_IMAGES = 5_000
"""Finding poses keeps the features of them all in memory."""
MIN_IMAGES = 3
LARGEST_COORDINATE = 1e15
"""Beyond it a number counts as infinite. Some exporters write the largest float for one."""
LEAST_BASELINE = 1e-3
"""As a share of the distance to the scene."""


def check_pixels(path: Path, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise too_many_pixels(path)


def too_many_pixels(path: Path) -> UserError:
    return UserError(f"{path} is larger than the limit of {MAX_PIXELS // 10**6} megapixels an image. Reduce it.")


def check_most_images(source: Path, count: int, limit: int = MAX_IMAGES) -> None:
    if count > limit:
        raise UserError(f"{source} has more images than the limit of {limit:,}. Train on a part of them.")


def check_count(source: Path, count: int, limit: int = MAX_IMAGES, notes: tuple[str, ...] = ()) -> None:
    """`notes` say what became of the other images."""
    check_most_images(source, count, limit)
    if count < MIN_IMAGES:
        message = (
            f"{source} has only {count} usable image{'s' * (count != 1)}. A splat needs at least {MIN_IMAGES}, and "
            "usually dozens, that overlap and were taken from different places."
        )
        raise UserError("\n".join([message, *notes]))


def with_valid_cameras(capture: Capture) -> Capture:
    """Without those that no real camera can have been."""
    if not capture.photographs and not capture.rejected and capture.notes:
        raise UserError(
            f"None of the images that {capture.source} lists is there. Put them where it says, which for a COLMAP "
            f"model is images/ beside sparse/. {capture.notes[0]}"
        )
    faults = {
        each.name: fault for each in capture.photographs if (fault := _pose_fault(each) or _lens_fault(each.lens))
    }
    capture = without(capture, faults)
    check_count(capture.source, len(capture.photographs), notes=capture.notes)
    for photograph in capture.photographs:
        check_pixels(capture.source, *photograph.lens.size)
    return capture


def _pose_fault(photograph: Photograph) -> str | None:
    if not (np.abs(photograph.camera_to_world) < LARGEST_COORDINATE).all():
        return "the pose is NaN or infinite"
    rotation = photograph.camera_to_world[:3, :3]
    if np.abs(rotation @ rotation.T - np.eye(3)).max() > 0.01 or np.linalg.det(rotation) < 0:
        return "the pose is mirrored or sheared"
    return None


@lru_cache(maxsize=64)
def _lens_fault(lens: Lens) -> str | None:
    if not np.isfinite(lens.params).all():
        return "the lens has a NaN or infinite value"
    if not 0 < min(lens.size) <= max(lens.size) < 2**31:
        return "the size is not a positive number"
    if lens.is_panorama:
        return None
    fx, fy, cx, cy = (lens.values[name] for name in ("fx", "fy", "cx", "cy"))
    if not (0.02 < lens.zoom < 200 and fx / 4 < fy < 4 * fx):
        return "the focal length is impossible"
    if max(abs(cx / lens.width - 0.5), abs(cy / lens.height - 0.5)) > 5:
        return "the principal point is far outside the picture"
    (camera,) = undistorted_cameras(lens)
    if not (min(camera.size) >= min(lens.size) / 8 and all(1 / 3 < f < 3 for f in (camera.fx / fx, camera.fy / fy))):
        return "the distortion is impossible"
    return None


def check_baseline(capture: Capture) -> None:
    check_count(capture.source, len(capture.photographs), notes=capture.notes)
    centres = np.array([photograph.centre for photograph in capture.photographs])
    points = capture.points[:: len(capture.points) // 1000 + 1]
    distance = np.median(np.linalg.norm(points - centres[0], axis=1)) if len(points) else 0
    rounding = 1e-12 * np.abs(centres).max()
    if np.ptp(centres, axis=0).max() <= max(LEAST_BASELINE * float(distance), rounding):
        raise no_baseline(capture.source)


def no_baseline(source: object) -> UserError:
    return UserError(
        f"The images of {source} were all taken from one place, so they tell nothing about depth. Move the camera "
        "between shots: walk around the subject rather than turn on the spot. If the subject was on a turntable, put "
        "masks of it in masks/, white on black."
    )


def with_checked_times(capture: Capture, max_instants: int | None) -> Capture:
    """Either every photograph has a time, from 0 at the first instant to 1 at the last, or none has."""
    photographs = capture.photographs
    untimed = [each.name for each in photographs if each.time is None or not math.isfinite(each.time)]
    if 0 < len(untimed) <= len(photographs) / 10:
        capture = without(capture, dict.fromkeys(untimed, "the time is missing or not a number"))
        photographs, untimed = capture.photographs, []
    if untimed and max_instants:
        raise UserError(f"{untimed[0]} of {capture.source} has no time. Give it one, or leave out --max-instants.")
    if all(each.time is None for each in photographs):
        return capture
    times = [] if untimed else sorted({each.time or 0.0 for each in photographs})[:max_instants]
    if times:
        photographs = [each for each in photographs if (each.time or 0.0) <= times[-1]]
        check_count(capture.source, len(photographs))
    # Scaled here, in double precision: single precision cannot tell apart the seconds since 1970.
    shares = {time: (time - times[0]) / (times[-1] - times[0]) for time in times} if len(times) > 1 else {}
    return replace(
        capture,
        photographs=[replace(each, time=shares.get(each.time or 0.0)) for each in photographs],
        notes=capture.notes + note("All times are ignored, because these have none", untimed),
    )
