"""How far a reconstruction of the still life is from its solids. Distances are in its units: the ball is 1 across."""

import numpy as np
from scipy.spatial import KDTree

from lpm_nerfstudio.demo.shapes import unit
from lpm_nerfstudio.demo.still_life import SOLIDS
from lpm_nerfstudio.demo.tracing import first_hits


def true_surface(
    camera_to_world: np.ndarray, intrinsics: np.ndarray, width: int, height: int
) -> tuple[np.ndarray, np.ndarray]:
    """The depth and the point behind the centre of each pixel, row by row. The pose is OpenCV's."""
    rows, columns = np.indices((height, width)).reshape(2, -1) + 0.5
    rays = unit(np.linalg.inv(intrinsics) @ np.stack([columns, rows, np.ones_like(rows)]))
    centre, directions = camera_to_world[:3, 3:], camera_to_world[:3, :3] @ rays
    distances = first_hits(centre, directions)[0]
    return distances * rays[2], (centre + directions * distances).T


def distances_to_solids(points: np.ndarray) -> np.ndarray:
    """To the nearest surface, from inside a solid too."""
    return np.abs([solid.shape.signed_distance(solid.local(points.T)) for solid in SOLIDS]).min(0)


def mesh_errors(vertices: np.ndarray, seen_points: np.ndarray) -> tuple[float, float]:
    """The mean distance from a mesh's vertices to the solids, and from true points to the nearest vertex."""
    return float(distances_to_solids(vertices).mean()), float(KDTree(vertices).query(seen_points)[0].mean())
