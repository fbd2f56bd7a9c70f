"""examples/gsplat_loop.py, in a process that cannot import nerfstudio."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from wall import Training, cameras, matches_of, painted_wall

from lpm_nerfstudio.density.strategy import LpmStrategy

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples/gsplat_loop.py"
PROGRAM = """
import runpy, sys
sys.modules["nerfstudio"] = None
import torch, wall

torch.manual_seed(0)
views, points = wall.cameras(), wall.wall_points(60)
truth = wall.blobs(points, [0.025, 0.025, 0.003], torch.rand(len(points), 3))
images = torch.stack([(255 * wall.draw(truth, views[i]).colour).byte() for i in range(len(views))])
params, strategy = runpy.run_path(sys.argv[1])["train"](views, images, steps=620)

new_view = wall.cameras([0])[0]
expected = wall.draw(truth, new_view).colour
error = (wall.draw(params, new_view).colour - expected).square().mean()
counts = strategy.last_round.counts
assert counts["zones"] and counts["densified"] + counts["inserted"] and counts["pruned"], counts
assert len(params["means"]) > len(strategy.lpm.seed_gaussians()["means"])
assert error < 0.8 * expected.var(), (error, expected.var())
"""


def test_the_example_trains_with_lpm_and_without_nerfstudio(tmp_path, monkeypatch):
    assert len(EXAMPLE.read_text(encoding="utf-8").splitlines()) < 60
    monkeypatch.setenv("LPM_CACHE_DIR", str(tmp_path))
    ran = subprocess.run([sys.executable, "-c", PROGRAM, EXAMPLE], cwd=Path(__file__).parent, capture_output=True)
    assert ran.returncode == 0, ran.stderr.decode()


def test_lpm_strategy_takes_the_place_of_gsplats():
    start = painted_wall()
    start["features_dc"] = start["features_dc"] * torch.rand(len(start["means"]), 1)
    training = Training(start, LpmStrategy, {"enabled": False}, views=cameras(), matches=matches_of(cameras()))
    assert training.run(12).strategy.last_round.counts["zones"] > 0
