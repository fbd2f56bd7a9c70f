"""The viewer and its LPM panel during `ns-train`."""

import copy
import json
import re
import time
from itertools import count
from unittest.mock import patch

import numpy as np
import pycolmap
import pytest
from PIL import Image
from viewer_page import choose, control, number_after, share_near, share_of_wood, viewer, viewport, visiting, wait_until

from lpm_nerfstudio.demo.scene import write_scene
from lpm_nerfstudio.plugin.methods import splatfacto_lpm

pytestmark = pytest.mark.slow

NAME = "{1+1} <b>*bold* ![x](y) &amp; "
VIRIDIS_ZERO = (68, 1, 84)


def with_markup_in_its_file_names(scene):
    model = pycolmap.Reconstruction(scene / "sparse/0")
    for image in model.images.values():
        (scene / "images" / image.name).rename(scene / "images" / (NAME + image.name))
        image.name = NAME + image.name
    model.write(scene / "sparse/0")
    return scene


def zone_counts_after(step, output):
    (metrics,) = output.rglob("metrics.jsonl")
    rows = map(json.loads, metrics.read_text().split("\n")[:-1])
    return [row["lpm_zones"] for row in rows if row["step"] > step]


def test_the_live_viewer_draws_training_and_its_zones(page, tmp_path):
    scene = with_markup_in_its_file_names(write_scene(tmp_path / "scene", views=12, width=96, height=72, points=600))
    command = ["ns-train", "splatfacto-lpm", "--data", scene, "--output-dir", tmp_path, "--start-paused", True]
    command += ["--max-num-iterations", 10**6, "--pipeline.model.num-downscales", 0]
    command += ["--pipeline.model.warmup-length", 1, "--pipeline.model.refine-every", 20]
    command += ["--pipeline.model.max-gs-num", 2000, "--logging.steps-per-log", 20]
    log = tmp_path / "train.log"

    def picture():
        return viewport(page, tmp_path / "viewer.png")

    with viewer(page, command, log):
        wait_until(lambda: share_of_wood(picture()) > 0.01)
        seeds = picture()
        assert page.get_by_text("Step: 0").is_visible()
        page.get_by_role("button", name="Resume Training").click()
        wait_until(lambda: number_after(page, "Step:") > 100)
        wait_until(lambda: np.abs((shown := picture()) - seeds).mean() > 5 and share_of_wood(shown) > 0.03)

        for speed, resolution in ("Slow", "1024"), ("Mid", "512"), ("Fast", "256"):
            page.get_by_role("button", name=speed).click()
            wait_until(lambda wanted=resolution: control(page, "Max res").input_value() == wanted)
        control(page, "Train Util").fill("0.5")
        page.get_by_label("Photographs").click()
        page.get_by_text("Corrected 0 of 10 training views").wait_for()

        assert number_after(page, "Gaussians:") == 0  # a closed panel is sent nothing
        page.get_by_label("Show zones").check()
        wait_until(lambda: number_after(page, "Last round:") > 0)
        assert page.get_by_text("of 2,000").is_visible()
        page.get_by_label("Pause LPM").check()
        wait_until(lambda: "LPM was paused" in log.read_text())
        paused_at = int(re.search(r"paused in the viewer at step ([\d,]+)", log.read_text())[1].replace(",", ""))
        wait_until(lambda: len(zone_counts_after(paused_at + 1, tmp_path)) >= 3)
        assert len(set(zone_counts_after(paused_at + 1, tmp_path))) == 1
        page.get_by_role("button", name="Pause Training").click()

        overview = picture()
        choose(page, "Zone", "Zone 1")
        for role in "Found in", "Matched in":
            page.get_by_text(f"{role} {NAME}").wait_for()
            photograph = page.get_by_alt_text(role)
            wait_until(lambda shown=photograph: shown.evaluate("image => image.naturalWidth") == 480)
        wait_until(lambda: np.abs(picture() - overview).mean() > 10)

        page.get_by_label("Show zones").uncheck()
        page.get_by_alt_text("Found in").wait_for(state="hidden")
        assert share_near(picture(), VIRIDIS_ZERO) < 0.02
        choose(page, "Output type", "gaussian_density")
        wait_until(lambda: share_near(picture(), VIRIDIS_ZERO) > 0.1)


def short_run(scene, output):
    config = copy.deepcopy(splatfacto_lpm.config)
    config.data = config.pipeline.datamanager.data = scene
    config.output_dir, config.max_num_iterations, config.viewer.quit_on_train_completion = output, 100, True
    config.save_config()
    trainer = config.setup()
    trainer.setup()
    return trainer


def test_fast_steps_do_not_flood_the_page(page, tmp_path):
    scene = write_scene(tmp_path / "scene", views=12, width=64, height=48, points=600, supersampling=1)
    trainer = short_run(scene, tmp_path)
    live, redraws = trainer.viewer_state, []
    steps = count(step=1000)  # Each is far enough from the last for nerfstudio to redraw.
    note_redraw = patch.object(live, "update_camera_poses", lambda: redraws.append(time.monotonic()))
    no_timings = patch.dict("nerfstudio.utils.writer.GLOBAL_BUFFER", events={})
    with visiting(page, live.viser_server.get_port()), note_redraw, no_timings:
        wait_until(lambda: live.update_scene(next(steps), 64 * 48) or len(redraws) == 4)
    assert np.diff(redraws).min() >= 0.5


def test_a_run_says_that_it_is_over_and_shows_what_it_corrected(page, tmp_path):
    scene = write_scene(tmp_path / "scene", views=12, width=64, height=48, points=600, supersampling=1)
    Image.open(scene / "images/00003.png").point(lambda level: 0.4 * level).save(scene / "images/00003.png")
    trainer = short_run(scene, tmp_path)
    with visiting(page, trainer.viewer_state.viser_server.get_port()):
        page.get_by_label("Photographs").click()
        trainer.train()
        for text in "Training has finished", "Step: 100 (finished)", re.compile(r"00003.png: [\d.]+ stops darker"):
            page.get_by_text(text).wait_for()
        for text in "Pause Training", "Pause LPM", "Train Speed":
            page.get_by_text(text).wait_for(state="hidden")
