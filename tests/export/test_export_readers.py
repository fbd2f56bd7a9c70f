"""Other people's software reads our files: splat-transform, the glTF validator, and Spark and our page in a browser."""

import io
import json
import math
import shutil
import subprocess
import time
from dataclasses import replace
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

from lpm_nerfstudio.export.camera_paths import turntable
from lpm_nerfstudio.export.cleaning import subject_of
from lpm_nerfstudio.export.coordinates import Similarity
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
    for name in "scene.ply", "scene.spz", "scene.sog", "scene.glb":
        export(trained, folder / name, "--no-score")
    return folder


def axes(gaussians):
    return torch.from_numpy(Rotation.from_quat(gaussians.quats, scalar_first=True).as_matrix())


@pytest.mark.parametrize("name", ["scene.ply", "scene.spz", "scene.sog", "scene.glb"])
def test_splat_transform_reads_the_same_scene_from_every_format(node_modules, files, tmp_path, name):
    command = ["node", node_modules / "@playcanvas/splat-transform/bin/cli.mjs", files / name, tmp_path / "read.ply"]
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL)
    ours, theirs = read_ply(files / "scene.ply"), read_ply(tmp_path / "read.ply")
    # It takes an .spz's numbers as they are. It turns a .glb's y up to y down about z, and we about x.
    if axis := {"scene.spz": "x", "scene.glb": "y"}.get(name):
        theirs = Similarity(Rotation.from_euler(axis, 180, degrees=True)).gaussians(theirs)

    ours = ours[rows := torch.cdist(theirs.means.double(), ours.means.double()).argmin(1)]  # The order may differ.
    assert sorted(rows.tolist()) == list(range(len(rows)))
    assert (axes(theirs) * axes(ours)).sum(1).abs().min() > 0.999  # An axis has no sign.
    torch.testing.assert_close(theirs.scales, ours.scales, atol=3e-4, rtol=0.1)
    for field, half_step in {"means": 1e-3, "opacities": 0.002, "base_colours": 0.05}.items():
        torch.testing.assert_close(getattr(theirs, field), getattr(ours, field), atol=half_step, rtol=0)
    assert ours.harmonics.std() > 0.03
    assert (theirs.harmonics - ours.harmonics).std() < ours.harmonics.std() * (0.5 if name == "scene.sog" else 0.2)


def test_the_gltf_validator_passes_a_glb(node_modules, files, tmp_path):
    """Its last release refuses any attribute named after an extension (glTF-Validator#252), so those are renamed."""
    (path := tmp_path / "a.glb").write_bytes(
        (files / "scene.glb").read_bytes().replace(b"KHR_gaussian_splatting:", 23 * b"_")
    )
    script = """require("gltf-validator").validateBytes(require("fs").readFileSync(process.argv[1]))
        .then(report => console.log(JSON.stringify(report.issues)))"""
    report = subprocess.run(["node", "-e", script, path], cwd=HERE, check=True, capture_output=True)
    faults = [issue for issue in json.loads(report.stdout)["messages"] if issue["severity"] < 2]
    assert faults == []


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
    matt = images.draw(run.gaussians.up_to_degree(0), 0).colour.detach().cpu().numpy()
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


def test_the_page_opens_from_disk_draws_our_picture_and_orbits(trained, page, tmp_path):
    title = "</title></script><img src=x onerror=alert(1)> & {{ 7*7 }}"
    export(trained, tmp_path / "a.html", "--title", title, "--no-score")
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.set_viewport_size({"width": 192, "height": 144})
    page.goto((tmp_path / "a.html").as_uri())
    page.get_by_role("status").filter(has_text="Drag").wait_for()
    assert page.title() == page.locator("summary b").text_content() == title
    assert "Permission is hereby granted" in page.locator("pre").text_content()
    page.add_style_tag(content="aside { display: none }")

    run = StoredRun(trained)
    cameras = turntable(subject_of(run), run.training.views, 1)
    ours = replace(run.training, views=cameras.views(192, 144)).draw(run.gaussians, 0).colour.numpy()

    def wait_for_likeness(holds):
        deadline = time.monotonic() + 100
        while not holds(psnr := peak_signal_noise_ratio(ours, screenshot(page))):
            assert time.monotonic() < deadline, psnr

    wait_for_likeness(lambda psnr: psnr > 33)
    page.mouse.move(20, 70), page.mouse.down(), page.mouse.move(180, 70), page.mouse.up()
    wait_for_likeness(lambda psnr: psnr < 22)
    page.mouse.dblclick(90, 70)
    wait_for_likeness(lambda psnr: psnr > 30)
    touch = page.context.new_cdp_session(page)
    for kind, points in ("touchStart", [20]), ("touchMove", [100]), ("touchMove", [180]):
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": 70} for x in points]})
    wait_for_likeness(lambda psnr: psnr < 22)
    assert errors == [] and [url for url in requests if not url.startswith(("file:", "blob:", "data:"))] == []


def screenshot(page):
    return np.asarray(Image.open(io.BytesIO(page.screenshot())).convert("RGB"), np.float32) / 255
