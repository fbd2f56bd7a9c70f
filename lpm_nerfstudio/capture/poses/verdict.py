"""Tells a wrong reconstruction from a right one. A mapper reports success for both."""

from collections import defaultdict

import numpy as np
import pycolmap

from lpm_nerfstudio.capture.checks import MIN_IMAGES
from lpm_nerfstudio.capture.poses.graph import Graph

MOST_ERROR = 1.0
"""Mean reprojection error in pixels, for images 800 long. Right models of real scenes have 0.2 to 0.8."""
LEAST_EXPLAINED = 0.4
"""The share of matched keypoints that must have become points."""
FOCAL_RANGE = 0.15, 12
"""As shares of the longer side."""
MOST_ASPECT = 1.05
"""Between the two focal lengths: pixels are square."""


def fault_of(model: pycolmap.Reconstruction, graph: Graph) -> str | None:
    """Why it cannot be trusted, as a clause."""
    if model.num_reg_images() < MIN_IMAGES:
        return f"fewer than {MIN_IMAGES} cameras could be placed"
    cameras = [model.camera(model.image(i).camera_id) for i in model.reg_image_ids()]
    size = float(np.median([max(camera.width, camera.height) for camera in cameras])) / 800
    if (error := model.compute_mean_reprojection_error()) > MOST_ERROR * max(size, size**0.5):
        return f"its points miss their keypoints by {error:.1f} pixels on average"
    if (explained := explained_share(model, graph)) < LEAST_EXPLAINED:
        return f"it explains only {explained:.0%} of the matches"
    if not all(map(_is_plausible, cameras)):
        return "it needs a lens that no camera has"
    return None


def explained_share(model: pycolmap.Reconstruction, graph: Graph) -> float:
    placed, matched = set(model.reg_image_ids()), defaultdict(list)
    for (i, j), geometry in graph.items():
        if {i + 1, j + 1} <= placed:
            for index, rows in zip((i, j), geometry.inlier_matches.T, strict=True):
                matched[index].append(rows)
    return model.compute_num_observations() / sum(len(np.unique(np.concatenate(rows))) for rows in matched.values())


def _is_plausible(camera: pycolmap.Camera) -> bool:
    focals = camera.params[camera.focal_length_idxs()] / max(camera.width, camera.height)
    return camera.is_spherical() or (
        FOCAL_RANGE[0] < min(focals) <= max(focals) < min(FOCAL_RANGE[1], min(focals) * MOST_ASPECT)
    )
