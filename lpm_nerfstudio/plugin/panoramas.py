"""Fisheye, equirectangular and stereo panorama cameras, drawn as overlapping pinhole tiles that are then resampled.

Each pixel's ray comes from nerfstudio, so the pictures have the layout that its other methods give.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import torch
from jaxtyping import Float, Int
from nerfstudio.cameras.cameras import Cameras, CameraType
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn import functional

Outputs = dict[str, Tensor]

_OVERLAP = 0.04
"""In cosines of the angle from a tile's axis. Tiles sort and stretch large Gaussians differently, so they blend."""
_OVERSAMPLING = 1.25
_LARGEST_TILE = 4096


@dataclass(frozen=True)
class _Tile:
    """A pinhole in the panorama's own frame, and the panorama's pixels that it gives."""

    pose: Float[Tensor, "3 4"]
    focal: float
    principal_point: list[float]
    size: list[int]
    pixels: Int[Tensor, " pixels"]
    grid: Float[Tensor, "pixels 2"]
    """Where each falls in the tile, from -1 to 1."""
    cosines: Float[Tensor, "pixels 1"]
    weights: Float[Tensor, "pixels 1"]


def is_pinhole(camera: Cameras) -> bool:
    """A dataset's cameras carry their pinhole, which spares a GPU the wait."""
    return "pinhole" in (camera.metadata or {}) or int(camera.camera_type) == CameraType.PERSPECTIVE.value


def render_panorama(camera: Cameras, render: Callable[[Cameras], Outputs]) -> Outputs:
    """`render` draws a pinhole. The depth that is returned is the distance along each ray."""
    camera = camera.reshape((1,))
    width, height, pose = int(camera.width), int(camera.height), camera.camera_to_worlds[0].float()
    lens = tuple(float(value) for value in (camera.fx, camera.fy, camera.cx, camera.cy))
    sums: Outputs = {}
    totals = pose.new_zeros(height * width, 1)
    for tile in _tiles(CameraType(int(camera.camera_type)), lens, width, height, camera.device):
        # A pose from Blender has a scale, which sets the distance between the eyes.
        placed = pose[:, :3] @ tile.pose
        placed = torch.cat([functional.normalize(placed[:, :3], dim=0), placed[:, 3:] + pose[:, 3:]], dim=1)
        (cx, cy), (across, down) = tile.principal_point, tile.size
        pinhole = Cameras(placed[None], tile.focal, tile.focal, cx, cy, across, down, times=camera.times)
        for name, image in render(pinhole).items():
            planes, grid = image.permute(2, 0, 1)[None], tile.grid[None, None]
            values = functional.grid_sample(planes, grid, padding_mode="border", align_corners=False)[0, :, 0].T
            values = values / tile.cosines if name == "depth" else values
            sums.setdefault(name, totals.new_zeros(len(totals), values.shape[1]))
            sums[name].index_add_(0, tile.pixels, tile.weights * values)
        totals.index_add_(0, tile.pixels, tile.weights)
    return {name: (values / totals).view(height, width, -1) for name, values in sums.items()}


@lru_cache(1)
def _tiles(
    kind: CameraType, lens: tuple[float, float, float, float], width: int, height: int, device: torch.device
) -> list[_Tile]:
    camera = Cameras(torch.eye(4)[None, :3], *lens, width, height, camera_type=kind).to(device)
    rays = camera.generate_rays(0)
    # The ray through the very centre of a fisheye comes as 0 / 0.
    directions = rays.directions.reshape(-1, 3)
    directions = directions.where(directions.isfinite().all(1, keepdim=True), directions.new_tensor([0, 0, -1]))
    origins = rays.origins.reshape(-1, 3)
    focal = _OVERSAMPLING * (max(lens[:2]) if kind == CameraType.FISHEYE else max(width / math.tau, height / math.pi))
    rotations = _rotations().to(device)
    nearest = torch.full_like(directions[:, 0], -1)
    for rotation in rotations:
        nearest = nearest.maximum(-directions @ rotation[:, 2])
    tiles = []
    for rotation in rotations:
        weights = -directions @ rotation[:, 2] - nearest + _OVERLAP
        if not len(pixels := (weights > 0).nonzero()[:, 0]):
            continue
        local = directions[pixels] @ rotation * directions.new_tensor([1, -1, -1])
        points = local[:, :2] / local[:, 2:]
        reach = points.abs().amax(0).clamp(min=0.5)  # gsplat distorts Gaussians far outside a narrow picture
        tile_focal = min(focal, _LARGEST_TILE / 2 / float(reach.max()))
        halves = (tile_focal * reach).ceil() + 1
        pose = torch.cat([rotation, origins[pixels].mean(0)[:, None]], dim=1)
        picture = halves.tolist(), (2 * halves).int().tolist()
        tiles.append(
            _Tile(pose, tile_focal, *picture, pixels, tile_focal * points / halves, local[:, 2:], weights[pixels, None])
        )
    return tiles


def _rotations() -> Float[Tensor, "tiles 3 3"]:
    """As narrow as a photograph. Across a cube's wider faces, the Gaussians beside the camera would smear into haze."""
    angles = [(yaw, pitch) for pitch in (-60, 0, 60) for yaw in range(0, 360, 30)]
    return torch.from_numpy(Rotation.from_euler("YX", angles, degrees=True).as_matrix()).float()
