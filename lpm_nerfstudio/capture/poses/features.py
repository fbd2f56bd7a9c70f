"""What finding poses needs of one photograph: its SIFT keypoints, and a first guess at its camera."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import pycolmap
import torch
from PIL import Image
from torch import Tensor

from lpm_nerfstudio.capture.images import Header, read_header, read_image
from lpm_nerfstudio.capture.lens import LensKind
from lpm_nerfstudio.capture.masks import fitted_mask
from lpm_nerfstudio.capture.scene import Photograph
from lpm_nerfstudio.matching.images import shows
from lpm_nerfstudio.matching.sift import sift_features

Effort = Literal["quick", "usual", "dense"]

MOST_PIXELS = 1_500_000
"""Larger photographs are reduced to this."""
PIXELS_PER_KEYPOINT = 200
FEWEST_KEYPOINTS, MOST_KEYPOINTS = 3000, 5000
QUICK_PIXELS, QUICK_KEYPOINTS = 45_000, 400
"""Enough to check poses, though not to find them."""
DENSE_KEYPOINTS = 10_000
USUAL_FOCAL, FISHEYE_FOCAL = 0.9, 0.4
"""As shares of the longer side. The first lies between a phone and a standard lens."""
_DIAGONAL_35MM = math.hypot(36, 24)


@dataclass(frozen=True)
class Keypoints:
    path: Path
    header: Header
    size: tuple[int, int]
    """Of the picture that they were found in."""
    pixels: np.ndarray
    descriptors: Tensor
    colours: np.ndarray
    wraps_round: bool
    """Whether it looks like a full panorama."""
    densely: Callable[[], "Keypoints"] | None = None
    """Finds more of them, if the picture has more."""


def find_keypoints(
    path: Path, mask: Path | None = None, mask_turns: int = 0, *, upright: bool = True, effort: Effort = "usual"
) -> Keypoints:
    most_pixels = QUICK_PIXELS if effort == "quick" else MOST_PIXELS
    header, image = read_header(path), read_image(path, upright=upright, at_least=math.isqrt(most_pixels))
    shown = fitted_mask(mask, mask_turns, image.size) if mask else None
    scale = min(1, math.sqrt(most_pixels / (image.width * image.height)))
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    image = image.resize(size, Image.Resampling.BICUBIC, reducing_gap=2)
    colours, grey = np.array(image), np.array(image.convert("L"))
    usual = min(max(grey.size // PIXELS_PER_KEYPOINT, FEWEST_KEYPOINTS), MOST_KEYPOINTS)
    count = {"quick": QUICK_KEYPOINTS, "usual": usual, "dense": DENSE_KEYPOINTS}[effort]
    # The strongest keypoints would all lie on a carpet or a hedge, and none on the subject.
    features = sift_features(grey, count, evenly=True)
    unmasked = torch.from_numpy(np.array(shown.resize(size, Image.Resampling.BOX)) == 255) if shown else None
    kept = shows((torch.from_numpy(colours), unmasked), features.fractions)
    pixels = features.fractions[kept].double().numpy() * size
    x, y = pixels.astype(int).T
    wraps_round = header.size[0] == 2 * header.size[1] and _edges_meet(grey.astype(float))
    has_more = effort == "usual" and len(features.fractions) == count
    densely = partial(find_keypoints, path, mask, mask_turns, upright=upright, effort="dense") if has_more else None
    return Keypoints(path, header, size, pixels, features.descriptors[kept], colours[y, x, :3], wraps_round, densely)


def keypoints_of(photograph: Photograph, effort: Effort = "usual") -> Keypoints:
    return find_keypoints(
        photograph.path, photograph.mask, photograph.mask_turns, upright=photograph.upright, effort=effort
    )


def _edges_meet(grey: np.ndarray) -> bool:
    """Whether the first and last columns are about as alike as columns side by side."""
    return bool(np.abs(grey[:, 0] - grey[:, -1]).mean() < 2 * np.abs(np.diff(grey)).mean())


def guess_cameras(images: Sequence[Keypoints], lens: LensKind, shared: bool) -> list[pycolmap.Camera]:
    """One for each image. If `shared`, images of one folder, size, device and zoom have the same id.

    They have one focal length and one term of distortion. More would run wild on the mapper's first two views.
    """
    groups = [(each.path.parent, each.header.size, each.header.device) if shared else each.path for each in images]
    ids = {group: number for number, group in enumerate(Counter(groups), 1)}
    return [_guess(ids[group], image, lens) for image, group in zip(images, groups, strict=True)]


def _guess(camera_id: int, image: Keypoints, lens: LensKind) -> pycolmap.Camera:
    model = {"fisheye": "SIMPLE_RADIAL_FISHEYE", "equirectangular": "EQUIRECTANGULAR"}.get(lens, "SIMPLE_RADIAL")
    focal_35mm = image.header.focal_35mm
    if focal_35mm and lens == "perspective":
        focal = focal_35mm / _DIAGONAL_35MM * math.hypot(*image.size)
    else:
        focal = max(image.size) * (FISHEYE_FOCAL if lens == "fisheye" else USUAL_FOCAL)
    camera = pycolmap.Camera.create_from_model_name(camera_id, model, focal, *image.size)
    camera.has_prior_focal_length = bool(focal_35mm) or lens != "perspective"
    return camera


def has_exif_focal(camera: pycolmap.Camera) -> bool:
    return camera.has_prior_focal_length and not is_wide(camera)


def is_wide(camera: pycolmap.Camera) -> bool:
    return camera.is_spherical() or "FISHEYE" in camera.model_name
