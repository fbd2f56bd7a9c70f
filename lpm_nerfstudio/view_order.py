"""An order of the training views in which any few that follow each other are spread over the capture.

Adam averages over its last few steps. In a shuffled order those often show one part of the scene, and miss another.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from scipy.spatial import KDTree

from lpm_nerfstudio.views import Views

GOLDEN = (math.sqrt(5) - 1) / 2


def spread_passes(views: Views, seed: int) -> Iterator[list[int]]:
    """Endless passes that each hold every view once. They take golden-ratio strides along a tour of the cameras."""
    centres = views.centres - views.centres.mean(0)
    features = [centres / centres.norm(dim=-1).mean().clamp(min=1e-12), views.rotations[:, 2]]
    if views.times is not None:
        features.append(4 * views.times[:, None])  # as long as the scene is wide, and longer
    tour = KDTree(torch.cat(features, dim=-1).cpu(), leafsize=1).indices
    random, strides = np.random.default_rng(seed), GOLDEN * np.arange(len(tour))
    while True:
        # Each pass starts afresh, or what recurs every so many steps could keep meeting the same views.
        places = (random.random() + strides) % 1
        yield tour[places.argsort().argsort()].tolist()
