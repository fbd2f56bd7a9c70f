"""Each host through the real commands. A new host is one more row of `HOSTS`."""

import copy
import functools
import json
import re
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import trimesh
from moving_scenes import write_moving_capture
from PIL import Image
from plyfile import PlyData
from run_commands import (
    Command,
    assert_same_training,
    checkpoints,
    evaluate,
    folder_of,
    latest,
    new_run,
    resume,
    run,
    summary_of,
)
from test_viewer_safety import visit

from lpm_nerfstudio.cli.main import main
from lpm_nerfstudio.demo.scene import write_scene
from lpm_nerfstudio.plugin import methods
from reference.truth import distances_to_solids

pytestmark = pytest.mark.slow

HOSTS = {"mip": "still_life", "pixel": "still_life", "2dgs": "still_life", "spacetime": "moving_scene"}
"""The end of each method's name, and the fixture that gives it a capture."""
SEEDS = 300


@pytest.fixture(scope="module")
def still_life(tmp_path_factory):
    return write_scene(tmp_path_factory.mktemp("scene"), views=10, width=64, height=48, points=SEEDS)


@pytest.fixture(scope="module")
def moving_scene(tmp_path_factory):
    return write_moving_capture(tmp_path_factory.mktemp("moving"), cameras=9)


@pytest.fixture(scope="module")
def trained(request, tmp_path_factory):
    @functools.cache
    def train(host, *flags):
        output, method = tmp_path_factory.mktemp(host), f"splatfacto-lpm-{host}"
        flags = "--max-num-iterations", 150, "--steps-per-save", 50, "--save-only-latest-checkpoint", False, *flags
        run(*new_run(request.getfixturevalue(HOSTS[host]), output, *flags, method=method)).succeeded()
        folder = folder_of(output, method)
        return SimpleNamespace(method=method, folder=folder, config=folder / "config.yml")

    return train


@pytest.fixture
def ns_lpm(monkeypatch, capsys):
    def call(*words):
        monkeypatch.setattr(sys, "argv", ["ns-lpm", *map(str, words)])
        main()
        return capsys.readouterr().out

    return call


def by_position(path):
    vertices = PlyData.read(path)["vertex"].data
    return vertices[np.lexsort([vertices["y"], vertices["x"]])]


@pytest.mark.parametrize("host", HOSTS)
def test_a_host_trains_resumes_evaluates_renders_exports_and_shows(host, trained, ns_lpm, tmp_path):
    whole = trained(host)
    summary = summary_of(whole.folder)
    assert summary["gaussians"] > SEEDS

    stopped = shutil.copytree(whole.folder, tmp_path / "stopped")
    for later in checkpoints(stopped)[1:]:
        later.unlink()
    resume(stopped, method=whole.method).succeeded()
    assert_same_training(stopped, whole.folder)

    evaluate(whole.folder, tmp_path / "eval.json").succeeded()
    psnr = json.loads((tmp_path / "eval.json").read_text())["results"]["psnr"]
    assert psnr == pytest.approx(summary["psnr"], abs=1e-4) and psnr > 15

    outputs = ["rgb", "depth", *["normals"] * (host == "2dgs")]
    film = "--pose-source", "train", "--interpolation-steps", 1, "--output-format", "images"
    film += "--output-path", tmp_path / "film", "--rendered-output-names", *outputs
    run("ns-render", "interpolate", "--load-config", whole.config, *film).succeeded()
    frame = np.array(Image.open(min((tmp_path / "film").iterdir())))
    assert all(picture.std((0, 1)).max() > 10 for picture in np.split(frame, len(outputs), axis=1))

    run("ns-export", "gaussian-splat", "--load-config", whole.config, "--output-dir", tmp_path).succeeded()
    printed = ns_lpm(
        "export", "--load-config", whole.config, "--output-path", tmp_path / "our.ply", "--coordinates", "nerfstudio"
    )
    in_a_viewer, by_the_host = map(float, re.findall(r"([\d.]+) dB", printed))
    assert in_a_viewer > by_the_host - 0.2
    theirs, ours = by_position(tmp_path / "splat.ply"), by_position(tmp_path / "our.ply")
    ours = ours[ours["opacity"] >= -5.5373]  # ns-export also drops those that a refit has faded
    for name in "x", "opacity", "scale_0", "scale_2":
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-3, err_msg=name)

    with Command("ns-viewer", "--load-config", whole.config) as viewer, visit(viewer) as wait_for:
        assert wait_for("BackgroundImageMessage", media_type="image/jpeg")
        assert "Traceback" not in viewer.output


