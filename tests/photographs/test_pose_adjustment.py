"""Cameras around a cloud of points, spoilt in known ways."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from wall_scene import wall_pictures, wall_views

from lpm_nerfstudio.photographs.poses import adjust
from lpm_nerfstudio.photographs.tracks import find_tracks
from lpm_nerfstudio.views import Tracks, Views

POINTS = torch.from_numpy(np.random.default_rng(0).uniform(-1.2, 1.2, (300, 3))).float()


def orbit(steps, degrees=0.0, focal=400.0):
    """`degrees` turn each camera about its own axes."""
    rotations = Rotation.from_euler("yx", np.c_[0.2 * steps, 0.3 * np.sin(steps)])
    turns = Rotation.from_rotvec(np.zeros((len(steps), 3)) + degrees, degrees=True)
    poses = torch.eye(4).repeat(len(steps), 1, 1)
    poses[:, :3] = torch.from_numpy(np.dstack([(turns * rotations).as_matrix(), turns.apply([0, 0, 4.0])]))
    intrinsics = torch.tensor([[focal, 0, 200], [0, focal, 150], [0, 0, 1]]).repeat(len(steps), 1, 1)
    return Views(poses, intrinsics, torch.tensor([400, 300]).repeat(len(steps), 1))


def pixels_of(views):
    seen = views[:, None].to_camera(POINTS)
    return views[:, None].to_pixels(seen[..., :2] / seen[..., 2:])


STEPS = np.arange(24.0)
TRUE, HELD_OUT = orbit(STEPS), orbit(STEPS[::4] + 0.5)
JITTER = np.random.default_rng(1).normal(0, 0.3, (24, 3))


def tracks_for(views, noise=0.3):
    """One sighting in twenty is a false match."""
    random = torch.Generator().manual_seed(0)
    errors = noise * torch.randn(24, 300, 2, generator=random)
    errors[:, ::20] *= 60
    view_ids, point_ids = torch.cartesian_prod(torch.arange(24), torch.arange(300)).T
    return Tracks(7 * point_ids, view_ids, views[:, None].to_plane(pixels_of(TRUE) + errors).flatten(0, 1))


def miss(views, truth):
    return float((pixels_of(views) - pixels_of(truth)).norm(dim=-1).mean())


@pytest.mark.parametrize("noise", [0.1, 0.8])
def test_good_poses_are_left_alone(noise):
    assert adjust(TRUE, tracks_for(TRUE, noise)) is None


@pytest.mark.parametrize("degrees", [JITTER, np.outer(STEPS == 5, [1, 0.5, 0])], ids=["all", "one"])
def test_turned_cameras_come_back_in_the_frame_of_the_held_out_ones(degrees):
    given = orbit(STEPS, degrees)
    adjustment = adjust(given, tracks_for(given))
    assert miss(given[5:6], TRUE[5:6]) > 1 and miss(adjustment.after, TRUE) < 0.15
    assert miss(adjustment.carried(HELD_OUT), HELD_OUT) < 0.15
    assert adjustment.moved[5] == pytest.approx(miss(given[5:6], TRUE[5:6]), rel=0.4)


def test_a_wrong_focal_length_is_put_right_in_the_held_out_cameras_too():
    given = orbit(STEPS, focal=425.0)
    adjustment = adjust(given, tracks_for(given))
    for views in adjustment.after, adjustment.carried(orbit(STEPS[::4] + 0.5, focal=425.0)):
        assert (views.focal_lengths - 400).abs().max() < 2


def test_a_view_with_few_sightings_keeps_its_pose():
    given = orbit(STEPS, JITTER)
    tracks = tracks_for(given)
    kept = (tracks.views != 23) | (tracks.point_ids < 35)
    after = adjust(given, Tracks(*(values[kept] for values in vars(tracks).values()))).after
    assert after.world_to_camera[23].equal(given.world_to_camera[23]) and miss(after[:23], TRUE[:23]) < 0.15
    assert adjust(given, Tracks(torch.arange(24), torch.arange(24), torch.zeros(24, 2))) is None


def test_tracks_are_found_only_for_poses_that_look_wrong(tmp_path, monkeypatch):
    monkeypatch.setenv("LPM_CACHE_DIR", str(tmp_path))
    views, wall = wall_views(10), POINTS * torch.tensor([2, 1, 0])
    photographs = [((255 * image).byte(), None) for image in wall_pictures(views)]
    assert find_tracks(views, photographs.__getitem__, wall) is None
    turned = views.world_to_camera.clone()
    turned[:, :3] = (
        torch.from_numpy(Rotation.from_rotvec(3 * JITTER[:10], degrees=True).as_matrix()).float() @ turned[:, :3]
    )
    tracks = find_tracks(replace(views, world_to_camera=turned), photographs.__getitem__, wall)
    places = views.centres[tracks.views, :2] + 4 * tracks.points
    same = tracks.point_ids[:, None] == tracks.point_ids
    assert tracks.point_ids.bincount().max() > 3 and torch.cdist(places, places)[same].quantile(0.98) < 0.03
