import copy
import json
import signal

import pytest
import run_faults as faults
from nerfstudio.configs.method_configs import all_methods
from run_commands import (
    DEFAULT,
    Command,
    assert_same_training,
    checkpoints,
    evaluate,
    folder_of,
    metrics_of,
    new_run,
    resume,
    run,
    summary_of,
)

from lpm_nerfstudio import schedule
from lpm_nerfstudio.plugin.runs.files import read_settings
from lpm_nerfstudio.plugin.runs.folder import RunFolder


def test_a_run_ends_with_the_scores_that_ns_eval_gives(unbroken, tmp_path):
    evaluate(unbroken, tmp_path / "scores.json").succeeded()
    scores = json.loads((tmp_path / "scores.json").read_text())["results"]
    summary = summary_of(unbroken)
    assert summary.keys() >= {"psnr", "ssim", "gaussians", "steps", "train_seconds", "setup_seconds"}
    assert summary["held_out"]
    assert (summary["psnr"], summary["ssim"]) == pytest.approx((scores["psnr"], scores["ssim"]))
    log = (unbroken / "train.log").read_text().splitlines()
    assert len(log) < 35
    assert any(f"PSNR {summary['psnr']:.2f}" in line and f"{summary['gaussians']:,} Gaussians" in line for line in log)


def test_tensorboard_gets_every_figure_of_the_metrics_file(unbroken):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    losses = {event.step: event.value for event in EventAccumulator(str(unbroken)).Reload().Scalars("Train Loss")}
    assert list(losses) == [0, 50, 79]
    assert losses == pytest.approx({row["step"]: row["loss"] for row in metrics_of(unbroken)})


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--data", "no [red] such"], "no [red] such"),
        (["--machine.num-devices", 0], "1 or more"),
        (["--machine.machine-rank", 1], "Number the machines from 0"),
        (["--machine.num-machines", 2], "tcp://HOST:PORT"),
        (["--max-num-iterations", 0], "1 or more"),
        (["--max-minutes", 1e30], "at most"),
        (["--pipeline.datamanager.camera-res-scale-factor", 0.01], "under 16 pixels"),
        (["--mixed-precision", True], "Leave out --mixed-precision"),
        (["--viewer.websocket-port", 70000], "--viewer.websocket-port is 70000"),
        (["--output-dir", "/dev/null/runs"], "Cannot write the run"),
    ],
)
def test_a_run_that_cannot_start_says_why_and_leaves_nothing(capture, tmp_path, flags, phrase):
    run(*new_run(capture, tmp_path / "outputs", *flags), cwd=tmp_path).refused(phrase)
    assert not list(tmp_path.iterdir())


def test_scores_of_training_views_are_not_called_held_out(capture, tmp_path):
    trained = run(*new_run(capture, tmp_path, "--max-num-iterations", 2, "capture", "--eval-mode", "all")).succeeded()
    assert "Training-view PSNR" in trained.output and "Held-out" not in trained.output
    assert summary_of(folder_of(tmp_path))["held_out"] is False
    assert "Nothing was held out" in evaluate(folder_of(tmp_path), tmp_path / "scores.json").output


def plan_six_steps_a_view():
    schedule.default_length = lambda views, pixels: 6 * views if pixels == 64 * 48 else 0


@pytest.mark.parametrize("method", [DEFAULT, "splatfacto-lpm-2dgs"])
def test_a_length_that_follows_the_capture_trains_as_if_it_had_been_given(capture, tmp_path, method):
    def train(length):
        place = "--output-dir", tmp_path, "--experiment-name", "scene", "--timestamp", length, "--vis", "tensorboard"
        words = "ns-train", method, "--data", capture, *place, "--max-num-iterations", length
        run(*words, before=plan_six_steps_a_view).succeeded()
        return folder_of(tmp_path, method).with_name(str(length))

    planned, given = train(None), train(48)
    assert_same_training(planned, given)
    assert read_settings(planned / "config.yml").max_num_iterations == 48


def test_a_run_needs_a_capture(tmp_path):
    run("ns-train", "splatfacto-lpm", cwd=tmp_path).refused("--data")


def test_a_videos_run_is_named_after_the_video(tmp_path):
    (tmp_path / "garden.mp4").write_bytes(b"")
    assert (
        "outputs/garden/splatfacto-lpm/"
        in run("ns-train", "splatfacto-lpm", "--data", "garden.mp4", cwd=tmp_path).output
    )


def test_a_folder_belongs_to_one_run(capture, tmp_path):
    words, folder = new_run(capture, tmp_path, "--steps-per-save", 10), folder_of(tmp_path)
    with Command(*words, before=faults.at_step(11, faults.receive, signal.SIGSTOP)) as first:
        first.wait_for(lambda: checkpoints(folder))
        resume(folder).refused("Another process", folder)
    run(*words).refused("already holds a run", "--load-dir")
    assert checkpoints(folder)


def test_runs_that_start_in_the_same_second_get_a_folder_each(tmp_path):
    def claim():
        config = copy.deepcopy(all_methods["splatfacto-lpm"])
        config.output_dir = tmp_path
        config.set_timestamp()
        config.timestamp = "noon"
        return RunFolder(config)

    assert [folder.path.name for folder in (claim(), claim())] == ["noon", "noon-2"]
