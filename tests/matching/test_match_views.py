import subprocess
import sys

import matching_scenes as scenes
import numpy as np
import pytest
import torch
from matching_scenes import match

from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.matching import sift
from lpm_nerfstudio.matching.config import MatchingConfig
from lpm_nerfstudio.matching.match import choose_matcher
from lpm_nerfstudio.views import Views

weight_free = pytest.mark.parametrize("matcher", ["sift", "tracks"])


def match_plane(views, matcher, photographs=None):
    tracks = scenes.tracks_of(views, scenes.points_on_plane())
    return match(views, photographs or scenes.photographs_of_plane(views), matcher, tracks=tracks)


@weight_free
def test_matches_follow_the_homography_between_views_of_different_sizes(matcher):
    views = scenes.around_origin(sizes=[(200, 150), (241, 301), (320, 200)])
    matches = match_plane(views, matcher)
    pairs, counts = matches.views.unique_consecutive(dim=0, return_counts=True)
    assert pairs.tolist() == [[0, 1], [0, 2], [1, 2]]
    assert counts.min() > 80
    errors = scenes.errors_on_plane(views, matches)
    assert np.median(errors) < 0.3
    assert np.mean(errors < 2) > 0.98


def test_sift_puts_keypoints_at_pixel_centres():
    """With one camera upside down, an offset common to both images adds up instead of cancelling."""
    views = scenes.around_origin(2)
    views.world_to_camera[1, :2] *= -1
    assert np.median(scenes.errors_on_plane(views, match_plane(views, "sift"))) < 0.25


def test_large_photographs_are_matched_in_their_own_coordinates():
    views = scenes.around_origin(2, sizes=(1500, 301))
    errors = scenes.errors_on_plane(views, match_plane(views, "sift"))
    assert len(errors) > 100
    assert np.median(errors) < 1


def test_sift_recovers_the_measured_disparity_of_a_real_pair():
    views, photographs, disparities = scenes.motorcycle()
    errors = scenes.disparity_errors(views, match(views, photographs), disparities)
    assert len(errors) > 800
    assert np.mean(errors < 2) > 0.9


def test_tracks_give_every_point_that_both_views_saw():
    views = scenes.around_origin(2)
    tracks = scenes.tracks_of(views, scenes.points_on_plane())
    first, second = (set(tracks.point_ids[tracks.views == view].tolist()) for view in (0, 1))
    assert len(match_plane(views, "tracks")) == len(first & second) < len(first)


@weight_free
@pytest.mark.parametrize("hidden_by", ["mask", "alpha"])
def test_hidden_pixels_give_no_match(matcher, hidden_by):
    views = scenes.around_origin(2)
    photographs = scenes.photographs_of_plane(views)
    image = photographs[1][0]
    shown = (torch.arange(200) >= 90).expand(150, 200)
    with_alpha = torch.cat([image, 255 * shown[..., None].byte()], dim=-1)
    photographs[1] = (image, shown) if hidden_by == "mask" else (with_alpha, None)
    columns = views.to_pixels(match_plane(views, matcher, photographs).points)[:, 1, 0]
    assert 90 <= columns.min() < 100


def test_a_view_with_a_wrong_pose_gets_no_match():
    views = scenes.around_origin()
    photographs = scenes.photographs_of_plane(views)
    views.world_to_camera[2, 1, 3] += 0.5
    assert match(views, photographs).views.unique().tolist() == [0, 1]


@pytest.mark.parametrize("seed_points", [None, torch.empty(0, 3), scenes.points_on_plane()])
@pytest.mark.parametrize("trouble", ["one view", "tripod", "blank", "masked", "tiny"])
def test_nothing_to_match_is_an_empty_result(trouble, seed_points):
    views = {
        "one view": scenes.around_origin(1),
        "tripod": scenes.cameras((0, 0, -4), [(0, 0, 0), (0.5, 0, 0), (1, 0, 0)]),
        "tiny": scenes.around_origin(sizes=(3, 2)),
    }.get(trouble, scenes.around_origin())
    photographs = [
        (image * (trouble != "blank"), torch.full(image.shape[:2], trouble != "masked"))
        for image, _ in scenes.photographs_of_plane(views)
    ]
    matches = match(views, photographs, seed_points=seed_points)
    assert (matches.views.shape, matches.views.dtype) == ((0, 2), torch.long)
    assert (matches.points.shape, matches.points.dtype) == ((0, 2, 2), torch.float32)


def test_the_cache_serves_the_same_inputs_and_no_others(monkeypatch):
    made = []
    real = sift.SiftMatcher
    monkeypatch.setattr(sift, "SiftMatcher", lambda: made.append(1) or real())
    views = scenes.around_origin(2)
    photographs = scenes.photographs_of_plane(views)
    first, again = match(views, photographs), match(views, photographs)
    assert len(made) == 1
    assert len(first) > 0
    assert torch.equal(first.points, again.points)
    assert torch.equal(first.views, again.views)

    image = photographs[1][0]
    retouched = image.clone()
    retouched[77, 33, 1] ^= 1
    match(views, [photographs[0], (retouched, None)])
    match(views, [photographs[0], (image, image[..., 0] > 9)])
    match(Views(views.world_to_camera + 1e-4, views.intrinsics, views.sizes), photographs)
    match(Views(views.world_to_camera, views.intrinsics * 1.001, views.sizes), photographs)
    match(views, photographs, neighbours=1)
    match(views, photographs, seed_points=scenes.points_on_plane())
    assert len(made) == 7


@pytest.mark.parametrize(("has_tracks", "expected"), [(True, "tracks"), (False, "sift")])
def test_auto_needs_no_weights_on_a_cpu(has_tracks, expected):
    assert choose_matcher(MatchingConfig(), has_tracks=has_tracks)[0] == expected


@pytest.mark.parametrize(
    ("config", "message"), [(MatchingConfig("tracks"), "COLMAP"), (MatchingConfig(neighbours=0), "at least 1")]
)
def test_settings_that_cannot_be_met_are_explained(config, message):
    with pytest.raises(UserError, match=message):
        choose_matcher(config, has_tracks=False)


def test_the_config_imports_nothing_heavy():
    script = "import sys, lpm_nerfstudio.matching.config; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"cv2", "kornia", "numba", "pycolmap", "scipy", "torch"} & set(modules)
