"""Captures with times: the ball must be where each view's camera and time put it."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import torch
from moving_scenes import ball_at, is_ball, write_moving_capture, write_panoptic, write_video_rig

from lpm_nerfstudio.capture.video import describe_video
from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.plugin import photographs
from lpm_nerfstudio.plugin.cameras import to_views
from lpm_nerfstudio.plugin.dataparser import CaptureParserConfig
from lpm_nerfstudio.plugin.dataset import PinholeDataset
from lpm_nerfstudio.plugin.run_config import LpmDatamanagerConfig
from lpm_nerfstudio.plugin.runs.cameras import store_cameras


def datasets(data, **options):
    parser = CaptureParserConfig(data=data, **options).setup()
    return [PinholeDataset(parser.get_dataparser_outputs(split)) for split in ("train", "test")]


def assert_ball_in_place(dataset):
    views, outputs = to_views(dataset.cameras), dataset._dataparser_outputs
    for index in range(len(dataset)):
        view = views[index]
        ball = outputs.dataparser_scale * outputs.dataparser_transform.numpy() @ [*ball_at(float(view.times)), 1]
        local = view.to_camera(torch.tensor(ball).float())
        seen = np.argwhere(is_ball(dataset.get_numpy_image(index))).mean(0)[::-1] + 0.5
        assert np.abs(view.to_pixels(local[:2] / local[2]).numpy() - seen).max() < 0.6


@pytest.mark.parametrize("factor", [1, 2])
@pytest.mark.parametrize(
    "write",
    [
        write_video_rig,
        lambda folder: write_video_rig(folder, numbers=(1, 2, 9, 10, 11), name="Cam{}.MP4"),
        write_panoptic,
        lambda folder: write_moving_capture(folder, 5, 4, 96, 72, clock=lambda time: 1.8e9 + 3 * time),
    ],
)
def test_every_layout_gives_its_cameras_and_times(write, factor, tmp_path):
    before = sorted(write(tmp_path / "scene").rglob("*"))
    training, held_out = datasets(tmp_path, downscale_factor=factor)
    assert (len(training), len(held_out)) == (16, 4)
    assert held_out.get_numpy_image(0).shape == (72 // factor, 96 // factor, 3)
    assert held_out.cameras.times.flatten().tolist() == pytest.approx([0, 1 / 3, 2 / 3, 1], abs=1e-6)
    middle = to_views(training.cameras).centres.mean(0)
    assert (to_views(held_out.cameras).centres - middle).norm(dim=-1).max() < 0.3  # the first camera
    assert_ball_in_place(training)
    assert_ball_in_place(held_out)
    assert sorted((tmp_path / "scene").rglob("*")) == before


@pytest.mark.parametrize("write", [write_video_rig, write_panoptic])
def test_only_the_first_instants_are_read_if_asked(write, tmp_path):
    _, held_out = datasets(write(tmp_path), max_instants=2)
    assert held_out.cameras.times.flatten().tolist() == [0, 1]
    assert np.array_equal(held_out.get_numpy_image(1), datasets(tmp_path)[1].get_numpy_image(1))


def test_panoptic_points_seed_the_scene(tmp_path):
    np.savez(write_panoptic(tmp_path) / "init_pt_cld.npz", data=[[0, 0, 0, 1, 0.2, 0, 1]] * 5)
    assert datasets(tmp_path)[0].metadata["points3D_rgb"].tolist() == [[255, 51, 0]] * 5


def test_one_frame_without_a_time_is_left_out_but_with_many_the_times_are_ignored(tmp_path, capsys):
    listing = json.loads((path := write_moving_capture(tmp_path) / "transforms.json").read_text())
    del listing["frames"][0]["time"]
    path.write_text(json.dumps(listing))
    assert sum(len(dataset.cameras.times) for dataset in datasets(tmp_path)) == 23
    assert "the time is missing or not a number (1): camera0_000.png" in capsys.readouterr().out
    for frame in listing["frames"][1:4]:
        frame["time"] = None
    path.write_text(json.dumps(listing))
    assert [dataset.cameras.times for dataset in datasets(tmp_path)] == [None, None]
    assert "because these have none (4): camera0_000.png" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("write", "name", "left", "message"),
    [
        (write_video_rig, "cam04.mp4", None, "has 4 videos, but poses_bounds.npy has 5 cameras"),
        (write_video_rig, "cam04.mp4", 500, "cam04.mp4 is cut short"),
        (write_video_rig, "poses_bounds.npy", 200, "poses_bounds.npy is cut short"),
        (write_panoptic, "test_meta.json", 200, "test_meta.json is cut short"),
    ],
)
def test_a_damaged_rig_is_refused(write, name, left, message, tmp_path):
    path = write(tmp_path) / name
    path.unlink() if left is None else path.write_bytes(path.read_bytes()[:left])
    with pytest.raises(UserError, match=message):
        datasets(tmp_path)


def test_frames_that_do_not_fit_in_memory_are_served_all_the_same(tmp_path, monkeypatch, capsys):
    config = LpmDatamanagerConfig(data=write_video_rig(tmp_path), train_cameras_sampling_seed=0)
    monkeypatch.setattr(photographs, "free_memory", lambda: 3e5)
    manager = config.setup()
    for step in [*range(40), 39]:
        camera, batch = manager.next_train(step)
        index = camera.metadata["cam_idx"]
        assert batch["image"].equal(manager.train_dataset.get_image_uint8(index))
        assert camera.metadata["pinhole"].time == manager.train_dataset.cameras.times[index]
    assert "3 of 16 images fit in memory" in capsys.readouterr().out


def test_a_run_takes_its_frames_again_if_the_cache_has_lost_them(tmp_path, cache):
    config = LpmDatamanagerConfig(data=write_video_rig(tmp_path / "scene"))
    first = config.setup()
    expected = first.cached_eval[2]["image"]
    store_cameras(tmp_path, first)
    shutil.rmtree(cache / "frames")
    config.earlier_run, config.data = tmp_path, (tmp_path / "scene").rename(tmp_path / "moved")
    assert config.setup().cached_eval[2]["image"].equal(expected)


def test_a_posed_capture_with_llffs_poses_and_a_stray_video_is_no_rig(tmp_path):
    folder = write_moving_capture(tmp_path / "scene", clock=lambda time: None)
    np.save(folder / "poses_bounds.npy", np.ones((24, 17)))
    (folder / "render.mp4").touch()
    assert len(CaptureParserConfig(data=folder).setup().capture.photographs) == 24


def test_a_video_with_half_the_frame_rate_keeps_time_with_the_others(tmp_path):
    video = write_video_rig(tmp_path / "rig") / "cam04.mp4"
    rate, whole = describe_video(video).frames_per_second, video.rename(tmp_path / "whole.mp4")
    every_other = ["-vf", r"select=not(mod(n\,2))", "-r", str(rate / 2), "-crf", "10"]
    subprocess.run(["ffmpeg", "-nostdin", "-v", "error", "-i", whole, *every_other, "-frames", "2", video], check=True)
    training, _ = datasets(tmp_path / "rig")
    slow = [path.parent.name == "cam04" for path in training.image_filenames]
    assert training.cameras.times[slow].flatten().tolist() == pytest.approx([0, 2 / 3])
    assert_ball_in_place(training)
