"""The real commands, on the run that a small `ns-lpm demo` leaves. It runs ns-train, and ns-lpm render and export."""

import dataclasses
import json
import re
import subprocess
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from PIL import Image
from plyfile import PlyData
from viewer_page import choose, number_after, share_near, share_of_wood, viewer, viewport, wait_until

from lpm_nerfstudio.bench.speed.plan import SIZES
from lpm_nerfstudio.bench.speed.suite import Suite

STEPS, WIDTH, HEIGHT = 500, 96, 72
PLASMA_PURPLE = (140, 30, 150)


def run(*command):
    done = subprocess.run(list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def psnr(first, second):
    return -10 * np.log10(np.mean((np.asarray(first) / 255 - np.asarray(second) / 255) ** 2))


@pytest.fixture(scope="module")
def demo(tmp_path_factory, commands_on_path):
    folder = tmp_path_factory.mktemp("demo") / "a [bold]name; with $pace"
    printed = run("ns-lpm", "demo", "--output-dir", folder, "--steps", STEPS, "--width", WIDTH)
    (config,) = folder.rglob("config.yml")
    photographs = [np.array(Image.open(path)) for path in sorted((folder / "scene/images").iterdir())]
    summary = json.loads(config.with_name("summary.json").read_text())
    return SimpleNamespace(folder=folder, printed=printed, config=config, photographs=photographs, summary=summary)


def test_ns_eval_scores_held_out_views_as_the_demo_printed(demo, tmp_path):
    pairs = tmp_path / "pairs"
    run("ns-eval", "--load-config", demo.config, "--output-path", tmp_path / "eval.json", "--render-output-path", pairs)
    scores = json.loads((tmp_path / "eval.json").read_text())["results"]
    assert float(re.search(r"PSNR ([\d.]+) dB", demo.printed)[1]) == pytest.approx(scores["psnr"], abs=0.006)
    assert (demo.summary["psnr"], demo.summary["ssim"]) == pytest.approx((scores["psnr"], scores["ssim"]), abs=1e-4)

    rendered = [np.array(Image.open(path))[:, WIDTH:] for path in sorted(pairs.iterdir())]
    held_out = demo.photographs[::8]
    assert np.mean([psnr(*pair) for pair in zip(rendered, held_out, strict=True)]) == pytest.approx(
        scores["psnr"], abs=0.1
    )
    next_photograph = np.mean([psnr(*pair) for pair in zip(demo.photographs[1::8], held_out, strict=True)])
    assert scores["psnr"] > next_photograph + 5


def column_of_the_cup(picture):
    """It is the only turquoise."""
    red, green, blue = picture.astype(int).transpose(2, 0, 1)
    return np.median(np.nonzero(np.minimum(green, blue) > red + 50)[1])


def test_the_video_orbits_the_scene(demo):
    video, frames = cv2.VideoCapture(str(demo.folder / "orbit.mp4")), []
    while (frame := video.read()[1]) is not None:
        frames.append(frame[..., ::-1])
    assert len(frames) == 180
    # The turntable starts at the first training view, and its lens is longer than the photographs'.
    filmed, photographed = ([column_of_the_cup(each) for each in row] for row in (frames[::15], demo.photographs[1::4]))
    assert np.corrcoef(filmed, photographed)[0, 1] > 0.9


def test_the_demo_ends_with_a_page(demo):
    page = demo.folder / "still-life.html"
    assert demo.printed.endswith(page.as_uri() + "\n")
    assert 0.5e6 < page.stat().st_size < 5e6


def test_the_ply_holds_the_gaussians(demo):
    vertices = PlyData.read(demo.folder / "splat.ply")["vertex"].data
    # Nerfstudio leaves out those that are all but transparent.
    assert 0.9 * demo.summary["gaussians"] < len(vertices) <= demo.summary["gaussians"]
    assert {"x", "opacity", "scale_2", "rot_3", "f_dc_2", "f_rest_44"} <= set(vertices.dtype.names)
    assert all(np.isfinite(vertices[name]).all() for name in vertices.dtype.names)
    assert vertices["f_dc_0"].mean() > vertices["f_dc_2"].mean()  # a warm scene
    assert np.abs(vertices["f_rest_44"]).max() > 0


def test_ns_viewer_draws_the_scene_and_traces_its_errors(demo, page, tmp_path):
    def picture():
        return viewport(page, tmp_path / "viewer.png")

    with viewer(page, ["ns-viewer", "--load-config", demo.config], tmp_path / "viewer.log"):
        wait_until(lambda: share_of_wood(picture()) > 0.03)
        choose(page, "Output type", "traced_error")
        wait_until(lambda: share_near(shown := picture(), PLASMA_PURPLE) > 0.002 and share_of_wood(shown) < 0.03)
        page.get_by_label("Show zones").check()
        wait_until(lambda: number_after(page, "Traced on request:") > 0)
        assert number_after(page, "Gaussians:") == demo.summary["gaussians"]
        assert page.get_by_text("Pause LPM").is_hidden()


@pytest.mark.slow
def test_the_speed_suite_trains_a_replica_of_the_run(demo, tmp_path, monkeypatch):
    tiny = dataclasses.replace(SIZES["small"], gaussians=5000, width=128, height=72, steps=3, lpm_steps=20, frames=1)
    monkeypatch.setitem(SIZES, "small", tiny)
    Suite(tmp_path, demo.config, yardstick=None, fresh=False, threads=1).run(["step", "lpm"], ["small"])
    measured = json.loads((tmp_path / "results.json").read_text())["sizes"]["small"]
    step, lpm = measured["step"]["one_thread"], measured["lpm"]
    assert step["gaussians"] == 5000
    assert step["needed_bytes"] == 5000 * 59 * 4 * 4 + len(demo.photographs) * 128 * 72 * 3
    assert step["psnr"] > 17  # so the replica's cameras, photographs and Gaussians agree
    assert lpm["rounds"] == 1
    assert lpm["last_round"]["zones"] > 0
    assert "5,000 at 128×72" in (tmp_path / "results.md").read_text()
