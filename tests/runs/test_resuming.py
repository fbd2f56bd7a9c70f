import shlex
import shutil
import signal
from copy import deepcopy
from functools import partial

import pytest
import run_faults as faults
import torch
import yaml
from run_commands import (
    METHODS,
    PAPER,
    assert_same_training,
    checkpoints,
    folder_of,
    latest,
    metrics_of,
    new_run,
    resume,
    run,
    summary_of,
)

from lpm_nerfstudio.plugin.methods import splatfacto_lpm
from lpm_nerfstudio.plugin.runs.resume import without_derived
from reference.street import write_street

pytestmark = pytest.mark.slow


def settings_of(folder):
    return yaml.load((folder / "config.yml").read_text(), yaml.Loader)


@pytest.mark.parametrize("method", METHODS)
def test_the_reference_run_grows_and_uses_lpm(unbroken_run_of, method):
    """Or the comparisons with it would show little."""
    unbroken = unbroken_run_of(method)
    early, last = torch.load(checkpoints(unbroken)[0], weights_only=True), latest(unbroken)
    assert len(last["pipeline"]["_model.gauss_params.means"]) > len(early["pipeline"]["_model.gauss_params.means"])
    assert metrics_of(unbroken)[-1]["lpm_zones"] > 0
    assert last["step"] == 79


@pytest.mark.parametrize("method", METHODS)
def test_a_run_stopped_again_and_again_ends_as_one_never_stopped(capture, unbroken_run_of, tmp_path, method):
    output = tmp_path / "it's [red] $HOME"
    words, folder = new_run(capture, output, method=method), folder_of(output, method)
    # At the start, just before a round of LPM, on one, and at the last step.
    for step, kind in (1, signal.SIGINT), (28, signal.SIGTERM), (60, signal.SIGHUP), (79, signal.SIGINT):
        result = run(*words, before=faults.at_step(step, faults.receive, kind))
        assert result.status == 128 + kind and "Traceback" not in result.output, result.output
        assert [path.name for path in checkpoints(folder)] == [f"step-{step:09}.ckpt"]
        words = shlex.split(result.output.partition("To resume: ")[2])
    run(*words).succeeded()
    assert_same_training(folder, unbroken_run_of(method))
    assert summary_of(folder)["steps"] == 80


def test_refined_poses_and_the_other_sampler_resume_exactly_with_the_flags_repeated(capture, tmp_path):
    flags = ["--pipeline.model.camera-optimizer.mode", "SO3xR3", "--steps-per-eval-image", 7]
    flags += ["--pipeline.datamanager.train-cameras-sampling-strategy", "fps"]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    run(*new_run(capture, whole, *flags)).succeeded()
    run(*new_run(capture, broken, *flags), before=faults.at_step(33, faults.receive, signal.SIGTERM))
    run(*new_run(capture, broken, *flags, "--load-dir", folder_of(broken) / "nerfstudio_models")).succeeded()
    assert_same_training(folder_of(broken), folder_of(whole))


def test_a_slow_run_is_saved_by_the_clock(capture, tmp_path):
    run(*new_run(capture, tmp_path), before=partial(faults.take_hours_a_step_and_die_at, 3))
    assert latest(folder_of(tmp_path))["step"] == 2


@pytest.mark.parametrize(("step", "kind", "status"), [(5, signal.SIGKILL, -9), (0, signal.SIGINT, 130)])
def test_a_run_ended_before_its_first_checkpoint_starts_again(capture, unbroken, tmp_path, step, kind, status):
    ended = run(*new_run(capture, tmp_path), before=faults.at_step(step, faults.receive, kind))
    assert ended.status == status and "Traceback" not in ended.output
    assert not checkpoints(folder_of(tmp_path))
    resume(folder_of(tmp_path) / "nerfstudio_models").succeeded()
    assert_same_training(folder_of(tmp_path), unbroken)


