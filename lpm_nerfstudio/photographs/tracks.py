"""Tracks for a capture that has none. Training's own matches would not do: they are kept only if they fit the poses."""

from collections.abc import Iterator
from functools import lru_cache

import cv2
import numpy as np
import torch
from jaxtyping import Float
from rich.progress import track
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torch.nn import functional

from lpm_nerfstudio.matching.depths import scene_depths
from lpm_nerfstudio.matching.images import ImageReader
from lpm_nerfstudio.matching.match import joined
from lpm_nerfstudio.matching.matcher import VIEWS_IN_MEMORY, Features, usable_features
from lpm_nerfstudio.matching.neighbours import neighbour_pairs
from lpm_nerfstudio.matching.sift import SiftMatcher
from lpm_nerfstudio.matching.stored import stored_matches
from lpm_nerfstudio.views import Matches, Tracks, Views

_NEIGHBOURS = 5
_PAIRS_TRIED = 8
_FEWEST_MATCHES = 30
_TOLERANCE = 1.0  # pixels, at the size that is matched
_SUSPECT = 2.0
"""A pair whose matches lie this many times further from its poses' epipolar lines than from the best ones."""


def find_tracks(views: Views, photograph: ImageReader, seed_points: Float[Tensor, "points 3"] | None) -> Tracks | None:
    """None if a few pairs of views, spread over the capture, all agree with their poses."""

    def inputs() -> Iterator[Tensor | None]:
        yield from (views.world_to_camera, views.intrinsics, seed_points)
        for view in range(len(views)):
            yield from photograph(view)

    matches = stored_matches("for poses", inputs(), lambda: _match_if_suspect(views, photograph, seed_points))
    return _chained(matches) if len(matches) else None


def _match_if_suspect(views: Views, photograph: ImageReader, seed_points: Tensor | None) -> Matches:
    matcher = SiftMatcher()

    @lru_cache(VIEWS_IN_MEMORY)
    def features(view: int) -> Features:
        return usable_features(matcher, view, photograph(view))

    def match(first: int, second: int) -> tuple[Float[Tensor, "matches 2 2"], bool]:
        """Those that fit some motion of the camera, and whether it is clearly another than the poses say."""
        both, pair = (features(first), features(second)), views[torch.tensor([first, second])]
        nothing = torch.empty(0, 2, 2), False
        if min(len(each.fractions) for each in both) < _FEWEST_MATCHES:
            return nothing
        chosen = zip(both, matcher.pair(*both).T, strict=True)
        points = pair.to_plane(torch.stack([each.fractions[rows] for each, rows in chosen], 1) * pair.sizes).float()
        if len(points) < _FEWEST_MATCHES:
            return nothing
        focal = float(pair.focal_lengths[0, 0] * both[0].size[0] / pair.sizes[0, 0])
        ours, theirs = (focal * points).transpose(0, 1).numpy()
        try:
            best, fits = cv2.findFundamentalMat(ours, theirs, cv2.USAC_DEFAULT, _TOLERANCE)
        except cv2.error:  # Some matches that fit no motion fail an assertion.
            return nothing
        if best is None or fits.sum() < _FEWEST_MATCHES:
            return nothing
        points = points[fits.ravel() > 0]
        motion = pair.world_to_camera[1] @ pair.world_to_camera[0].inverse()
        given = torch.linalg.cross(motion[:3, 3:], motion[:3, :3], dim=0)
        noise = _epipolar_error(torch.from_numpy(best).float(), focal * points)
        return points, focal * _epipolar_error(given, points) > _SUSPECT * noise

    depths = scene_depths(views, seed_points, lambda first, second: match(first, second)[0])
    pairs = neighbour_pairs(views, depths, _NEIGHBOURS).tolist()
    if not any(match(*pair)[1] for pair in pairs[:: len(pairs) // _PAIRS_TRIED + 1]):
        return joined({})
    return joined({(a, b): match(a, b)[0] for a, b in track(pairs, description="Checking the poses")})


def _epipolar_error(fundamental: Float[Tensor, "3 3"], points: Float[Tensor, "matches 2 2"]) -> float:
    first, second = functional.pad(points, (0, 1), value=1.0).unbind(1)
    lines = first @ fundamental.T
    return float(((lines * second).sum(-1).abs() / lines[:, :2].norm(dim=-1)).median())


def _chained(matches: Matches) -> Tracks:
    """Joins the matches that share a keypoint, and drops the chains that come back to a view at another place."""
    ends = torch.cat([matches.views[..., None].float(), matches.points], dim=-1).flatten(0, 1).numpy()
    keypoints, numbers = np.unique(ends, axis=0, return_inverse=True)
    links = coo_array((np.ones(len(matches)), numbers.reshape(-1, 2).T), shape=(len(keypoints),) * 2)
    point_ids = torch.from_numpy(connected_components(links, directed=False)[1]).long()
    views, points = torch.from_numpy(keypoints[:, 0]).long(), torch.from_numpy(keypoints[:, 1:])
    sightings, counts = (point_ids << 32 | views).unique(return_counts=True)
    kept = ~torch.isin(point_ids, sightings[counts > 1] >> 32)
    return Tracks(point_ids[kept], views[kept], points[kept])
