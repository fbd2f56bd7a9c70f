"""A scene that is hard to match: a blank wall, a floor of identical tiles, and an exposure that varies.

Only the ball and the poster can be told apart, so only they get seed points. The ball is 1 across, and z is up.
"""

import json
import math
from pathlib import Path

import numpy as np
import trimesh
from PIL import Image

from lpm_nerfstudio.demo.shapes import Sphere, column, unit
from lpm_nerfstudio.demo.still_life import CREAM, GOLD, INK, TEAL
from lpm_nerfstudio.demo.tracing import to_bytes

PARTS = WALL, FLOOR, POSTER, BALL = range(4)
_BALL_CENTRE, _TILE = column(-0.6, -0.9, 0.5), 0.4
_SPECKS = np.random.default_rng(0).random((3, 16, 16, 16), np.float32) ** 2
_FOCAL_LENGTH = 0.9  # in image widths
_EXPOSURE_STOPS = 0.25


def first_hits(origin: np.ndarray, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distance along each unit direction, and the part that is met. The wall is y = 0 and the floor z = 0."""
    to_wall, to_floor = -origin[1] / np.maximum(directions[1], 1e-9), origin[2] / np.maximum(-directions[2], 1e-9)
    entry, leave = Sphere(0.5).span(origin - _BALL_CENTRE, directions)
    distances = np.stack([to_wall, to_floor, to_wall, np.where(entry < leave, entry, np.inf)])
    parts = distances.argmin(0)
    x, _, z = origin + directions * distances.min(0)
    parts[(parts == WALL) & (np.abs(x - 1.2) < 0.7) & (np.abs(z - 1.1) < 0.5)] = POSTER
    return distances.min(0), parts


def clearance(points: np.ndarray) -> np.ndarray:
    """The distance to the nearest surface. It is positive only in the empty space of the room."""
    return np.min([-points[1], points[2], np.linalg.norm(points - _BALL_CENTRE, axis=0) - 0.5], axis=0)


def _paint(points: np.ndarray, parts: np.ndarray) -> np.ndarray:
    across, along = points[:2] / _TILE % 1
    tiles = np.where(
        np.hypot(across - 0.4, along - 0.6) < 0.2, GOLD, np.where(np.minimum(across, along) < 0.1, INK, TEAL)
    )
    x, y, z = np.floor(points * 11 + 0.5).astype(int) % 16
    specks = _SPECKS[:, x, y, z]
    return np.select([parts == WALL, parts == FLOOR], [0.6 * CREAM, tiles], specks)


def pose_of(view: int, views: int) -> np.ndarray:
    """Camera to world, in OpenCV's convention."""
    azimuth = math.radians(70) * (((view + 3) % views) / (views - 1) - 0.5)
    centre = np.array([4.5 * math.sin(azimuth), -4.5 * math.cos(azimuth), 1.6 + 0.4 * math.sin(2.4 * view)])
    forward = unit(np.array([0, -0.4, 0.5]) - centre)
    right = unit(np.cross(forward, (0, 0, 1)))
    return np.vstack([np.column_stack([right, np.cross(forward, right), forward, centre]), (0, 0, 0, 1)])


def look(pose: np.ndarray, width: int, height: int) -> tuple[np.ndarray, np.ndarray]:
    """The point and the part behind the centre of each pixel, row by row."""
    rows, columns = np.indices((height, width)).reshape(2, -1) + 0.5
    rays = np.stack([columns - width / 2, rows - height / 2, np.full_like(rows, _FOCAL_LENGTH * width)])
    directions = pose[:3, :3] @ unit(rays)
    distances, parts = first_hits(pose[:3, 3:], directions)
    return pose[:3, 3:] + directions * distances, parts


def write_room(folder: Path, *, views: int = 24, width: int = 320, height: int = 240) -> Path:
    """Writes images, seed points and a transforms.json into the folder, and returns it."""
    folder.mkdir(parents=True, exist_ok=True)
    random, frames, seeds = np.random.default_rng(0), [], []
    for view in range(views):
        pose, name = pose_of(view, views), f"{view:03}.png"
        points, parts = look(pose, 2 * width, 2 * height)
        samples = to_bytes(_paint(points, parts) * 2 ** random.uniform(-_EXPOSURE_STOPS, _EXPOSURE_STOPS))
        Image.fromarray(samples.T.reshape(2 * height, -1, 3)).reduce(2).save(folder / name)
        frames.append({"file_path": name, "transform_matrix": (pose * (1, -1, -1, 1)).tolist()})
        chosen = random.choice(np.flatnonzero(parts >= POSTER), 40)
        seeds.append((points[:, chosen].T, samples[:, chosen].T))
    trimesh.PointCloud(*map(np.concatenate, zip(*seeds, strict=True))).export(folder / "points.ply")
    camera = {"fl_x": _FOCAL_LENGTH * width, "fl_y": _FOCAL_LENGTH * width, "cx": width / 2, "cy": height / 2}
    contents = camera | {"w": width, "h": height, "ply_file_path": "points.ply", "frames": frames}
    (folder / "transforms.json").write_text(json.dumps(contents))
    return folder
