"""Cameras for a film or a page, kept near those that the scene was photographed from. Up is +z."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy.ndimage import gaussian_filter1d
from scipy.sparse import csgraph
from scipy.spatial.distance import pdist, squareform

from lpm_nerfstudio.plugin.posed_images import PosedImages
from lpm_nerfstudio.render.types import Gaussians
from lpm_nerfstudio.subject import Box
from lpm_nerfstudio.views import Views

_FRAMING_FOV, _FOV_RANGE = 35.0, (25.0, 75.0)
_STEEPEST = math.radians(75)
_WIDEST_GAP = math.radians(90)
"""Between the directions that the subject was photographed from, for a turntable to go all the way round."""
_MOST_VIEWS, _POINTS = 2000, 4096
_SMOOTHING, _MOST_SMOOTHING = 0.05, 0.4
"""As a share of a route's length, and in depths of the scene: more would cut corners through walls."""


@dataclass(frozen=True)
class CameraPath:
    """A row for each frame."""

    positions: np.ndarray
    targets: np.ndarray
    ups: np.ndarray
    fov: float
    """In degrees, across the picture's shorter side."""

    def views(self, width: int, height: int) -> Views:
        forward = _unit(self.targets - self.positions)
        right = _unit(np.cross(forward, self.ups))
        poses = np.tile(np.eye(4), (len(forward), 1, 1))
        poses[:, :3, :3] = np.stack([right, np.cross(forward, right), forward], axis=1)
        poses[:, :3, 3:] = -poses[:, :3, :3] @ self.positions[..., None]
        focal = min(width, height) / 2 / math.tan(math.radians(self.fov) / 2)
        intrinsics = torch.tensor([[focal, 0, width / 2], [0, focal, height / 2], [0, 0, 1]])
        sizes = torch.tensor([width, height]).repeat(len(poses), 1)
        return Views(torch.from_numpy(poses).float(), intrinsics.repeat(len(poses), 1, 1), sizes)


def turntable(box: Box, views: Views, frames: int, alone: Gaussians | None = None) -> CameraPath:
    """A loop around the box. If only one side was photographed, it swings to and fro across that side.

    With the Gaussians that are shown `alone`, it frames them. Otherwise it keeps the photographs' distance and lens.
    """
    centre = np.array(box.centre)
    if alone is not None:
        points = alone.means.numpy(force=True)
        centre = box.axes @ np.quantile(points @ box.axes, [0.005, 0.995], axis=0).mean(0)
    offsets = views.centres.numpy(force=True) - centre
    distances = np.linalg.norm(offsets, axis=1)
    azimuths, turns = np.arctan2(offsets[:, 1], offsets[:, 0]), 2 * math.pi * np.arange(frames) / frames
    elevations = np.arcsin(_unit(offsets)[:, 2]).clip(-_STEEPEST, _STEEPEST)
    ordered = np.sort(azimuths)
    gaps = np.diff(ordered, append=ordered[0] + 2 * math.pi)
    if gaps.max() < _WIDEST_GAP:
        angles = azimuths[0] + turns
    else:
        first, last = np.quantile(
            (azimuths - (behind := ordered[gaps.argmax()] + gaps.max() / 2)) % math.tau, [0.1, 0.9]
        )
        angles = behind + (first + last) / 2 + (last - first) / 2 * np.sin(turns)
    elevation, fov = np.median(elevations), _lens(views)
    nearby = np.exp(8 * np.cos(angles[:, None] - azimuths))
    radii = nearby @ distances / nearby.sum(1)
    if alone is not None:
        radius = np.quantile(np.linalg.norm(points - centre, axis=1), 0.995) + float(alone.scales.amax(1).median())
        fov, radii = _FRAMING_FOV, np.full(frames, 1.15 * radius / math.sin(math.radians(_FRAMING_FOV) / 2))
    directions = np.stack([np.cos(angles), np.sin(angles), np.full(frames, math.tan(elevation))], axis=1)
    positions = centre + radii[:, None] * _unit(directions)
    return CameraPath(positions, np.tile(centre, (frames, 1)), np.tile([0.0, 0, 1], (frames, 1)), fov)


def route(views: Views, depth: float) -> CameraPath:
    """The longest walk from each camera to a similar one, smoothed, in equal steps. Their order does not matter."""
    views = views[:: math.ceil(len(views) / _MOST_VIEWS)].to("cpu")
    # Turning by a radian changes the picture about as much as moving by its depth.
    cameras = torch.cat([views.centres / depth, views.rotations[:, 2], -views.rotations[:, 1]], dim=1).double().numpy()
    tree = csgraph.minimum_spanning_tree(squareform(pdist(cameras[:, :6]) + 1e-6))
    start = csgraph.dijkstra(tree, directed=False, indices=0).argmax()
    lengths, previous = csgraph.dijkstra(tree, directed=False, indices=start, return_predecessors=True)
    walk = [lengths.argmax()]
    while walk[-1] != start:
        walk.append(previous[walk[-1]])
    walk = walk if walk[0] < walk[-1] else walk[::-1]  # the way that the photographer went
    spread = _POINTS * min(_SMOOTHING, _MOST_SMOOTHING / max(lengths.max(), 1e-6))
    smooth = _equally_spaced(gaussian_filter1d(_equally_spaced(cameras[walk], _POINTS), spread, axis=0), _POINTS)
    positions, forward, ups = depth * smooth[:, :3], _unit(smooth[:, 3:6]), smooth[:, 6:]
    if np.abs(forward[:, 2]).max() < math.sin(_STEEPEST):
        ups = np.tile([0.0, 0, 1], (len(ups), 1))
    return CameraPath(positions, positions + depth * forward, ups, _lens(views))


def route_length(path: CameraPath) -> float:
    """In depths of the scene moved, or radians turned."""
    forward = path.targets - path.positions
    steps = np.diff(np.hstack([path.positions, forward]), axis=0)
    return float(np.linalg.norm(steps, axis=1).sum() / np.linalg.norm(forward[0]))


def along(path: CameraPath, shares: np.ndarray) -> CameraPath:
    """The cameras at these shares of the way."""
    rows = np.linspace(0, 1, len(path.positions))
    parts = (_interpolated(shares, rows, values) for values in (path.positions, path.targets, path.ups))
    return CameraPath(next(parts), next(parts), next(parts), path.fov)


@torch.no_grad()
def median_depth(gaussians: Gaussians, images: PosedImages) -> float:
    images, depths = images.sample(6), []
    for index in range(len(images)):
        drawn = images.draw(gaussians, index, with_depth=True)
        assert drawn.depth is not None
        depths.append(drawn.depth[drawn.alpha > 0.5][::16])
    return float(torch.cat(depths).median().nan_to_num(1.0))


def _lens(views: Views) -> float:
    """As wide as lets a 16:9 picture show no more than a photograph does."""
    halves = (views.sizes / 2 / views.focal_lengths * views.focal_lengths.new_tensor([9 / 16, 1])).amin(-1).atan()
    return float(np.clip(2 * math.degrees(halves.median()), *_FOV_RANGE))


def _equally_spaced(cameras: np.ndarray, count: int) -> np.ndarray:
    lengths = np.cumsum([0, *np.linalg.norm(np.diff(cameras[:, :6], axis=0), axis=1)])
    return _interpolated(np.linspace(0, lengths[-1], count), lengths, cameras)


def _interpolated(at: np.ndarray, knots: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.stack([np.interp(at, knots, column) for column in rows.T], axis=1)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-12)
