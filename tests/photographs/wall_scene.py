"""A textured wall at z = 0, whose photographs and depths are known exactly."""

import cv2
import numpy as np
import torch

from lpm_nerfstudio.photographs.cells import Comparison
from lpm_nerfstudio.photographs.config import PhotographsConfig
from lpm_nerfstudio.photographs.corrections import Corrections
from lpm_nerfstudio.views import Views

WIDTH, HEIGHT, FOCAL, DISTANCE = 160, 120, 160.0, 4.0


def wall_views(count=20, shift=0.0):
    """Parallel cameras, in a row that zigzags."""
    steps = torch.arange(count) + shift
    poses = torch.eye(4).repeat(count, 1, 1)
    poses[:, :3, 3] = torch.stack([2 - 4 * steps / count, 0.4 * (2.4 * steps).sin(), DISTANCE + 0 * steps], dim=1)
    intrinsics = torch.tensor([[FOCAL, 0, WIDTH / 2], [0, FOCAL, HEIGHT / 2], [0, 0, 1]]).repeat(count, 1, 1)
    return Views(poses, intrinsics, torch.tensor([WIDTH, HEIGHT]).repeat(count, 1))


def wall_pictures(views):
    random = np.random.default_rng(0)
    layers = [cv2.resize(random.uniform(-1, 1, (side, side, 3)), (400, 400)) for side in (12, 50, 200)]
    texture = (0.4 + 0.1 * sum(layers)).astype(np.float32)  # a texel for each pixel
    middles = (200 + FOCAL / DISTANCE * views.centres[:, :2]).tolist()
    return torch.from_numpy(np.stack([cv2.getRectSubPix(texture, (WIDTH, HEIGHT), middle) for middle in middles]))


def surveyed(views, photographs, renderings, usable=None, times=2):
    corrections = Corrections(PhotographsConfig(exposure=True, passers_by=True, blur=True), len(views))
    depth = torch.full((HEIGHT, WIDTH, 1), DISTANCE)
    usable = torch.ones(len(views), HEIGHT, WIDTH, 1) if usable is None else usable
    for _ in range(times):
        corrections.survey(views, lambda view: Comparison(photographs[view], renderings[view], depth, usable[view]))
    return corrections
