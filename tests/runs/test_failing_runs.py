import numpy as np
import pytest
import run_faults as faults
import torch
from plyfile import PlyData
from run_commands import METHODS, PAPER, checkpoints, evaluate, folder_of, latest, metrics_of, new_run, run, summary_of

pytestmark = pytest.mark.slow

EVERYTHING = slice(None)


def gaussians_of(folder):
    return {name: values for name, values in latest(folder)["pipeline"].items() if "gauss_params" in name}


@pytest.mark.parametrize(
    ("name", "value"), [("means", torch.nan), ("features_dc", torch.nan), ("scales", torch.inf), ("quats", torch.nan)]
)
def test_a_few_broken_gaussians_are_removed_and_spread_to_no_others(capture, tmp_path, name, value):
    fault = faults.at_step(22, faults.overwrite, [name], slice(5), value)
    result = run(*new_run(capture, tmp_path, "--logging.steps-per-log", 1), before=fault).succeeded()
    assert "Removed 5 Gaussians" in result.output
    assert all(values.isfinite().all() for values in gaussians_of(folder_of(tmp_path)).values())


def test_broken_gaussians_that_a_checkpoint_caught_are_left_out_when_it_is_opened(capture, tmp_path):
    run(*new_run(capture, tmp_path), before=faults.at_step(22, faults.poison_and_stop))
    export = ["ns-export", "gaussian-splat", "--load-config", folder_of(tmp_path) / "config.yml"]
    assert "Left out 3 Gaussians" in run(*export, "--output-dir", tmp_path).succeeded().output
    vertices = PlyData.read(tmp_path / "splat.ply")["vertex"].data
    assert len(vertices) > 100 and all(np.isfinite(vertices[name]).all() for name in vertices.dtype.names)


@pytest.mark.parametrize(
    ("step", "name", "rows", "value", "cause"),
    [
        (22, "means", EVERYTHING, torch.nan, "NaN or infinite"),
        (22, "means", slice(20, None), torch.nan, "NaN or infinite"),
        (72, "means", EVERYTHING, 1e9, "no Gaussian is in view"),
        (22, "opacities", EVERYTHING, -20, "all were culled"),
    ],
)
def test_a_ruined_run_stops_with_its_cause_and_keeps_the_good_checkpoint(
    capture, tmp_path, step, name, rows, value, cause
):
    fault, good = faults.at_step(step, faults.overwrite, [name], rows, value), step // 20 * 20
    # LPM would plant new Gaussians in an emptied scene.
    words = new_run(capture, tmp_path, "--steps-per-save", 20, "--pipeline.model.lpm.enabled", False, method=PAPER)
    run(*words, before=fault).refused(cause, f"step {good} is safe")
    folder = folder_of(tmp_path, PAPER)
    assert [path.name for path in checkpoints(folder)] == [f"step-{good:09}.ckpt"]
    assert cause in (folder / "train.log").read_text()
    assert not (folder / "summary.json").exists()


@pytest.mark.parametrize("method", METHODS)
def test_a_run_whose_gaussians_all_break_is_reported(capture, tmp_path, method):
    fault = faults.at_step(22, faults.overwrite, ["means"], EVERYTHING, torch.nan)
    result = run(*new_run(capture, tmp_path, method=method), before=fault).refused("diverged", "poses")
    assert "Lower" not in result.output


def test_an_absurd_learning_rate_is_reported(capture, tmp_path):
    run(*new_run(capture, tmp_path, "--optimizers.scales.optimizer.lr", 1e30, method=PAPER)).refused(
        "diverged", "Lower --optimizers.scales.optimizer.lr"
    )


def test_a_step_that_runs_out_of_memory_lowers_the_budget_and_is_tried_again(capture, unbroken, tmp_path):
    result = run(*new_run(capture, tmp_path), before=faults.at_step(22, faults.run_out_of_memory, 2)).succeeded()
    assert result.output.count("Memory ran out") == 2
    ours, usual = summary_of(folder_of(tmp_path)), summary_of(unbroken)
    assert ours["steps"] == 80
    assert ours["gaussians"] <= latest(folder_of(tmp_path))["strategy"]["budget"] < usual["gaussians"]


@pytest.mark.parametrize("method", METHODS)
def test_growth_that_runs_out_of_memory_lowers_the_budget_and_goes_on(capture, unbroken_run_of, tmp_path, method):
    counts = [row["gaussian_count"] for row in metrics_of(unbroken_run_of(method))]
    most = (counts[0] + max(counts)) // 2
    result = run(*new_run(capture, tmp_path, method=method), before=faults.at_step(0, faults.hold_at_most, most))
    assert result.succeeded().output.count("Memory ran out") == 1
    summary = summary_of(folder_of(tmp_path, method))
    assert summary["steps"] == 80 and counts[0] / 2 < summary["gaussians"] <= most


def test_a_step_that_never_fits_is_explained(capture, tmp_path):
    fault = faults.at_step(22, faults.run_out_of_memory, 1000)
    run(*new_run(capture, tmp_path), before=fault).refused("runs out of memory", "--downscale-factor")


@pytest.mark.skipif(torch.cuda.is_available(), reason="gsplat may be built already")
def test_a_gpu_with_a_broken_gsplat_is_explained_before_the_capture_is_read(unbroken, tmp_path):
    fault = faults.pretend_to_have_a_gpu_without_nvcc
    run(*new_run(tmp_path / "unread", tmp_path), before=fault).refused("nvcc", "CUDA_VISIBLE_DEVICES=")
    evaluate(unbroken, tmp_path / "scores.json", before=fault).refused("nvcc")
