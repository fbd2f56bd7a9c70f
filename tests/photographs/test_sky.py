"""A wall under a sky, whose pictures and depths are known exactly."""

import json
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from run_commands import assert_same_training, checkpoints, folder_of, latest, new_run, resume, run
from scipy.ndimage import binary_erosion

from lpm_nerfstudio.export.cleaning import Selection
from lpm_nerfstudio.export.command import Settings, export
from lpm_nerfstudio.export.coordinates import Placement
from lpm_nerfstudio.export.shrink import Limits
from lpm_nerfstudio.matching.stereo import pixel_rays
from lpm_nerfstudio.photographs.sky import SIDE, find_sky
from lpm_nerfstudio.plugin.stored_run import StoredRun
from lpm_nerfstudio.plugin.viewer.viewer import _subject_of
from lpm_nerfstudio.views import Views

BLUE, OVERCAST, CREAM = (0.35, 0.55, 0.95), (0.9, 0.9, 0.92), (0.8, 0.75, 0.65)
DISTANCE, ROOF = 4.0, 0.6
TEXTURE = cv2.resize(np.random.default_rng(0).uniform(0, [0.8, 0.6, 0.5], (60, 60, 3)), (600, 600)).astype(np.float32)
POINTS = torch.from_numpy(np.random.default_rng(0).uniform((-4, DISTANCE, -3), (4, DISTANCE, ROOF), (1500, 3))).float()


def street(side, count=10):
    """Level cameras along x, which look along y."""
    poses = torch.tensor([[1.0, 0, 0, 0], [0, 0, -1, 0], [0, 1, 0, 0], [0, 0, 0, 1]]).repeat(count, 1, 1)
    poses[:, 0, 3] = torch.linspace(-1.5, 1.5, count)
    intrinsics = torch.tensor([[side, 0, side / 2], [0, side, side / 2], [0, 0, 1]]).repeat(count, 1, 1)
    return Views(poses, intrinsics, torch.full((count, 2), side))


def picture(view, above, roof=ROOF):
    """And where it shows what is above the roof."""
    x, _, z = (view.centres[:, None, None] + DISTANCE * pixel_rays(view, *view.sizes.tolist())).numpy()
    image = np.where(z[..., None] > roof, above, cv2.remap(TEXTURE, 300 + 50 * x, 300 + 50 * z, cv2.INTER_LINEAR))
    return torch.from_numpy(255 * image).byte(), z > roof


def found_in(above, roof=ROOF, points=POINTS, mask=None):
    views = street(SIDE)
    return find_sky(views, lambda index: (picture(views[index], above, roof)[0], mask), points)


@pytest.mark.parametrize("colour", [BLUE, OVERCAST])
def test_the_sky_is_found_up_to_the_roof(colour):
    sky, truth = found_in(colour), picture(street(SIDE)[0], colour)[1]
    assert not sky.pixels[:, ~truth].any() and sky.pixels[:, truth].float().mean() > 0.95
    assert torch.allclose(sky.colours, torch.tensor(colour), atol=0.01) and sky.directions[:, 2].min() > 0.1


def test_ceilings_walls_and_masked_skies_are_not():
    assert found_in(CREAM) is None
    assert found_in(OVERCAST, roof=-1.5, points=POINTS[POINTS[:, 2] < -1.5]) is None
    assert found_in(BLUE, points=torch.cat([POINTS, POINTS + torch.tensor([0, 0, 3])])) is None
    assert found_in(BLUE, mask=torch.from_numpy(~picture(street(SIDE)[0], BLUE)[1])) is None


def save_capture(capture, views):
    frames = []
    for index in range(len(views)):
        Image.fromarray(picture(views[index], BLUE)[0].numpy()).save(capture / f"{index}.png")
        pose = views.world_to_camera[index].inverse() * torch.tensor([1, -1, -1, 1])
        frames.append({"file_path": f"{index}.png", "transform_matrix": pose.tolist()})
    lens = {"fl_x": 96, "fl_y": 96, "cx": 48, "cy": 48, "w": 96, "h": 96}
    (capture / "transforms.json").write_text(json.dumps(lens | {"frames": frames}))
    return capture


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    capture, output = save_capture(tmp_path_factory.mktemp("street"), street(96)), tmp_path_factory.mktemp("run")
    flags = "--steps-per-save", 45, "--save-only-latest-checkpoint", False, "--pipeline.model.max-gs-num", 4000
    assert "Found sky in 8 training views" in run(*new_run(capture, output, *flags)).succeeded().output
    return folder_of(output)


