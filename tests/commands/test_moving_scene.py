"""`splatfacto-lpm-spacetime` on a flying ball, through the commands that a user would run."""

import copy
import itertools
import json
import math
import re
import shutil

import numpy as np
import pytest
import torch
from export_runs import export, ns_lpm, refusal
from moving_scenes import RADIUS, ball_at, is_ball, write_moving_capture
from nerfstudio.scripts import train as ns_train
from nerfstudio.scripts.exporter import ExportGaussianSplat
from nerfstudio.scripts.render import RenderCameraPath
from PIL import Image
from plyfile import PlyData
from viewer_page import control, viewer, viewport, wait_until

from lpm_nerfstudio.export.command import Settings
from lpm_nerfstudio.export.command import export as export_run
from lpm_nerfstudio.plugin.methods import splatfacto_lpm, splatfacto_lpm_spacetime
from lpm_nerfstudio.plugin.stored_run import StoredRun
from measure_motion import moving_pixels, moving_scores

pytestmark = pytest.mark.slow


def train(capture, output, steps, method=splatfacto_lpm_spacetime, **settings):
    config = copy.deepcopy(method.config)
    config.data, config.output_dir, config.max_num_iterations, config.vis = capture, output, steps, "tensorboard"
    vars(config.pipeline.model).update(num_downscales=0, max_gs_num=2500, **settings)
    ns_train.main(config)
    return config.get_base_dir() / "config.yml"


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    return write_moving_capture(tmp_path_factory.mktemp("capture"), cameras=7, instants=5)


@pytest.fixture(scope="module")
def run(capture, tmp_path_factory):
    return train(capture, tmp_path_factory.mktemp("run"), 600)


@pytest.fixture(scope="module")
def orphan(run, tmp_path_factory):
    """The same run, with its capture gone."""
    config = shutil.copytree(run.parent, tmp_path_factory.mktemp("orphan") / "run") / "config.yml"
    config.write_text(re.sub(r"- capture\d+", "- gone", config.read_text()))
    return config


def ball_in(ply):
    """The middle of the red Gaussians."""
    vertices = PlyData.read(ply)["vertex"]
    weights = (vertices["f_dc_0"] > vertices["f_dc_1"] + 1.5) / (1 + np.exp(-vertices["opacity"]))
    return np.array([np.average(vertices[axis], weights=weights) for axis in "xyz"])


def test_it_beats_the_static_host_where_things_move(capture, run, tmp_path):
    static = train(capture, tmp_path, 600, splatfacto_lpm)
    assert moving_scores(StoredRun(run))["psnr"] > moving_scores(StoredRun(static))["psnr"] + 3
    assert "do not move" in refusal("export", "--load-config", static, "--output-path", tmp_path / "a.ply", "--time", 1)


def test_moving_pixels_are_those_that_the_ball_crosses(capture):
    frames = np.array([Image.open(path) for path in sorted(capture.glob("camera0_*"))])
    moving, crossed = moving_pixels(torch.tensor(frames) / 255).numpy(), is_ball(frames).any(0)
    assert moving[crossed].mean() > 0.95
    assert moving.sum() < 1.4 * crossed.sum()


@pytest.mark.parametrize("strategy", ["default", "mcmc"])
def test_every_growth_rule_grows_it(strategy, capture, tmp_path):
    config = train(capture, tmp_path, 130, strategy=strategy, refine_every=20, stop_split_at=100)
    summary = json.loads((config.parent / "summary.json").read_text())
    assert summary["gaussians"] > 600
    assert summary["psnr"] > 15


def test_a_capture_without_times_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="have no times"):
        train(write_moving_capture(tmp_path / "still", clock=lambda time: None), tmp_path, 10)


def test_a_sequence_follows_the_ball_and_is_scored_as_the_run_was(run, tmp_path):
    printed = export(run, tmp_path / "ball.ply", "--frames", 5, "--coordinates", "capture")
    for frame in range(5):
        assert np.linalg.norm(ball_in(tmp_path / f"ball_{frame:05}.ply") - ball_at(frame / 4)) < RADIUS
    scores = [float(score) for score in re.findall(r"On 1 held-out views, .*The run itself: ([\d.]+)", printed)]
    assert np.mean(scores) == pytest.approx(json.loads((run.parent / "summary.json").read_text())["psnr"], abs=0.02)

    export(run, tmp_path / "ball.ply", "--frames", 3, "--no-score")
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"ball_{frame:05}.ply" for frame in range(3)]


