"""SIFT keypoints, paired by mutual nearest neighbours. Needs no weights."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import cv2
import numpy as np
import torch
from jaxtyping import Float, Int, UInt8
from torch import Tensor

from lpm_nerfstudio.matching.images import MaskedImage, reduced
from lpm_nerfstudio.matching.matcher import Features
from lpm_nerfstudio.render.threads import most_threads

KEYPOINTS = 3000
CONTRAST_THRESHOLD = 0.01
"""A quarter of OpenCV's default, to reach into plain and blurred areas."""
DISTANCE_RATIO = 0.85
"""Looser than Lowe's 0.8, since geometry removes most of the wrong matches."""
_CELLS = 150
_ROWS_AT_ONCE = 256


class SiftMatcher:
    def describe(self, view: int, photograph: MaskedImage) -> Features:
        grey = (255 * reduced(photograph).mean(0)).round().byte().numpy()
        return sift_features(grey, KEYPOINTS)

    def pair(self, first: Features, second: Features) -> Int[Tensor, "matches 2"]:
        return mutual_neighbours(first.descriptors, second.descriptors)


def sift_features(grey: UInt8[np.ndarray, "height width"], count: int, *, evenly: bool = False) -> Features:
    """The strongest `count` keypoints or, if `evenly`, the strongest of each part of the picture in turn."""
    # OpenCV would take every core, whatever OMP_NUM_THREADS says.
    cv2.setNumThreads(most_threads())
    # Without the precise upscale every keypoint is a quarter of a pixel off.
    sift = cv2.SIFT.create(0 if evenly else count, contrastThreshold=CONTRAST_THRESHOLD, enable_precise_upscale=True)
    if evenly:
        keypoints, descriptors = sift.compute(grey, _spread(sift.detect(grey), grey.size)[:count])
    else:
        keypoints, descriptors = sift.detectAndCompute(grey, None)  # type: ignore[call-overload]
    size = torch.tensor(grey.shape[::-1])
    if not keypoints:
        return Features(torch.empty(0, 2), torch.empty(0, 128, dtype=torch.uint8), size)
    pixels = torch.as_tensor(cv2.KeyPoint.convert(keypoints)) + 0.5
    return Features(pixels / size, torch.from_numpy(descriptors).byte(), size)


def _spread(keypoints: Sequence[cv2.KeyPoint], area: int) -> list[cv2.KeyPoint]:
    """The strongest of every cell of a grid, then the second strongest, and so on."""
    strongest, side = sorted(keypoints, key=lambda keypoint: -keypoint.response), (area / _CELLS) ** 0.5
    turns: defaultdict[tuple[float, float], Iterator[int]] = defaultdict(itertools.count)
    return sorted(strongest, key=lambda keypoint: next(turns[keypoint.pt[0] // side, keypoint.pt[1] // side]))


def mutual_neighbours(first: UInt8[Tensor, "m 128"], second: UInt8[Tensor, "n 128"]) -> Int[Tensor, "matches 2"]:
    """Indices of descriptors that are nearest to each other, and clearly nearer than the next. Neither may be empty."""
    others, best_of_columns, found = _root_sift(second).T, np.zeros(len(second), np.float32), []
    # A few rows of similarities stay in the processor's cache, and NumPy searches them far quicker than torch.
    for block in np.array_split(_root_sift(first), len(first) // _ROWS_AT_ONCE + 1):
        similarity, rows = block @ others, np.arange(len(block))
        np.maximum(best_of_columns, similarity.max(0), out=best_of_columns)
        columns = similarity.argmax(1)
        best = similarity[rows, columns]
        similarity[rows, columns] = 0
        found.append((columns, best, similarity[rows, similarity.argmax(1)]))
    columns, best, next_best = map(np.concatenate, zip(*found, strict=True))
    # The squared distance between unit vectors is 2 (1 - similarity).
    distinct = (1 - best).clip(min=1e-6) < DISTANCE_RATIO**2 * (1 - next_best)
    rows = np.flatnonzero(distinct & (best == best_of_columns[columns]))
    return torch.from_numpy(np.stack([rows, columns[rows]], axis=1))


def _root_sift(descriptors: UInt8[Tensor, "keypoints 128"]) -> Float[np.ndarray, "keypoints 128"]:
    """Unit vectors whose dot product is the Hellinger kernel, which compares histograms better."""
    histograms = descriptors.numpy().astype(np.float32)
    return np.sqrt(histograms / histograms.sum(1, keepdims=True).clip(min=1))