def test_a_run_with_a_sky_resumes_exactly(trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "run")
    checkpoints(folder)[-1].unlink()
    resume(folder).succeeded()
    assert_same_training(folder, trained)


def test_a_branch_with_more_photographs_has_one_dome(trained, tmp_path_factory, tmp_path):
    further = street(96)[[0, 4, 8]]
    further.world_to_camera[:, 2, 3] += 3
    more = save_capture(tmp_path_factory.mktemp("more"), street(96) + further)
    place = "--output-dir", tmp_path, "--experiment-name", "scene", "--timestamp", "run"
    assert "Found sky" in resume(trained, "--data", more, *place, "--max-num-iterations", 10).succeeded().output
    before, after = (latest(folder)["pipeline"] for folder in (trained, folder_of(tmp_path)))
    sphere = after["_model.dome.sphere"]
    assert sphere[3] > 1.05 * before["_model.dome.sphere"][3]
    radii = (after["_model.gauss_params.means"] - sphere[:3]).norm(dim=-1) / sphere[3]
    assert (radii > 1).sum() == 400 and set(radii[radii > 1].mul(10).round().tolist()) == {11, 13}
    assert (radii > 0.5).sum() < 500  # The earlier dome would lie between.


def test_the_sky_is_far_away_and_the_wall_keeps_its_depth(trained):
    stored, truth = StoredRun(trained), picture(street(96)[0], BLUE)[1]
    scale = np.linalg.norm(stored.dataparser_transform[0, :3])
    depths = stored.pipeline.render_training_view(4)["depth"][..., 0].numpy() / scale
    assert np.quantile(depths[binary_erosion(truth, iterations=6)], 0.05) > 20 * DISTANCE
    images = stored.training.as_viewer(antialiased=False)
    near = stored.gaussians[~stored.dome.contains(stored.gaussians.means)]
    alone = images.draw(near, 4, with_depth=True).depth[..., 0].numpy() / scale
    assert np.median(depths[~truth]) == pytest.approx(np.median(alone[~truth]), rel=0.01)

    # An ordinary viewer shows it, also overhead, where no camera looked.
    assert len(stored.gaussians) <= 4000
    assert images.draw(stored.gaussians, 4).colour[:20].mean((0, 1)).tolist() == pytest.approx(BLUE, abs=0.05)
    images.views.world_to_camera[4] = torch.eye(4)
    assert images.draw(stored.gaussians, 4).colour.mean((0, 1)).tolist() == pytest.approx(BLUE, abs=0.05)


def assert_same_overhead(stored, written):
    upwards = replace(stored.training, views=replace(street(96, 1), world_to_camera=torch.eye(4)[None]))
    assert (upwards.draw(written, 0).colour - upwards.draw(stored.gaussians, 0).colour).abs().mean() < 0.02


@pytest.mark.parametrize(
    "settings", [Settings(Selection(clean=True)), Settings(limits=Limits(gaussians=2500), refit_steps=20)]
)
def test_cleaning_and_shrinking_keep_the_sky(trained, tmp_path, settings):
    stored = StoredRun(trained)
    written = export(stored, tmp_path / "a.sog", settings).gaussians
    assert len(written) < len(stored.gaussians)
    assert_same_overhead(stored, written)


def test_a_sky_that_is_too_large_for_an_spz_comes_nearer_without_a_refit(trained, tmp_path, capsys):
    stored = StoredRun(trained)
    scales, is_sky = stored.gaussians.scales, stored.dome.contains(stored.gaussians.means)
    largest = float(scales[is_sky].max())
    scales[~is_sky] = scales[~is_sky].clamp(max=largest / 3)
    twice_too_large = Placement("nerfstudio", scale=2 * 379 / largest)
    written = export(stored, tmp_path / "a.spz", Settings(placement=twice_too_large)).gaussians
    assert "refit" not in capsys.readouterr().out
    assert stored.scores(written)["psnr"] == pytest.approx(stored.scores(stored.gaussians)["psnr"], abs=0.2)
    assert_same_overhead(stored, written)


def test_the_viewers_box_leaves_out_the_sky(trained):
    stored = StoredRun(trained)
    is_sky = stored.dome.contains(stored.model.means)
    kept, params = is_sky | (torch.arange(len(is_sky)) % 4 == 0), stored.model.gauss_params  # as with few seed points
    params.update({name: values[kept] for name, values in params.items()})
    assert max(_subject_of(stored.pipeline).size) < stored.dome.radius / 2
