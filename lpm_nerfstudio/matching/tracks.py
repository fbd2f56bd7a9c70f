"""Matches that the capture's reconstruction already holds."""

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from lpm_nerfstudio.matching.images import MaskedImage
from lpm_nerfstudio.matching.matcher import Features
from lpm_nerfstudio.views import Tracks, Views


class TrackMatcher:
    """A keypoint is a sighting, and its descriptor the number of the 3D point."""

    def __init__(self, tracks: Tracks, views: Views) -> None:
        self._tracks = Tracks(tracks.point_ids.cpu(), tracks.views.cpu(), tracks.points.cpu())
        self._views = views
        counts = self._tracks.views.bincount(minlength=len(views))
        self._sightings = self._tracks.views.argsort(stable=True).split(counts.tolist())

    def describe(self, view: int, photograph: MaskedImage) -> Features:
        sightings, camera = self._sightings[view], self._views[view]
        fractions = camera.to_pixels(self._tracks.points[sightings]) / camera.sizes
        return Features(fractions, self._tracks.point_ids[sightings], camera.sizes)

    def pair(self, first: Features, second: Features) -> Int[Tensor, "matches 2"]:
        _, *indices = np.intersect1d(first.descriptors.numpy(), second.descriptors.numpy(), return_indices=True)
        return torch.from_numpy(np.stack(indices, axis=1))
