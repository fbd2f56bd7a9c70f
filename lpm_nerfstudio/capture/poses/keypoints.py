"""All that finding poses needs of one photograph."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lpm_nerfstudio.capture.images import Header, read_header, read_image
from lpm_nerfstudio.capture.masks import fitted_mask, mask_turns
from lpm_nerfstudio.matching.photographs import shows
from lpm_nerfstudio.matching.sift import sift_features

MOST_PIXELS = 1_500_000
"""Larger photographs are reduced to this."""
PIXELS_PER_KEYPOINT = 200
FEWEST_KEYPOINTS, MOST_KEYPOINTS = 3000, 5000


@dataclass(frozen=True)
class Keypoints:
    path: Path
    header: Header
    size: tuple[int, int]
    """Of the upright picture that they were found in."""
    pixels: np.ndarray
    descriptors: Tensor
    colours: np.ndarray
    wraps_round: bool
    """Whether it looks like a full panorama."""


def find_keypoints(path: Path, mask: Path | None) -> Keypoints:
    header, image = read_header(path), read_image(path)
    scale = min(1, math.sqrt(MOST_PIXELS / (image.width * image.height)))
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    image = image.resize(size, Image.Resampling.BICUBIC, reducing_gap=2)
    colours, grey = np.array(image), np.array(image.convert("L"))
    count = min(max(grey.size // PIXELS_PER_KEYPOINT, FEWEST_KEYPOINTS), MOST_KEYPOINTS)
    features, shown = sift_features(grey, count), None
    if mask:
        full_mask = fitted_mask(mask, mask_turns(mask, header, posed_as_stored=False), header.size)
        shown = torch.from_numpy(np.array(full_mask.resize(size, Image.Resampling.BOX)) == 255)
    kept = shows((torch.from_numpy(colours), shown), features.fractions)
    pixels = features.fractions[kept].double().numpy() * size
    x, y = pixels.astype(int).T
    wraps_round = header.size[0] == 2 * header.size[1] and _edges_meet(grey.astype(float))
    return Keypoints(path, header, size, pixels, features.descriptors[kept], colours[y, x, :3], wraps_round)


def _edges_meet(grey: np.ndarray) -> bool:
    """Whether the first and last columns are about as alike as columns side by side."""
    return bool(np.abs(grey[:, 0] - grey[:, -1]).mean() < 2 * np.abs(np.diff(grey)).mean())
