"""A walk along a painted wall 2 m away, with exact poses. Each place is seen by about three of the photographs.

A shorter walk is the beginning of a longer one.
"""

import json
from pathlib import Path

import numpy as np
import trimesh
from PIL import Image

WIDTH, HEIGHT = 64, 48
_PIXELS_PER_METRE, _STRIDE, _DISTANCE = 32, 19, 2
_PANEL = 190  # pixels of wall that are painted at once
_SEEDS_PER_PANEL = 400


def _panel(number: int) -> tuple[np.ndarray, np.ndarray]:
    """Blotches of three sizes, and the places of the seed points."""
    random, size = np.random.default_rng(number), (_PANEL, HEIGHT)
    noise = [random.integers(256, size=(HEIGHT // n, _PANEL // n, 3), dtype=np.uint8) for n in (16, 8, 4)]
    paint = np.mean([Image.fromarray(each).resize(size, Image.Resampling.BICUBIC) for each in noise], axis=0)
    return paint.astype(np.uint8), random.random((_SEEDS_PER_PANEL, 2)) * size + (number * _PANEL, 0)


def write_street(folder: Path, views: int) -> Path:
    """Writes images, seed points and a transforms.json into the folder, and returns it."""
    folder.mkdir(parents=True, exist_ok=True)
    paints, spots = zip(*map(_panel, range((views * _STRIDE + WIDTH) // _PANEL + 1)), strict=True)
    wall, spots, frames = np.hstack(paints), np.vstack(spots), []
    for view in range(views):
        left, pose, name = view * _STRIDE, np.eye(4), f"{view:05}.png"
        Image.fromarray(wall[:, left : left + WIDTH]).save(folder / name)
        pose[:3, 3] = (left + WIDTH / 2) / _PIXELS_PER_METRE, -HEIGHT / 2 / _PIXELS_PER_METRE, _DISTANCE
        frames.append({"file_path": name, "transform_matrix": pose.tolist()})
    columns, rows = spots.astype(int).T
    points = np.pad(spots * (1, -1) / _PIXELS_PER_METRE, ((0, 0), (0, 1)))
    trimesh.PointCloud(points, wall[rows, columns]).export(folder / "points.ply")
    focal = _PIXELS_PER_METRE * _DISTANCE
    camera = {"w": WIDTH, "h": HEIGHT, "fl_x": focal, "fl_y": focal, "cx": WIDTH / 2, "cy": HEIGHT / 2}
    contents = camera | {"ply_file_path": "points.ply", "frames": frames}
    (folder / "transforms.json").write_text(json.dumps(contents), encoding="utf-8")
    return folder