@pytest.mark.parametrize("strategy", ["default", "mcmc"])
@pytest.mark.parametrize("host", HOSTS)
def test_a_host_works_under_the_other_growth_rules(host, strategy, trained):
    summary = summary_of(trained(host, "--pipeline.model.strategy", strategy).folder)
    assert summary["gaussians"] > SEEDS and summary["psnr"] > 14


def exported(ns_lpm, run_of_host, folder):
    """Without the refit that would follow."""
    ns_lpm("export", "--load-config", run_of_host.config, "--output-path", folder / "splat.ply", "--refit-steps", 0)
    vertices = PlyData.read(folder / "splat.ply")["vertex"].data
    return np.exp([vertices[f"scale_{axis}"] for axis in range(3)]).T, 1 / (1 + np.exp(-vertices["opacity"]))


def test_exports_have_the_3d_filter_baked_in(trained, ns_lpm, tmp_path):
    stored = latest(trained("mip").folder)["pipeline"]
    scales, logits, filters = (stored[f"_model.gauss_params.{name}"] for name in ("scales", "opacities", "filters"))
    assert (filters > 0).all()
    smoothed = torch.hypot(scales.exp(), filters)
    opacities = logits.sigmoid()[:, 0] * (scales.exp() / smoothed).prod(-1)
    for written, truth in zip(exported(ns_lpm, trained("mip"), tmp_path), (smoothed, opacities), strict=True):
        np.testing.assert_allclose(written, truth[opacities > 1 / 255], rtol=1e-3)


def test_surfels_are_exported_flat(trained, ns_lpm, tmp_path):
    scales, _ = exported(ns_lpm, trained("2dgs"), tmp_path)
    assert (scales[:, 2] < 1e-3 * scales[:, :2].min(1)).all()


def test_the_mesh_lies_on_the_solids_in_the_captures_coordinates(trained, ns_lpm, tmp_path):
    path, opening = tmp_path / "mesh.glb", ("mesh", "--load-config", trained("2dgs").folder, "--coordinates", "capture")
    ns_lpm(*opening, "--output-path", path, "--origin", 0, 0, 5)
    mesh = trimesh.load_mesh(path, process=False)
    assert np.median(distances_to_solids(mesh.vertices + np.array([0, 0, 5]))) < 0.12  # a voxel
    assert mesh.extents[:2].min() > 3.8  # the table
    red, _, blue, _ = mesh.visual.vertex_colors[np.linalg.norm(mesh.vertices[:, :2], axis=1) < 1.8].mean(0)
    assert red > blue + 15

    printed = ns_lpm(*opening, "--output-path", tmp_path / "coarse.ply", "--max-voxels", 40_000)
    assert "would not fit" in printed and "Starting again" not in printed
    assert len(trimesh.load_mesh(tmp_path / "coarse.ply").faces) < len(mesh.faces)


def test_a_mesh_that_outgrows_its_estimate_is_fused_again(trained, ns_lpm, tmp_path, monkeypatch):
    monkeypatch.setattr("lpm_nerfstudio.export.mesh.fits", lambda *_: True)
    path, opening = tmp_path / "mesh.ply", ("mesh", "--load-config", trained("2dgs").folder, "--coordinates", "capture")
    assert "Starting again" in ns_lpm(*opening, "--output-path", path, "--max-voxels", 40_000)
    assert trimesh.load_mesh(path).extents[:2].min() > 3  # the table


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        (["--voxel-size", 1e-5, "--max-voxels", 10_000], "Raise --max-voxels"),
        (["--max-depth", 1e-3], "check --max-depth"),
        (["--origin", 5e6, 0, 0], "Export with --origin"),
        (["--voxel-size", "nan"], "above 0"),
    ],
)
def test_a_mesh_that_cannot_be_made_is_refused(flags, remedy, trained, ns_lpm, tmp_path):
    with pytest.raises(SystemExit, match=remedy):
        ns_lpm("mesh", "--load-config", trained("2dgs").folder, "--output-path", tmp_path / "mesh.ply", *flags)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("host", ["mip", "2dgs"])
def test_a_host_takes_gaussians_that_another_has_trained(host, trained):
    """As when it continues a run of Splatfacto."""
    plain = {name.removeprefix("_model."): rows for name, rows in latest(trained("pixel").folder)["pipeline"].items()}
    config = copy.deepcopy(getattr(methods, f"splatfacto_lpm_{host}").config.pipeline.model)
    config.num_random = 10
    model = config.setup(scene_box=None, num_train_data=1)
    model.load_state_dict(plain)
    torch.testing.assert_close(model.scales.amax(-1), plain["gauss_params.scales"].amax(-1))
