"""The coordinates that training uses: level, centred on the cameras, and of about unit size."""

import numpy as np
from scipy.spatial.transform import Rotation

from lpm_nerfstudio.capture.outliers import is_isolated
from lpm_nerfstudio.capture.scene import Capture
from lpm_nerfstudio.capture.visibility import thinned, typical_depth

UNIT_IN_DEPTHS = (1 / 8, 3)
"""The least and most that one unit may be, as a multiple of how far the cameras are from what they see."""
_LEAST_TURNING = np.sin(np.radians(10))
"""Cameras whose headings differ by less than this do not tell how they were tilted."""
_MOST_ROLL = np.sin(np.radians(20))
_MOST_TILT = np.radians(60)
_LEAST_GROUND = 0.1
"""The share of the points that must lie in a plane for it to be the ground."""


def normalisation(capture: Capture) -> tuple[np.ndarray, float]:
    """A 3 × 4 turn and shift, and the scale that follows them.

    For an orbit, centre and scale are nerfstudio's, which puts the cameras within ±1. A few far cameras do not count,
    and a long capture is not shrunk to fit: it extends beyond ±1.
    """
    depth = typical_depth(capture)
    rotation = Rotation.align_vectors([(0, 0, 1)], [up_direction(capture, depth)])[0].as_matrix()
    centres = np.array([photograph.centre for photograph in capture.photographs])
    centres = centres[~is_isolated(centres, depth)]
    centre = centres.mean(0)
    unit = np.abs((centres - centre) @ rotation.T).max()
    if depth:
        unit = np.clip(unit, *np.multiply(depth, UNIT_IN_DEPTHS))
    return np.column_stack([rotation, -rotation @ centre]), float(1 / unit)


def up_direction(capture: Capture, depth: float | None = None) -> np.ndarray:
    """Gravity if it was measured. Else what the cameras tell, which the ground may correct within their uncertainty."""
    if capture.up is not None:
        return _unit(np.array(capture.up, float))
    depth = depth or typical_depth(capture)
    poses = np.array([photograph.camera_to_world for photograph in capture.photographs])
    rights, downs, forwards, centres = poses[:, :3].transpose(2, 0, 1)
    is_panorama = [photograph.lens.is_panorama for photograph in capture.photographs]
    # People and gimbals tilt a camera freely, but keep its right-hand axis level.
    spreads, axes = _robust_axes(np.concatenate([rights, forwards[is_panorama]]))
    held_up = -downs.mean(0)
    # The ups of cameras that look straight down cancel out, or say nothing.
    above = held_up - 0.3 * forwards.mean(0)
    if spreads[2] > _MOST_ROLL:
        return _unit(held_up if np.linalg.norm(held_up) > 0.1 else axes[2] * np.copysign(1, axes[2] @ above))
    roll = 2 * spreads[2]
    if spreads[1] > max(_LEAST_TURNING, 2 * spreads[2]):
        up, tilt = axes[2], roll / spreads[1] * spreads[0]
    else:
        up, tilt = _up_without_turning(axes, held_up, forwards.mean(0), centres, depth)
    up = up * np.copysign(1, up @ above)
    ground = _ground_normal(capture, up, axes[0], (roll, tilt), depth) if depth and tilt > 1e-3 else None
    return up if ground is None else ground


def _robust_axes(directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Principal axes and the spread along each, without the few pictures that were taken sideways or askew."""
    kept = np.concatenate([directions, np.zeros((2, 3))])
    for _ in range(4):
        _, spreads, axes = np.linalg.svd(kept / np.sqrt(len(kept) - 2), full_matrices=False)
        errors = np.abs(directions @ axes[1:].T)
        # Among parallel directions, one that is sideways makes up the second axis alone.
        errors = errors.max(1) if np.quantile(errors[:, 0], 0.75) < _LEAST_TURNING / 2 else errors[:, 1]
        kept = np.concatenate([directions[errors <= max(4 * np.median(errors), 0.02)], np.zeros((2, 3))])
    return spreads, axes


def _up_without_turning(
    axes: np.ndarray, held_up: np.ndarray, forward: np.ndarray, centres: np.ndarray, depth: float | None
) -> tuple[np.ndarray, float]:
    """Up, and how far it may be off about the cameras' common right-hand axis, which is the first of `axes`."""
    across = axes[1:]
    _, spreads, directions = np.linalg.svd((centres - centres.mean(0)) @ across.T, full_matrices=False)
    travelled, off_course = spreads / np.sqrt(len(centres))
    normal, has_up = directions[1] @ across, np.linalg.norm(across @ held_up) > 0.25
    # Walkers and drones travel on the level. Over a short way, the camera may just have been raised.
    is_long = travelled > 0.4 * depth if depth else not has_up or abs(normal @ _unit(held_up)) > 0.5
    if is_long and off_course < 0.2 * travelled and travelled > 1e-3 * np.ptp(centres, axis=0).max():
        return normal, 2 * off_course / travelled
    return _unit(across @ (held_up if has_up else -forward) @ across), _MOST_TILT


def _ground_normal(
    capture: Capture, up: np.ndarray, right: np.ndarray, leeway: tuple[float, float], depth: float
) -> np.ndarray | None:
    """Of the plane below the cameras that holds the most points, among those within the leeway in roll and tilt."""
    random, points = np.random.default_rng(0), thinned(capture.points)
    eye = np.median([photograph.centre for photograph in capture.photographs], axis=0)
    points = points[random.permutation(len(points))[:4000]] - eye
    first, second, third = points[random.integers(len(points), size=(3, 20_000))]
    with np.errstate(invalid="ignore"):
        normals = np.cross(second - first, third - first)
        normals *= np.sign(normals @ up)[:, None] / np.linalg.norm(normals, axis=1, keepdims=True)
    heights = (normals * first).sum(1)
    allowed = (np.abs(normals @ right) <= leeway[0] + 1e-3) & (normals @ up >= np.cos(min(np.hypot(*leeway), 1.05)))
    normals, heights = (each[allowed & (heights < 0)][:500] for each in (normals, heights))
    inliers = np.abs(normals @ points.T - heights[:, None]) < 0.01 * depth
    if not len(inliers) or inliers.sum(1).max() < max(50, _LEAST_GROUND * len(points)):
        return None
    is_ground = inliers[inliers.sum(1).argmax()]
    for _ in range(5):
        middle = points[is_ground].mean(0)
        _, spreads, axes = np.linalg.svd(points[is_ground] - middle, full_matrices=False)
        is_ground = np.abs((points - middle) @ axes[2]) < 0.01 * depth
    is_wide = spreads[1] > 10 * spreads[2]  # A level slice through a wall is a line.
    return axes[2] * np.sign(axes[2] @ up) if is_wide else None


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / np.linalg.norm(vector)
