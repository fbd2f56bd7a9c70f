"""A capture with faults planted in it, through the commands."""

import json
import shutil
from copy import deepcopy

import numpy as np
import pytest
import torch  # noqa: F401  Before pycolmap, whose own zlib would corrupt the heap.
from PIL import Image
from run_commands import assert_same_training, evaluate, folder_of, new_run, resume, run, summary_of

from lpm_nerfstudio.plugin.cameras import to_views
from lpm_nerfstudio.plugin.methods import splatfacto_lpm
from lpm_nerfstudio.view_order import spread_passes

import pycolmap  # isort: skip

pytestmark = pytest.mark.slow

LONGER = ["--max-num-iterations", 240, "--steps-per-save", 100, "--save-only-latest-checkpoint", False]


@pytest.fixture(scope="module")
def faulty(detailed_capture, tmp_path_factory):
    """View 3 is dark, 6 has a passer-by, and 10 a pose that is 2 pixels off: much more, and it is left out."""
    folder = shutil.copytree(detailed_capture, tmp_path_factory.mktemp("faulty") / "capture")
    paths = sorted((folder / "images").iterdir())
    Image.open(paths[3]).point(lambda value: round(0.6 * value)).save(paths[3])
    figure = Image.open(paths[6])
    figure.paste((0, 255, 0), (80, 50, 120, 130))
    figure.save(paths[6])
    model = pycolmap.Reconstruction(folder / "sparse" / "0")
    frame = model.find_image_with_name(paths[10].name).frame
    frame.rig_from_world = pycolmap.Rigid3d(pycolmap.Rotation3d([0.008, 0, 0]), np.zeros(3)) * frame.rig_from_world
    model.write(folder / "sparse" / "0")
    return folder, [path.name for path in paths]


@pytest.fixture(scope="module")
def corrected(faulty, tmp_path_factory):
    output = tmp_path_factory.mktemp("corrected")
    result = run(*new_run(faulty[0], output, *LONGER))
    result.succeeded()
    return folder_of(output), result.output


def test_the_faults_are_named_and_kept_out_of_the_scene(faulty, corrected, tmp_path):
    (capture, names), (folder, printed) = faulty, corrected
    lines = {name: line for line in printed.splitlines() for name in names if name in line}
    assert len(lines) == 3, printed
    assert "darker" in lines[names[3]] and "passing by" in lines[names[6]] and "pose off" in lines[names[10]]
    off = [
        word for part in ("exposure", "passers-by", "poses") for word in (f"--pipeline.model.photographs.{part}", False)
    ]
    run(*new_run(capture, tmp_path, *LONGER, *off)).succeeded()
    assert summary_of(folder)["gain_fitted_psnr"] > summary_of(folder_of(tmp_path))["gain_fitted_psnr"] + 0.2


def test_the_stored_run_scores_and_resumes_with_its_corrections(corrected, tmp_path):
    folder = shutil.copytree(corrected[0], tmp_path / "run")
    evaluate(folder, tmp_path / "scores.json").succeeded()
    scores = json.loads((tmp_path / "scores.json").read_text())["results"]
    for name in "psnr", "gain_fitted_psnr":
        assert scores[name] == pytest.approx(summary_of(folder)[name], abs=1e-3)
    for checkpoint in sorted((folder / "nerfstudio_models").iterdir())[1:]:
        checkpoint.unlink()
    resume(folder).succeeded()
    assert_same_training(folder, corrected[0])


def test_the_order_of_views_is_that_of_the_adjusted_cameras(faulty):
    """A resumed run reads those, and must draw the same views."""
    config = deepcopy(splatfacto_lpm.config)
    config.data, config.max_num_iterations = faulty[0], 100
    config.resolve()
    data = config.pipeline.setup(device="cpu").datamanager
    assert "poses_moved" in data.train_dataset.metadata and not data.train_unseen_cameras
    wanted = next(spread_passes(to_views(data.train_dataset.cameras), config.machine.seed))
    assert [data.next_train(step)[1]["image_idx"] for step in range(len(wanted))] == wanted
