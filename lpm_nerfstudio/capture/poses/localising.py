"""Matches a photograph with the points of a model, when no single pair has enough matches to place it."""

from collections.abc import Sequence

import numpy as np
import pycolmap

from lpm_nerfstudio.capture.poses.features import Keypoints
from lpm_nerfstudio.capture.poses.matches import FEWEST_INLIERS, INLIER_PIXELS, Matches
from lpm_nerfstudio.capture.poses.pairs import pair_of
from lpm_nerfstudio.matching.sift import mutual_neighbours

FEWEST_POINTS = 25
"""A pose takes three matches, so chance gives it far fewer inliers than it gives a pair's geometry."""


def matches_to_points(
    model: pycolmap.Reconstruction,
    images: Sequence[Keypoints],
    camera: pycolmap.Camera,
    index: int,
    partners: Sequence[int],
) -> Matches:
    """Between the image `index` and its placed `partners`: all the matches that fit one pose, or none."""
    image, found, points = images[index], [np.zeros((0, 3), int)], []
    for partner in partners:
        placed = model.image(partner + 1)
        observed = np.array(placed.get_observation_point2D_idxs(), int)
        if len(observed) >= FEWEST_INLIERS:
            own, theirs = mutual_neighbours(image.descriptors, images[partner].descriptors[observed]).numpy().T
            found.append(np.column_stack([own, observed[theirs], np.full(len(own), partner)]))
            points += [model.point3D(placed.point2D(row).point3D_id).xyz for row in observed[theirs]]
    if len(rows := np.concatenate(found)) < FEWEST_POINTS:
        return {}
    ransac = {"max_error": INLIER_PIXELS, "min_inlier_ratio": 0.05, "max_num_trials": 20_000, "random_seed": 0}
    options = pycolmap.AbsolutePoseEstimationOptions(ransac=ransac)
    fit = pycolmap.estimate_absolute_pose(image.pixels[rows[:, 0]], np.array(points), camera, options)
    rows = rows[fit["inlier_mask"]] if fit else rows[:0]
    if len(np.unique(image.pixels[rows[:, 0]], axis=0)) < FEWEST_POINTS:
        return {}
    of_partners = {j: rows[rows[:, 2] == j, :2].astype(np.uint32) for j in np.unique(rows[:, 2]).tolist()}
    return {pair_of(index, j): each if index < j else each[:, [1, 0]] for j, each in of_partners.items()}
