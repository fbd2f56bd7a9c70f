"""Other people's software reads our files: PlayCanvas's splat-transform, and Spark in a browser."""

import math
import shutil
import subprocess
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import urlopen

import numpy as np
import pytest
import torch
from export_runs import export
from export_truth import read_ply
from filelock import FileLock
from PIL import Image
from scipy.spatial.transform import Rotation
from skimage.metrics import peak_signal_noise_ratio

from lpm_nerfstudio.export.splats import Splats
from lpm_nerfstudio.plugin.stored_run import StoredRun

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def node_modules():
    assert shutil.which("npm"), "These tests need Node.js and npm on PATH: apt-get install npm"
    folder = HERE / "node_modules"
    installed = folder / ".package-lock.json"
    with FileLock(HERE / ".install.lock"):
        if not installed.exists() or installed.stat().st_mtime < (HERE / "package-lock.json").stat().st_mtime:
            subprocess.run(["npm", "ci", "--no-audit", "--no-fund"], cwd=HERE, check=True)
    return folder


@pytest.fixture(scope="module")
def files(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for name in "scene.ply", "scene.spz":
        export(trained, folder / name, "--no-score")
    return folder


def axes(gaussians):
    return torch.from_numpy(Rotation.from_quat(gaussians.quats, scalar_first=True).as_matrix())


def test_splat_transform_reads_the_same_scene_from_both_formats(node_modules, files, tmp_path):
    def converted(name):
        command = [node_modules / ".bin/splat-transform", files / name, tmp_path / f"{name}.ply"]
        subprocess.run(command, check=True, stdin=subprocess.DEVNULL)
        return read_ply(tmp_path / f"{name}.ply")

    ours, ply, spz = read_ply(files / "scene.ply"), converted("scene.ply"), converted("scene.spz")
    torch.testing.assert_close(vars(ply), vars(ours))

    rows = torch.cdist(spz.means.double(), ours.means.double()).argmin(1)  # the .spz is in another order
    assert sorted(rows.tolist()) == list(range(len(ours.means)))
    assert (axes(spz) * axes(ours)[rows]).sum(1).abs().min() > 0.9999  # An axis has no sign.
    torch.testing.assert_close(spz.scales, ours.scales[rows], atol=1e-4, rtol=0.035)
    assert ours.harmonics.std() > 0.03
    for name, half_step in {"means": 1e-3, "opacities": 0.002, "base_colours": 0.014, "harmonics": 0.008}.items():
        torch.testing.assert_close(getattr(spz, name), getattr(ours, name)[rows], atol=half_step, rtol=0)


def y_up(vector):
    x, y, z = vector.tolist()
    return x, z, -y


def test_spark_draws_our_picture_the_right_way_up(node_modules, files, trained, page, tmp_path):
    def serve(route):
        name = urlparse(route.request.url).path[1:]
        route.fulfill(path=(files if name.startswith("scene.") else HERE) / name)

    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.route("**/*", serve)
    page.goto("http://127.0.0.1/spark.html")

    run = StoredRun(trained)
    images, view = run.held_out, run.held_out.views[0].to("cpu")
    ours = images.draw(run.gaussians, 0).colour.detach().cpu().numpy()
    matt = images.draw(Splats.of(run.gaussians).up_to_degree(0).activated(), 0).colour.detach().cpu().numpy()
    assert peak_signal_noise_ratio(ours, matt) < 30  # so a match says that the harmonics were read too
    width, height = view.sizes.tolist()
    camera = {
        "width": width,
        "height": height,
        "fov": math.degrees(2 * math.atan(height / 2 / view.focal_lengths[1])),
        "position": y_up(view.centres),
        "target": y_up(view.centres + view.rotations[2]),
        "background": images.background.tolist(),
    }
    for name in "scene.spz", "scene.ply":  # Spark's manual turns a .ply over, since its y points down.
        address = page.evaluate("view => draw(view)", camera | {"url": name, "flip": name.endswith(".ply")})
        theirs = Image.open(urlopen(address)).convert("RGB")
        theirs.save(tmp_path / f"{name}.png")
        assert peak_signal_noise_ratio(ours, np.asarray(theirs, np.float32) / 255) > 33
    assert errors == []
