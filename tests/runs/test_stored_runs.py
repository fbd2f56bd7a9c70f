"""Runs that earlier versions left in `stored/`. If one fails to open, mend the code and leave the run alone."""

import json
import shutil

import pytest
from run_commands import ALL_METHODS, evaluate, resume, summary_of
from store_runs import CURRENT, capture_of

STORED = sorted(config.parent for config in CURRENT.parent.glob("*/*/config.yml"))


def test_each_method_has_a_run_in_the_current_format():
    assert {CURRENT / method for method in ALL_METHODS} <= set(STORED)


@pytest.mark.parametrize("stored", STORED, ids=lambda folder: f"{folder.parent.name}/{folder.name}")
def test_a_stored_run_scores_the_same_and_trains_on(stored, tmp_path):
    folder, capture = shutil.copytree(stored, tmp_path / "run"), capture_of(stored)
    evaluate(folder, tmp_path / "scores.json", environment={"LPM_DATA": capture}).succeeded()
    psnr = json.loads((tmp_path / "scores.json").read_text())["results"]["psnr"]
    assert psnr == pytest.approx(json.loads((stored / "scores.json").read_text())["psnr"], abs=0.01)
    resume(folder, "--data", capture, method=stored.name, cwd=tmp_path).succeeded()
    assert summary_of(folder)["steps"] == 80
    assert summary_of(folder)["psnr"] > psnr
