"""`--max-minutes` and the time left, on a clock that moves by each step's pixels and Gaussians."""

import math
import re
import signal
import sys
import time
from functools import partial

import pytest
import run_faults as faults
from run_commands import folder_of, latest, metrics_of, resume, run, summary_of

from lpm_nerfstudio import schedule
from lpm_nerfstudio.density import lpm
from lpm_nerfstudio.plugin import run_config
from lpm_nerfstudio.plugin.model import LpmModel
from lpm_nerfstudio.plugin.runs.files import read_settings
from reference.street import write_street


def simulate_time(*other_faults):
    """A full-size step takes about half a second, and one at a quarter of the size an eighth of that."""
    now, draw = [0.0], LpmModel.draw

    def timed_draw(self, gaussians, world_to_camera, intrinsics, width, height, **options):
        now[0] += 0.02 + 1.5e-4 * width * height + 5e-5 * len(gaussians)
        print(f"Clock: {now[0]}", file=sys.stderr)
        return draw(self, gaussians, world_to_camera, intrinsics, width, height, **options)

    LpmModel.draw = timed_draw
    time.perf_counter = time.process_time = lambda: now[0]
    for arrange in other_faults:
        arrange()


def train(capture, output, *flags, before=simulate_time):
    place = "--output-dir", output, "--experiment-name", "scene", "--timestamp", "run", "--vis", "tensorboard"
    return run("ns-train", "splatfacto-lpm", "--data", capture, *place, *flags, before=before)


def pretend_to_start_now():
    time.time = run_config.command_started_at = lambda: 1e9


def seconds_in_all(folder, *flags, **options):
    """The training so far, and the whole of the command that resumes it."""
    earlier = latest(folder)["train_seconds"]
    return earlier + float(re.findall(r"Clock: (\S+)", resume(folder, *flags, **options).succeeded().output)[-1])


@pytest.mark.parametrize("is_street", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_time_left_is_right_from_a_tenth_of_the_way_in(capture, tmp_path, is_street):
    """In a street a step draws only what is in view, so most of the growth adds nothing to its time."""
    if is_street:
        capture = write_street(tmp_path / "street", views=250)
    output = train(capture, tmp_path, "--max-num-iterations", 200, "--logging.steps-per-log", 10).succeeded().output
    seconds = {row["step"]: row["train_seconds"] for row in metrics_of(folder_of(tmp_path))}
    lines = re.findall(r"Step (\d+) of 200:.* about 0:(\d+):(\d+) left", output)
    assert lines[0][0] == "20"
    held_out = math.ceil(len(list(capture.rglob("*.png"))) / 8)
    scoring = held_out * (seconds[199] - seconds[190]) / 9
    for step, minutes, rest in lines:
        assert 60 * int(minutes) + int(rest) == pytest.approx(seconds[199] + scoring - seconds[int(step)], rel=0.25)


def test_a_timed_run_ends_on_time_and_annealed_even_if_it_was_stopped(capture, tmp_path):
    folder, clock = folder_of(tmp_path), partial(simulate_time, pretend_to_start_now)
    stop = faults.at_step(60, faults.receive, signal.SIGTERM)
    assert train(capture, tmp_path, "--max-minutes", 1, before=partial(clock, stop)).status == 143
    assert seconds_in_all(folder, before=clock) == pytest.approx(60, rel=0.1)
    summary, settings = summary_of(folder), read_settings(folder / "config.yml")
    assert summary["steps"] == settings.optimizers["means"]["scheduler"].max_steps == latest(folder)["step"] + 1
    assert settings.pipeline.model.stop_priors_at < summary["steps"]

    assert seconds_in_all(folder, "--max-minutes", 1.5, cwd=tmp_path, before=clock) == pytest.approx(90, rel=0.1)
    assert summary_of(folder) == summary


def announce_dense_views():
    def match_densely(views, photographs, sparse, most_views):
        print(f"Up to {most_views} views are matched densely")
        return [], None

    lpm.match_densely = match_densely


def test_a_limit_that_is_given_on_resuming_also_bounds_the_matching(copied, tmp_path):
    result = resume(copied, "--max-minutes", 1e-6, cwd=tmp_path, before=announce_dense_views)
    assert "Up to 24 views are matched densely" in result.succeeded().output


@pytest.mark.parametrize(("minutes", "steps"), [(1000, 30), (1e-6, 10)])
def test_a_timed_run_keeps_between_the_shortest_run_and_its_given_length(capture, tmp_path, minutes, steps):
    train(capture, tmp_path, "--max-minutes", minutes, "--max-num-iterations", 30).succeeded()
    assert summary_of(folder_of(tmp_path))["steps"] == steps


def shorten_the_full_run(default_length):
    schedule.FULL_RUN, schedule.default_length = 10, lambda views, pixels: default_length


def test_a_timed_run_of_a_long_capture_may_take_all_the_steps_that_it_needs(capture, tmp_path):
    train(capture, tmp_path, "--max-minutes", 1000, before=partial(shorten_the_full_run, 25)).succeeded()
    assert summary_of(folder_of(tmp_path))["steps"] == 25


def test_a_run_that_is_past_the_full_length_can_be_resumed_with_a_time_limit(capture, tmp_path):
    stop = faults.at_step(12, faults.receive, signal.SIGTERM)
    assert train(capture, tmp_path, "--max-num-iterations", 25, before=stop).status == 143
    shorten = partial(shorten_the_full_run, 10)
    resume(folder_of(tmp_path), "--max-minutes", 1000, cwd=tmp_path, before=shorten).succeeded()
    (branch,) = tmp_path.glob("outputs/scene/*/*")
    assert summary_of(branch)["steps"] == 25
