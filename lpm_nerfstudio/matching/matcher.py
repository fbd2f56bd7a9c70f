"""The interface that every matcher has, and its use on one pair of views."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from lpm_nerfstudio.matching.geometry import agree_with_poses
from lpm_nerfstudio.matching.images import ImageReader, MaskedImage, shows
from lpm_nerfstudio.views import Views

FEWEST_MATCHES = 8
"""Unrelated views yield a few matches that fit the poses by chance."""
VIEWS_IN_MEMORY = 256


@dataclass(frozen=True)
class Features:
    """The keypoints of one photograph."""

    fractions: Float[Tensor, "keypoints 2"]
    """Positions as fractions of the width and height, on the CPU."""
    descriptors: Shaped[Tensor, "keypoints ..."]
    size: Int[Tensor, "2"]
    """Width and height of the image in which they were found."""


class Matcher(Protocol):
    def describe(self, view: int, photograph: MaskedImage) -> Features: ...

    def pair(self, first: Features, second: Features) -> Int[Tensor, "matches 2"]:
        """Indices of keypoints that look alike, on the CPU. Each side has at least `FEWEST_MATCHES` keypoints."""
        ...


PairMatcher = Callable[[int, int], Float[Tensor, "matches 2 2"]]
"""From two views to their matches that agree with the poses, as points on the two image planes."""


def usable_features(matcher: Matcher, view: int, photograph: MaskedImage) -> Features:
    """Without those on masked or transparent pixels."""
    features = matcher.describe(view, photograph)
    kept = shows(photograph, features.fractions)
    return Features(features.fractions[kept], features.descriptors[kept], features.size)


def pair_matcher(matcher: Matcher, views: Views, photographs: ImageReader) -> PairMatcher:
    @lru_cache(VIEWS_IN_MEMORY)
    def features_of(view: int) -> Features:
        return usable_features(matcher, view, photographs(view))

    def match_pair(first: int, second: int) -> Float[Tensor, "matches 2 2"]:
        return _verified(matcher, views[torch.tensor([first, second])], features_of(first), features_of(second))

    return match_pair


def _verified(matcher: Matcher, pair: Views, first: Features, second: Features) -> Float[Tensor, "matches 2 2"]:
    nothing = torch.empty(0, 2, 2)
    if min(len(first.fractions), len(second.fractions)) < FEWEST_MATCHES:
        return nothing
    indices = matcher.pair(first, second)
    fractions = torch.stack([first.fractions[indices[:, 0]], second.fractions[indices[:, 1]]], dim=1)
    points = pair.to_plane(fractions * pair.sizes).float()
    points = points[agree_with_poses(pair, points)]
    return points if len(points) >= FEWEST_MATCHES else nothing
