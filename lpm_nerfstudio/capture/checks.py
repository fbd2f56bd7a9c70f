"""Size limits, and what the cameras and points of any capture must satisfy."""

from pathlib import Path

import numpy as np

from lpm_nerfstudio.capture.scene import Capture, Photograph
from lpm_nerfstudio.errors import UserError

MAX_PIXELS = 170_000_000
"""In one image: above medium-format sensors and 16K panoramas, and below where Pillow itself gives up."""
MAX_IMAGES = 20_000
MAX_UNPOSED_IMAGES = 5_000
"""Finding poses keeps the features of them all in memory."""
MIN_IMAGES = 3
LEAST_BASELINE = 1e-3
"""As a share of the distance to the scene."""
_REMEDY = "Remove that image from it, or compute the poses again."


def check_pixels(path: Path, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise too_many_pixels(path)


def too_many_pixels(path: Path) -> UserError:
    return UserError(f"{path} is larger than the limit of {MAX_PIXELS // 10**6} megapixels an image. Reduce it.")


def check_most_images(source: Path, count: int, limit: int = MAX_IMAGES) -> None:
    if count > limit:
        raise UserError(f"{source} has more images than the limit of {limit:,}. Train on a part of them.")


def check_count(source: Path, count: int, limit: int = MAX_IMAGES) -> None:
    check_most_images(source, count, limit)
    if count < MIN_IMAGES:
        raise UserError(
            f"{source} has only {count} usable image{'s' * (count != 1)}. A splat needs at least {MIN_IMAGES}, and "
            "usually dozens, that overlap and were taken from different places."
        )


def check_capture(capture: Capture) -> None:
    if not capture.photographs and capture.notes:
        raise UserError(
            f"None of the images that {capture.source} lists is there. Put them where it says, which for a COLMAP "
            f"model is images/ beside sparse/. {capture.notes[0]}"
        )
    check_count(capture.source, len(capture.photographs))
    for photograph in capture.photographs:
        _check_camera(capture, photograph)
    if not np.isfinite(capture.points).all():
        raise UserError(f"Some points of {capture.source} are NaN or infinite. Remove them, or export it again.")
    _check_baseline(capture)


def _check_camera(capture: Capture, photograph: Photograph) -> None:
    pose, lens, place = photograph.camera_to_world, photograph.lens, f"{photograph.name} in {capture.source}"
    if not np.isfinite(pose).all():
        raise not_finite_pose(place)
    rotation = pose[:3, :3]
    if np.abs(rotation @ rotation.T - np.eye(3)).max() > 0.01 or np.linalg.det(rotation) < 0:
        raise UserError(f"The pose of {place} is mirrored or sheared, not a rotation. {_REMEDY}")
    if not np.isfinite(lens.params).all() or min(*lens.size, *lens.params[: 1 if lens.is_panorama else 2]) <= 0:
        raise UserError(f"The camera of {place} has a size or focal length that is not a positive number. {_REMEDY}")
    check_pixels(capture.source, *lens.size)


def _check_baseline(capture: Capture) -> None:
    centres = np.array([photograph.camera_to_world[:3, 3] for photograph in capture.photographs])
    distance = np.median(np.linalg.norm(capture.points - centres[0], axis=1)) if len(capture.points) else 0
    rounding = 1e-12 * np.abs(centres).max()
    if np.ptp(centres, axis=0).max() <= max(LEAST_BASELINE * float(distance), rounding):
        raise no_baseline(capture.source)


def not_finite_pose(place: str) -> UserError:
    return UserError(f"The pose of {place} is NaN or infinite. {_REMEDY}")


def no_baseline(source: object) -> UserError:
    return UserError(
        f"The images of {source} were all taken from one place, so they tell nothing about depth. "
        "Move the camera between shots: walk around the subject rather than turn on the spot."
    )
