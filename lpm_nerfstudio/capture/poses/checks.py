"""Recognises photographs that can give no model, and models that are wrong. A mapper reports success for both."""

from collections import defaultdict
from collections.abc import Sequence
from copy import copy
from pathlib import Path

import numpy as np
import pycolmap
from scipy.linalg import orthogonal_procrustes
from scipy.optimize import least_squares

from lpm_nerfstudio.capture.checks import MIN_IMAGES, no_baseline
from lpm_nerfstudio.capture.poses.features import Keypoints
from lpm_nerfstudio.capture.poses.matches import Matches, groups_of, is_still
from lpm_nerfstudio.capture.poses.pairs import Pair
from lpm_nerfstudio.errors import UserError

MOST_STILL = 0.25
"""The share of the picture that may stay put, as a watermark or a car's bonnet does."""
LEAST_PARALLAX = 1.5
"""Pixels, which a tenth of the matches must exceed."""
MOST_ERROR = 1.0
"""Mean reprojection error in pixels, for images 800 long. Right models of real scenes have 0.2 to 0.8."""
LEAST_EXPLAINED = 0.4
"""The share of matched keypoints that must have become points."""
FOCAL_RANGE = 0.15, 12
"""As shares of the longer side."""
MOST_ASPECT = 1.05
"""Between the two focal lengths: pixels are square."""
_GRID = 12
_PAIRS_USED, _MATCHES_USED = 24, 60
_ZOOM_AND_DISTORTION = (0.3, -0.3), (3.0, 0.3)


def check_motion(
    source: Path, images: Sequence[Keypoints], cameras: Sequence[pycolmap.Camera], alike: Matches, inliers: Matches
) -> None:
    """Raises `UserError` unless the photographs overlap and were taken from different places."""
    is_linked = np.bincount(groups_of(len(images), inliers)).max() >= MIN_IMAGES
    if _still_share(images, alike) > MOST_STILL:
        if not is_linked:
            raise no_baseline(source)
        raise UserError(
            f"The camera of {source} stood still while the subject turned or moved, so the subject and its "
            "background cannot be one scene. For a turntable, put masks of the subject in masks/, white on black "
            "and named like the images. Or leave the subject still and walk around it."
        )
    if not is_linked:
        raise UserError(
            f"No {MIN_IMAGES} images of {source} overlap, or they show too little detail to tell. "
            "Take sharp pictures of one scene, each sharing most of its view with the last."
        )
    if not _has_parallax(images, cameras, inliers):
        raise no_baseline(source)


def _still_share(images: Sequence[Keypoints], alike: Matches) -> float:
    """Of the cells of a grid, how many hold a match that stays put, in the usual pair."""
    shares = []
    for (i, j), rows in alike.items():
        still = images[i].pixels[rows[is_still(images, (i, j), rows), 0]]
        shares.append(len(np.unique((still / images[i].size * _GRID).astype(int), axis=0)) / _GRID**2)
    return float(np.median(shares or 0))


def _has_parallax(images: Sequence[Keypoints], cameras: Sequence[pycolmap.Camera], matches: Matches) -> bool:
    """False if turning the camera explains the matches, at some focal length and distortion."""
    pairs = list(matches)[:: len(matches) // _PAIRS_USED + 1]

    def misses(pair: Pair, change: np.ndarray) -> np.ndarray:
        sample, lenses = (
            matches[pair][:: len(matches[pair]) // _MATCHES_USED + 1],
            [_changed(cameras[i], *change) for i in pair],
        )
        first, second = (
            np.nan_to_num(lens.cam_ray_from_img(images[i].pixels[rows]))
            for i, lens, rows in zip(pair, lenses, sample.T, strict=True)
        )
        fitting = np.ones(len(first), bool)
        for _ in range(2):  # The second time without the wrong matches.
            angles = np.linalg.norm(second @ orthogonal_procrustes(second[fitting], first[fitting])[0] - first, axis=1)
            fitting = angles <= np.quantile(angles, 0.8)
        return angles / lenses[0].cam_from_img_threshold(1)

    fit = least_squares(
        lambda change: np.concatenate([misses(pair, change) for pair in pairs]),
        (1, 0.01),
        bounds=_ZOOM_AND_DISTORTION,
        loss="cauchy",
        max_nfev=15,
    )
    return bool(np.quantile(fit.fun, 0.9) > LEAST_PARALLAX)


def _changed(camera: pycolmap.Camera, zoom: float, distortion: float) -> pycolmap.Camera:
    changed = copy(camera)
    changed.params[camera.focal_length_idxs()] *= zoom
    changed.params[camera.extra_params_idxs()[:1]] = distortion
    return changed


def fault_of(model: pycolmap.Reconstruction, matches: Matches) -> str | None:
    """Why it cannot be trusted, as a clause."""
    if model.num_reg_images() < MIN_IMAGES:
        return f"fewer than {MIN_IMAGES} cameras could be placed"
    cameras = [model.camera(model.image(i).camera_id) for i in model.reg_image_ids()]
    size = float(np.median([max(camera.width, camera.height) for camera in cameras])) / 800
    if (error := model.compute_mean_reprojection_error()) > MOST_ERROR * max(size, size**0.5):
        return f"its points miss their keypoints by {error:.1f} pixels on average"
    if (explained := _explained_share(model, matches)) < LEAST_EXPLAINED:
        return f"it explains only {explained:.0%} of the matches"
    if not all(map(_is_plausible, cameras)):
        return "it needs a lens that no camera has"
    return None


def _explained_share(model: pycolmap.Reconstruction, matches: Matches) -> float:
    placed, matched = set(model.reg_image_ids()), defaultdict(list)
    for (i, j), inliers in matches.items():
        if {i + 1, j + 1} <= placed:
            for index, rows in zip((i, j), inliers.T, strict=True):
                matched[index].append(rows)
    return model.compute_num_observations() / max(
        1, sum(len(np.unique(np.concatenate(rows))) for rows in matched.values())
    )


def _is_plausible(camera: pycolmap.Camera) -> bool:
    focals = camera.params[camera.focal_length_idxs()] / max(camera.width, camera.height)
    return camera.is_spherical() or (
        FOCAL_RANGE[0] < min(focals) <= max(focals) < min(FOCAL_RANGE[1], min(focals) * MOST_ASPECT)
    )
