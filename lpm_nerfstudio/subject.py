"""Finds what a capture is of: the object that most of its views keep in frame. Up is +z."""

from dataclasses import dataclass

import cv2
import numpy as np
import torch
from jaxtyping import Bool, Float
from scipy import ndimage
from scipy.spatial.transform import Rotation
from torch import Tensor

from lpm_nerfstudio.render.types import Gaussians
from lpm_nerfstudio.views import Views

Point = tuple[float, float, float]

_MOST_GAUSSIANS, _MOST_VIEWS = 50_000, 64
_SOLID = 0.2
_CORE, _FRINGE = 0.85, 0.4
"""How often a point must be in frame, relative to the best framed points, to start the subject and to continue it."""
_LEAST_PARALLAX = 0.1
"""In radians. The horizon is in every view of a walk, but is no subject."""
_CELLS = 32
"""From the subject to its cameras. Gaussians in adjacent cells touch."""
_OUTLIERS = 0.005
_MARGIN = 0.1


@dataclass(frozen=True)
class Box:
    """The arguments of nerfstudio's `OrientedBox.from_params` and of its `--obb-*` flags."""

    centre: Point
    rotation: Point
    """Roll, pitch and yaw, in radians."""
    size: Point
    ground: float | None = None
    """The height of the level surface that the contents stand on, if one was found."""

    @property
    def axes(self) -> np.ndarray:
        """In columns."""
        return Rotation.from_euler("xyz", self.rotation).as_matrix()

    def contains(self, points: Float[Tensor, "points 3"]) -> Bool[Tensor, " points"]:
        local = (points - points.new_tensor(self.centre)) @ points.new_tensor(self.axes)
        return (local.abs() < points.new_tensor(self.size) / 2).all(-1)


@torch.no_grad()
def find_subject(gaussians: Gaussians, views: Views) -> Box | None:
    """An upright box around it, down to whatever it stands on. None if there is none, as in a street or a survey."""
    if not len(gaussians):
        return None
    points, views = _solid_points(gaussians), views[:: -(-len(views) // _MOST_VIEWS)].to("cpu")
    framed = views_framing(torch.from_numpy(points), views).numpy() / len(views)
    best = np.quantile(framed, 0.99)
    core = framed >= _CORE * best
    offsets = views.centres.numpy() - np.median(points[core], axis=0)
    distances = np.linalg.norm(offsets, axis=1, keepdims=True)
    if best < 0.6 or np.linalg.norm((offsets / distances).std(0)) < _LEAST_PARALLAX:
        return None
    cell = float(np.median(distances)) / _CELLS
    body = _largest_cluster(points[core], cell)
    if (ground := _ground_level(body, cell)) is not None:
        body = body[body[:, 2] > ground + 0.75 * cell]
    box = _box_around(body, ground)
    # Close-ups often cut off the top of their subject.
    column = Box(box.centre, box.rotation, (*box.size[:2], np.inf)).contains(torch.from_numpy(points)).numpy()
    above = points[column & (framed >= _FRINGE * best) & ~core & (points[:, 2] > box.centre[2])]
    return _box_around(_largest_cluster(np.concatenate([body, above]), cell, keeping=len(body)), ground)


def scene_box(gaussians: Gaussians) -> Box:
    """An upright box around the bulk of a scene, for those that have no subject."""
    points = _solid_points(gaussians)
    distances = np.linalg.norm(points - np.median(points, axis=0), axis=1)
    return _box_around(points[distances <= np.quantile(distances, 0.9)], None)


def views_framing(points: Float[Tensor, "points 3"], views: Views) -> Float[Tensor, " points"]:
    """How many views have each point in frame, whether or not something hides it."""
    counts = points.new_zeros(len(points))
    for projection, size in zip(views.intrinsics @ views.world_to_camera[:, :3], views.sizes, strict=True):
        x, y, z = projection[:, :3] @ points.T + projection[:, 3:]
        counts += (x > 0) & (x < size[0] * z) & (y > 0) & (y < size[1] * z)
    return counts


def _solid_points(gaussians: Gaussians) -> np.ndarray:
    points = gaussians.means[gaussians.opacities >= gaussians.opacities.median().clamp(max=_SOLID)].numpy(force=True)
    return points[np.random.default_rng(0).permutation(len(points))[:_MOST_GAUSSIANS]]


def _largest_cluster(points: np.ndarray, cell: float, keeping: int = 0) -> np.ndarray:
    """The most points that touch one another, and the first `keeping` whether or not they do."""
    middle = np.median(points, axis=0)
    cells = tuple(((points - middle) / cell + 2 * _CELLS).clip(0, 4 * _CELLS).astype(int).T)
    occupied = np.zeros((4 * _CELLS + 1,) * 3, bool)
    occupied[cells] = True
    clusters = ndimage.label(occupied, np.ones((3, 3, 3)))[0][cells]
    return points[(clusters == np.bincount(clusters).argmax()) | (np.arange(len(points)) < keeping)]


def _ground_level(points: np.ndarray, cell: float) -> float | None:
    """The height of a level surface that most of the other points stand above, and that is wider than they are."""
    columns = np.unique((points[:, :2] // cell), axis=0, return_inverse=True)[1].ravel()
    heights, levels = points[:, 2], np.unique(points[:, 2] // (cell / 4)) * cell / 4
    areas = [
        len(np.unique(columns[np.abs(heights - level) < cell / 2]))
        * ((heights > level + cell).sum() > max((heights < level - cell).sum(), 0.05 * len(points)))
        for level in levels
    ]
    if max(areas) < 0.5 * (columns.max() + 1):
        return None
    return float(np.median(heights[np.abs(heights - levels[np.argmax(areas)]) < cell / 2]))


def _box_around(points: np.ndarray, ground: float | None) -> Box:
    yaw = float(np.radians(cv2.minAreaRect(np.ascontiguousarray(points[:, :2]))[2]))
    axes = Rotation.from_euler("z", yaw).as_matrix()
    low, high = np.quantile(points @ axes, [_OUTLIERS, 1 - _OUTLIERS], axis=0)
    margin = _MARGIN * max((high - low).max(), 1e-6)
    low, high = low - margin, high + margin
    if ground is not None:
        low[2] = ground - margin
    return Box(tuple((axes @ (low + high) / 2).tolist()), (0.0, 0.0, yaw), tuple((high - low).tolist()), ground)
