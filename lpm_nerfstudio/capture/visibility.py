"""What the photographs see of the points. Every function here takes a sample, so that long captures cost no more."""

import numpy as np
from scipy.ndimage import map_coordinates

from lpm_nerfstudio.capture.images import thumbnail
from lpm_nerfstudio.capture.masks import small_mask
from lpm_nerfstudio.capture.scene import Capture, Photograph, evenly
from lpm_nerfstudio.capture.undistortion import undistorted_cameras

_MOST_POINTS = 50_000
_LEAST_PARALLAX, _BEST_PARALLAX, _MOST_PARALLAX = np.radians([0.5, 10, 60])
_NUDGE = np.radians(3)
_THUMBNAIL_LENGTH = 256


def thinned(points: np.ndarray) -> np.ndarray:
    return points[:: len(points) // _MOST_POINTS + 1]


def project(photograph: Photograph, points: np.ndarray) -> np.ndarray:
    """Where the points are in its picture, from 0 to 1 along each side. NaN for those that are not in it."""
    lens, local = photograph.lens, (points - photograph.centre) @ photograph.camera_to_world[:3, :3]
    inside = np.any([camera.sees(local @ camera.rotation) for camera in undistorted_cameras(lens)], axis=0)
    fractions = np.full((len(points), 2), np.nan)
    fractions[inside] = np.reshape(lens.camera.img_from_cam(local[inside]), (-1, 2)) / lens.size
    return fractions.clip(0, 1 - 1e-9)


def front_points(photograph: Photograph, points: np.ndarray, cells: int) -> np.ndarray:
    """The row of the nearest point in each cell of a grid over the picture. Those behind it are likely to be hidden."""
    fractions = project(photograph, points)
    inside = np.flatnonzero(~np.isnan(fractions).any(1))
    inside = inside[np.linalg.norm(points[inside] - photograph.centre, axis=1).argsort()]
    _, nearest = np.unique((fractions[inside] * cells).astype(int) @ (1, cells), return_index=True)
    return inside[nearest]


def typical_depth(capture: Capture) -> float | None:
    """How far a camera usually is from what it sees. None if there are no points to tell."""
    points, depths = thinned(capture.points), []
    for photograph in evenly(capture.photographs, 32) if len(points) else []:
        is_tracked = len(photograph.point_ids) > 0
        seen = capture.points[photograph.point_ids] if is_tracked else points[front_points(photograph, points, 16)]
        if len(seen):
            depths.append(np.median(np.linalg.norm(seen - photograph.centre, axis=1)))
    return float(np.median(depths)) if depths else None


def track_error(photograph: Photograph, points: np.ndarray) -> float:
    """The median angle between its observations and the points that they are of. NaN if it has none."""
    local = (points[photograph.point_ids] - photograph.centre) @ photograph.camera_to_world[:3, :3]
    angles = _angles(local, photograph.rays)
    angles = angles[np.isfinite(angles)]
    return float(np.median(angles)) if len(angles) else np.nan


def colour_votes(photograph: Photograph, others: list[Photograph], points: np.ndarray) -> np.ndarray | None:
    """A vote of True for each point whose colour a second photograph matches best at the point's own depth.

    The rival is the same point nudged along its ray. If points and cameras do not belong together, it wins half of
    the time. The points' own colours play no part, as scanners give none. None if no other view has parallax.
    """
    seen = points[front_points(photograph, points, 32)]
    if not len(seen) or not (found := _second_view(photograph, others, seen)):
        return None
    second, parallax = found
    if parallax > _MOST_PARALLAX:  # It sees other surfaces.
        return np.zeros(0, bool)
    rays = seen - photograph.centre
    steps = np.linalg.norm(seen - second.centre, axis=1) / np.linalg.norm(rays, axis=1) * min(0.4, _NUDGE / parallax)
    (own,) = _colours(photograph, [seen])
    differences = own - _colours(second, [seen + sign * steps[:, None] * rays for sign in (0, -1, 1)])
    differences = differences[:, ~np.isnan(differences).any((0, 2))]
    if not differences.size:
        return np.zeros(0, bool)
    errors = np.abs(differences - np.median(differences, 1, keepdims=True)).mean(-1)  # Exposures differ.
    margins = errors[1:] - errors[0]
    return margins[np.abs(margins) > 2] > 0


def colour_correlation(photographs: list[Photograph], points: np.ndarray, colours: np.ndarray) -> float:
    """Between the points' own colours and those that the photographs show there. NaN if either is uniform."""
    pairs = [np.zeros((0, 2))]
    for photograph in photographs:
        rows = front_points(photograph, points, 32)
        pair = np.stack([colours[rows], _colours(photograph, [points[rows]])[0]], -1)
        if len(pair := pair[~np.isnan(pair).any((1, 2))]):
            pairs.append((pair - pair.mean(0)).reshape(-1, 2))
    own, shown = np.concatenate(pairs).T
    return own @ shown / norms if (norms := np.linalg.norm(own) * np.linalg.norm(shown)) else np.nan


def _second_view(photograph: Photograph, others: list[Photograph], seen: np.ndarray) -> tuple[Photograph, float] | None:
    """The one that sees the same points from a little to the side, and by what angle."""
    target = seen[np.linalg.norm(seen - np.median(seen, axis=0), axis=1).argmin()]
    poses = np.array([each.camera_to_world for each in others])
    rays = target - poses[:, :3, 3]
    parallaxes = _angles(rays, target - photograph.centre)
    off_axis = _angles(rays, poses[:, :3, 2]) * [not each.lens.is_panorama for each in others]
    with np.errstate(divide="ignore"):
        ratios = np.linalg.norm(rays, axis=1) / np.linalg.norm(target - photograph.centre)
        costs = np.abs(np.log(parallaxes / _BEST_PARALLAX)) + np.abs(np.log(ratios)) + (3 * off_axis) ** 2
    costs += [each.time != photograph.time for each in others]
    best = np.where(parallaxes > _LEAST_PARALLAX, costs, np.inf).argmin()
    return (others[best], parallaxes[best]) if parallaxes[best] > _LEAST_PARALLAX else None


def _colours(photograph: Photograph, sets_of_points: list[np.ndarray]) -> np.ndarray:
    """NaN where a point is outside the picture or masked."""
    scale = min(1, _THUMBNAIL_LENGTH * (4 if photograph.lens.is_panorama else 1) / max(photograph.lens.size))
    width, height = (max(2, round(side * scale)) for side in photograph.lens.size)
    pixels = thumbnail(photograph.path, (width, height), upright=photograph.upright)
    if photograph.mask:
        pixels[~small_mask(photograph, (width, height))] = np.nan
    x, y = np.moveaxis(np.array([project(photograph, points) for points in sets_of_points]), -1, 0)
    rows_and_columns = np.nan_to_num([y * height - 0.5, x * width - 0.5], nan=-9)
    return np.stack([map_coordinates(pixels[..., c], rows_and_columns, order=1, cval=np.nan) for c in range(3)], -1)


def _angles(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.arctan2(np.linalg.norm(np.cross(first, second), axis=-1), (first * second).sum(-1))