@pytest.mark.parametrize("fault", [faults.die_while_saving, faults.fill_disk])
def test_a_failed_save_leaves_the_checkpoint_before_it(capture, unbroken, tmp_path, fault):
    folder = folder_of(tmp_path)
    result = run(*new_run(capture, tmp_path, "--steps-per-save", 20), before=faults.at_step(45, fault))
    if fault is faults.fill_disk:
        result.refused(folder, "Free some space", "step 40 is safe")
    assert [path.name for path in (folder / "nerfstudio_models").iterdir()] == ["step-000000040.ckpt"]
    with (folder / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 6')
    resume(folder).succeeded()
    assert_same_training(folder, unbroken)
    assert [row["step"] for row in metrics_of(folder)] == [0, 50, 79]


def test_an_earlier_checkpoint_starts_a_branch_and_leaves_the_run_alone(copied, unbroken, tmp_path):
    before = {path: path.read_bytes() for path in checkpoints(copied)}
    resume(copied, "--load-step", 30, cwd=tmp_path).succeeded()
    (branch,) = tmp_path.glob("outputs/scene/splatfacto-lpm/*")
    assert_same_training(branch, unbroken)
    assert {path: path.read_bytes() for path in checkpoints(copied)} == before
    assert settings_of(branch).load_step is None


def test_a_longer_run_moves_the_schedules_that_the_user_did_not_set(copied, tmp_path):
    resume(copied, "--max-num-iterations", 100, "--pipeline.model.refine-every", 100, cwd=tmp_path).succeeded()
    (branch,) = tmp_path.glob("outputs/scene/splatfacto-lpm/*")
    settings = settings_of(branch)
    assert latest(branch)["step"] == 99
    assert settings.optimizers["means"]["scheduler"].max_steps == 100
    assert settings.pipeline.model.stop_split_at == 70
    assert settings.pipeline.model.refine_every == 100  # typed, though it is the default
    assert settings.machine.seed == 3


def test_another_rule_of_growth_brings_its_own_settings_and_keeps_those_that_the_user_set(capture, tmp_path):
    def branch(earlier, strategy):
        flags = "--pipeline.model.strategy", strategy, "--output-dir", tmp_path, "--timestamp", strategy
        resume(earlier, *flags).succeeded()
        return next(tmp_path.rglob(strategy))

    words = "ns-train", METHODS[0], "--data", capture, "--output-dir", tmp_path, "--timestamp", "first"
    flags = "--vis", "tensorboard", "--max-num-iterations", 12, "--pipeline.model.warmup-length", 7
    run(*words, *flags).succeeded()
    second = branch(next(tmp_path.rglob("first")), "mcmc")
    for folder, expected in (second, (0.005, 0.01, 10, 7)), (branch(second, "default"), (0.1, 0.0, 6, 7)):
        model = settings_of(folder).pipeline.model
        assert (model.cull_alpha_thresh, model.scale_penalty, model.stop_split_at, model.warmup_length) == expected


def test_a_run_from_a_gpu_goes_on_here(copied, unbroken, tmp_path):
    """As near as a CPU can come: what a GPU's run has that a CPU's has not."""
    checkpoints(copied)[-1].unlink()
    checkpoint = latest(copied)
    checkpoint["random"]["cuda"] = torch.zeros(16, dtype=torch.uint8)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        torch.save(checkpoint, checkpoints(copied)[-1])
    config = copied / "config.yml"
    config.write_text(config.read_text().replace("device_type: cpu", "device_type: cuda"))
    resume(copied, environment={"CUDA_VISIBLE_DEVICES": ""}).succeeded()
    assert_same_training(copied, unbroken)


def test_a_checkpoint_alone_resumes_with_the_flags_given(capture, unbroken, tmp_path):
    checkpoint = shutil.copy(checkpoints(unbroken)[1], tmp_path / "kept.ckpt")
    result = run(*new_run(capture, tmp_path, "--load-checkpoint", checkpoint)).succeeded()
    assert "after step 60" in result.output
    assert_same_training(folder_of(tmp_path), unbroken)


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--load-step", 31], "Choose from 30, 60, 79"),
        (["--max-num-iterations", 20], "has done 80 steps"),
        (["--pipeline.model.sh-degree", 1], "does not fit these settings"),
        (["colmap", "--colmap-path", "sparse/0", "--scale-factor", 2], "not in the frame"),
    ],
)
def test_a_resume_that_cannot_work_is_explained(copied, tmp_path, flags, phrase):
    resume(copied, *flags, cwd=tmp_path).refused(phrase)
    assert not (tmp_path / "outputs").exists()


def test_the_wrong_folder_or_method_is_explained(copied):
    resume(copied / "models").refused("no checkpoint", copied / "models")
    resume(copied, method=PAPER).refused("Resume it with ns-train splatfacto-lpm.")


def test_a_lower_cap_holds_from_the_first_step_of_a_branch_with_another_rule(unbroken_run_of, tmp_path):
    flags = ["--max-num-iterations", 120, "--pipeline.model.max-gs-num", 150, "--pipeline.model.strategy", "mcmc"]
    earlier = unbroken_run_of(METHODS[0])
    run(
        "ns-train", METHODS[0], "--load-dir", earlier, "--output-dir", tmp_path, "--timestamp", "capped", *flags
    ).succeeded()
    (branch,) = tmp_path.rglob("capped")
    assert summary_of(earlier)["gaussians"] > 150 >= summary_of(branch)["gaussians"] > 100


def test_a_street_is_trained_on_what_each_view_sees_and_resumes_exactly(tmp_path):
    street, whole, broken = write_street(tmp_path / "street", views=45), tmp_path / "whole", tmp_path / "broken"
    run(*new_run(street, whole), before=faults.at_step(5, faults.require_few_drawn)).succeeded()
    run(*new_run(street, broken), before=faults.at_step(33, faults.receive, signal.SIGTERM))
    resume(folder_of(broken)).succeeded()
    assert_same_training(folder_of(broken), folder_of(whole))


def test_an_earlier_releases_resolution_schedule_follows_a_new_length():
    earlier = deepcopy(splatfacto_lpm.config)
    vars(earlier.pipeline.model).update(resolution_schedule=5000, stop_subsampling_at=0)
    earlier.fit_schedules(30_000)
    shorter = without_derived(earlier, splatfacto_lpm.config)
    shorter.fit_schedules(6000)
    assert shorter.pipeline.model.resolution_schedule == 300