def test_a_viewer_shows_nothing_that_a_rigs_near_plane_hid(run, tmp_path):
    stored = StoredRun(run)
    gaussians, camera = stored.gaussians, stored.held_out.views[0]
    gaussians.means[0] = camera.centres + camera.rotations[2] * stored.model.near_plane / 2
    gaussians.scales[0], gaussians.opacities[0] = stored.model.near_plane / 4, 0.9
    trained = stored.scores(gaussians, by_host=True)["psnr"]
    assert stored.scores(gaussians)["psnr"] < trained - 3
    assert stored.scores(export_run(stored, tmp_path / "a.ply", Settings()).gaussians)["psnr"] > trained - 0.2


def test_an_instant_between_frames_shrinks_without_the_capture(orphan, tmp_path):
    flags = "--time", 0.875, "--coordinates", "capture", "--max-gaussians", 700, "--refit-steps", 30
    assert "no view of this instant" in export(orphan, tmp_path / "ball.ply", *flags)
    assert len(PlyData.read(tmp_path / "ball.ply")["vertex"]) == 700
    assert np.linalg.norm(ball_in(tmp_path / "ball.ply") - ball_at(0.875)) < RADIUS
    assert "from 0 to 1" in refusal("export", "--load-config", orphan, "--output-path", "a.ply", "--time", 12)


def test_ns_export_writes_the_first_instant(orphan, tmp_path):
    ExportGaussianSplat(orphan, tmp_path).main()
    export(orphan, tmp_path / "ours.ply", "--time", 0, "--coordinates", "nerfstudio", "--no-score")
    np.testing.assert_allclose(ball_in(tmp_path / "splat.ply"), ball_in(tmp_path / "ours.ply"), atol=1e-3)


def test_a_camera_path_plays_time(capture, orphan, tmp_path):
    pose = torch.load(orphan.parent / "cameras.pt")["test"]["cameras"]["camera_to_worlds"][0].flatten().tolist()
    camera = {"camera_to_world": [*pose, 0, 0, 0, 1], "fov": math.degrees(2 * math.atan(24 / (1.3 * 64)))}
    cameras = [camera | {"render_time": time} for time in (0.0, 1.0)]
    path = {"render_width": 64, "render_height": 48, "seconds": 1, "camera_path": cameras}
    (tmp_path / "path.json").write_text(json.dumps(path))
    options = {"camera_path_filename": tmp_path / "path.json", "output_format": "images", "image_format": "png"}
    RenderCameraPath(orphan, tmp_path / "frames", **options).main()
    for frame, name in zip(
        sorted((tmp_path / "frames").iterdir()), ("camera0_000.png", "camera0_004.png"), strict=True
    ):
        drawn, true = (is_ball(np.array(Image.open(path))) for path in (frame, capture / name))
        assert (drawn & true).sum() > 0.7 * (drawn | true).sum()


def test_the_report_draws_each_view_at_its_time(run, tmp_path):
    ns_lpm("report", "--load-config", run, "--output-path", tmp_path / "report.html")
    assert (
        f"{json.loads((run.parent / 'summary.json').read_text())['psnr']:.2f}" in (tmp_path / "report.html").read_text()
    )


def test_the_viewers_slider_moves_the_ball(orphan, page, tmp_path):
    waits = itertools.count(500, 500)  # longer at each try, for a busy machine

    def column_at(time):
        slider.fill(time)
        page.wait_for_timeout(next(waits))
        ball = np.argwhere(is_ball(viewport(page, tmp_path / "viewer.png")))
        return ball.mean(0)[1] if len(ball) > 100 else math.nan

    with viewer(page, ["ns-viewer", "--load-config", orphan], tmp_path / "viewer.log"):
        slider = control(page, "Time")
        wait_until(lambda: column_at("0") + 50 < column_at("1"))
