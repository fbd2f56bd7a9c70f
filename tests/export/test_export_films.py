"""The subject of a capture, the cameras that film it, and `ns-lpm render`."""

import math

import av
import numpy as np
import pytest
import torch
from export_runs import ns_lpm, refusal

from lpm_nerfstudio.export.camera_paths import CameraPath, route, turntable
from lpm_nerfstudio.render.types import Gaussians
from lpm_nerfstudio.subject import Box, find_subject


def cameras(positions, targets):
    positions, targets = np.broadcast_arrays(np.array(positions, float), targets)
    return CameraPath(positions, targets, np.tile([0.0, 0, 1], (len(positions), 1)), 40).views(64, 48)


def arc(first, last):
    angles = np.radians(np.linspace(first, last, 40))
    return cameras(np.stack([4 * np.cos(angles), 4 * np.sin(angles), 0 * angles + 2], axis=1), [0, 0, 0.5])


def gaussians_at(*clouds):
    means = torch.cat(clouds)
    ones = torch.ones(len(means), 4)
    return Gaussians(means, ones, 0.01 * ones[:, :3], ones[:, 0], ones[:, :3], torch.zeros(len(means), 0, 3))


def cloud(count, low, high):
    return torch.tensor(low).float().lerp(torch.tensor(high).float(), torch.rand(count, 3))


def test_the_subject_is_the_object_without_its_floor_or_the_room():
    torch.manual_seed(0)
    crate, floor = cloud(3000, [-0.5, -0.2, 0], [0.5, 0.2, 1]), cloud(30_000, [-6, -6, 0], [6, 6, 0])
    box = find_subject(gaussians_at(crate, floor, cloud(5000, [6, -6, 0], [6, 6, 3])), arc(0, 351))
    assert box.contains(crate).all()
    assert sorted(box.size) == pytest.approx([0.6, 1.2, 1.2], abs=0.1)
    assert box.ground == pytest.approx(0, abs=0.01)


@pytest.mark.parametrize("heading", [(0, 1, 0), (1, 0, 0)])
def test_a_street_has_no_subject(heading):
    torch.manual_seed(0)
    wall, horizon = cloud(5000, [0, 3, 0], [40, 3, 3]), cloud(500, [900, -100, 0], [900, 100, 100])
    positions = np.linspace([0, 0, 1], [30, 0, 1], 50)
    assert find_subject(gaussians_at(wall, horizon), cameras(positions, positions + heading)) is None


@pytest.mark.parametrize(("first", "last", "swept"), [(0, 351, 357), (130, 230, 80)])
def test_a_turntable_shows_the_sides_that_were_photographed(first, last, swept):
    path = turntable(Box((0, 0, 0.5), (0, 0, 0), (1, 1, 1)), arc(first, last), 120)
    azimuths = np.degrees(np.arctan2(path.positions[:, 1], path.positions[:, 0])) % 360
    assert np.ptp(azimuths) == pytest.approx(swept, abs=3)
    assert last > 350 or first < azimuths.min() < azimuths.max() < last
    assert np.hypot(*path.positions[:, :2].T) == pytest.approx(4, abs=0.01)


def test_a_route_follows_shuffled_cameras_smoothly_round_a_corner():
    random = np.random.default_rng(0)
    street = np.concatenate([np.linspace([0, 0, 1], [20, 0, 1], 60), np.linspace([20, 0, 1], [20, 20, 1], 60)])
    shaky = random.permutation(street + random.normal(0, 0.05, street.shape))
    positions = route(cameras(shaky, shaky + np.array([-1, 1, 0])), depth=3).positions[::32]
    distances = np.linalg.norm(positions[:, None] - street, axis=-1)
    assert distances.min(1).max() < 0.8 and distances.min(0).max() < 1.3
    steps = np.diff(positions, axis=0)
    steps /= np.linalg.norm(steps, axis=1, keepdims=True)
    assert (steps[1:] * steps[:-1]).sum(1)[2:-2].min() > math.cos(math.radians(20))


def film(trained, path, *flags):
    size = "--width", 96, "--height", 72, "--seconds", 2, "--fps", 5
    ns_lpm("render", "--load-config", trained, "--output-path", path, *size, *flags)
    with av.open(path) as video:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]).astype(float)


def test_a_turntable_frames_the_subject_on_the_background(trained, tmp_path):
    frames = film(trained, tmp_path / "a.mp4", "--subject", "--background-color", "#20c060")
    assert frames.shape == (10, 72, 96, 3)
    is_background = np.abs(frames - [0x20, 0xC0, 0x60]).max(-1) < 6
    assert is_background[:, :, [0, -1]].all() and is_background[:, 0].all()
    assert (1 - is_background.mean((1, 2))).min() > 0.1
    assert np.abs(frames[0] - frames[5]).mean() > 3


def test_a_fly_through_moves_and_shows_the_scene(trained, tmp_path):
    frames = film(trained, tmp_path / "a.mp4", "--path", "fly-through", "--background-color", "#00ff00")
    assert (frames[..., 1] - frames[..., 0] > 100).mean() < 0.05
    assert np.abs(np.diff(frames[1:], axis=0)).mean((1, 2, 3)).min() > 2


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--width", 101], "even"),
        (["--seconds", 1e9], "at most 3,600"),
        (["--obb-center", 50, 0, 0, "--obb-scale", 1, 1, 1], "holds none"),
    ],
)
def test_a_refused_film_leaves_the_earlier_one(trained, tmp_path, flags, phrase):
    (tmp_path / "a.mp4").write_text("an earlier film")
    assert phrase in refusal("render", "--load-config", trained, "--output-path", tmp_path / "a.mp4", *flags)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["an earlier film"]
