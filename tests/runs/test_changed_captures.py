"""Photographs, masks and poses that have changed or been added since the run that is being continued."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import capture_scenes as scenes
import numpy as np
import pycolmap
import pytest
import torch
from PIL import Image
from run_commands import checkpoints, evaluate, folder_of, new_run, resume, run, summary_of

from lpm_nerfstudio.capture.lens import Lens
from lpm_nerfstudio.capture.sources import Source
from lpm_nerfstudio.capture.undistortion import undistorted_cameras
from lpm_nerfstudio.plugin.runs.files import read_settings

pytestmark = pytest.mark.slow


def stored(folder):
    return torch.load(folder / "cameras.pt", weights_only=True)


def poses_of(folder, split):
    views = stored(folder)[split]
    return dict(zip((Path(path).name for path in views["images"]), views["cameras"]["camera_to_worlds"], strict=True))


def branch(earlier, data, output, *flags):
    place = "--output-dir", output, "--experiment-name", "scene", "--timestamp", "run"
    return resume(earlier, "--data", data, *place, *flags).succeeded(), folder_of(output)


def repaint_a_pixel(project):
    """The file keeps its size and its dates."""
    path = project / "images" / "00003.png"
    status, image = path.stat(), Image.open(path)
    image.putpixel((0, 0), (1, 2, 3))
    image.save(path, optimize=True)
    assert path.stat().st_size <= status.st_size
    os.truncate(path, status.st_size)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def add_masks(project):
    (project / "masks").mkdir()
    for path in (project / "images").iterdir():
        Image.fromarray(np.pad(np.full((40, 64), 255, np.uint8), ((8, 0), (0, 0)))).save(project / "masks" / path.name)


def move_the_model(project):
    model = pycolmap.Reconstruction(project / "sparse" / "0")
    model.transform(pycolmap.Sim3d(3.0, pycolmap.Rotation3d(np.array([0.3, -1.0, 0.5])), np.array([5.0, 1, -2])))
    model.write(project / "sparse" / "0")


@pytest.mark.parametrize(
    ("change", "named"), [(repaint_a_pixel, "00003.png"), (add_masks, "Added (10)"), (move_the_model, "images.bin")]
)
def test_a_changed_capture_is_refused_until_it_is_given_and_then_starts_a_branch(
    capture, copied, tmp_path, change, named
):
    project, before = shutil.copytree(capture, tmp_path / "project"), checkpoints(copied)[-1].read_bytes()
    resume(copied, "--data", project).succeeded()
    change(project)
    resume(copied).refused(named, "--data")
    _, folder = branch(copied, project, tmp_path)
    assert checkpoints(copied)[-1].read_bytes() == before
    for split in "train", "test":
        torch.testing.assert_close(poses_of(folder, split), poses_of(copied, split), atol=1e-3, rtol=0)
    assert all(bool(each["mask"]) == (change is add_masks) for each in stored(folder)["train"]["metadata"]["sources"])
    assert summary_of(folder)["psnr"] > summary_of(copied)["psnr"] - 1


def without_the_last(count, capture, project):
    model = pycolmap.Reconstruction(shutil.copytree(capture, project) / "sparse" / "0")
    for image in sorted(model.images.values(), key=lambda image: image.name)[-count:]:
        (project / "images" / image.name).unlink()
        model.deregister_frame(image.frame_id)
    model.write(project / "sparse" / "0")
    return project


@pytest.fixture(scope="module")
def partial_run(capture, tmp_path_factory):
    """Of seven of the ten photographs, in other coordinates."""
    output = tmp_path_factory.mktemp("partial")
    move_the_model(without_the_last(3, capture, output / "project"))
    run(*new_run(output / "project", output, "--pipeline.model.camera-optimizer.mode", "SO3xR3")).succeeded()
    return folder_of(output)


def distances(poses):
    centres = torch.stack([poses[name][:, 3] for name in sorted(poses)])
    return torch.pdist(centres) / torch.pdist(centres).mean()


def test_photographs_with_poses_of_their_own_join_the_runs_frame(capture, partial_run, unbroken, tmp_path):
    result, folder = branch(partial_run, capture, tmp_path)
    assert "00007.png, 00008.png, 00009.png" in result.output
    ours, earlier = poses_of(folder, "train"), poses_of(partial_run, "train")
    torch.testing.assert_close({name: ours[name] for name in earlier}, earlier, atol=1e-3, rtol=0)
    torch.testing.assert_close(distances(ours), distances(poses_of(unbroken, "train")), atol=1e-3, rtol=0)
    assert poses_of(folder, "test").keys() == poses_of(unbroken, "test").keys()
    frames = [(each / "dataparser_transforms.json").read_text() for each in (folder, partial_run)]
    assert frames[0] == frames[1]
    assert read_settings(folder / "config.yml").max_num_iterations < 40
    evaluate(folder, tmp_path / "scores.json").succeeded()
    assert json.loads((tmp_path / "scores.json").read_text())["results"]["psnr"] == summary_of(folder)["psnr"]
    assert "Resuming" in resume(folder).succeeded().output


@pytest.fixture(scope="module")
def run_and_spares(tmp_path_factory):
    """A run on an arc of photographs, and the whole arc, of which it lacks two."""
    output = tmp_path_factory.mktemp("arc")
    taken = scenes.shots(11, scenes.pinhole(240, 180, 190), detail=4, degrees=60)
    project = scenes.save_project(output / "project", [shot for i, shot in enumerate(taken) if i not in (3, 7)])
    run(*new_run(project, output, "--max-num-iterations", 10, "--pipeline.model.lpm.enabled", False)).succeeded()
    return folder_of(output), taken


def test_photographs_without_poses_are_placed_and_can_be_added_twice(run_and_spares, tmp_path):
    earlier, taken = run_and_spares
    # The first has the name of a held-out photograph, as a camera's next card may.
    first = scenes.save_images(tmp_path / "first", [replace(taken[3], name="000.png")])
    _, once = branch(earlier, first, tmp_path / "once")
    _, twice = branch(once, scenes.save_images(tmp_path / "second", [taken[7]]) / "007.png", tmp_path / "twice")
    centres = stored(twice)["train"]["cameras"]["camera_to_worlds"][:, :, 3].double().numpy()
    assert scenes.centre_error(centres, [taken[i].pose[:3, 3] for i in (1, 2, 4, 5, 6, 8, 9, 3, 7)]) < 0.01
    assert list(poses_of(twice, "test")) == ["000.png", "010.png"]
    evaluate(twice, tmp_path / "scores.json").succeeded()


def test_a_branch_keeps_the_focal_lengths_that_the_run_adjusted(run_and_spares, tmp_path):
    earlier, taken = shutil.copytree(run_and_spares[0], tmp_path / "run"), run_and_spares[1]
    # The run as it would be stored had the capture's focal length been 5% short, and then adjusted.
    views = stored(earlier)
    for source in (*views["train"]["metadata"]["sources"], *views["test"]["metadata"]["sources"]):
        source["lens"]["params"] = (180.0, 180.0, *source["lens"]["params"][2:])
        source["pinhole"] |= {"fx": 180.0, "fy": 180.0}
    torch.save(views, earlier / "cameras.pt")
    _, folder = branch(earlier, scenes.save_images(tmp_path / "more", [taken[3]]), tmp_path)
    for split in "train", "test":
        assert stored(folder)[split]["cameras"]["fx"].flatten().tolist()[:7] == pytest.approx(
            views[split]["cameras"]["fx"].flatten().tolist(), rel=1e-4
        )


@pytest.mark.parametrize(
    "lens",
    [
        Lens("SIMPLE_PINHOLE", 800, 600, (700, 400, 300)),
        Lens("SIMPLE_RADIAL", 800, 600, (700, 400, 300, -0.1)),
        Lens("FULL_OPENCV", 800, 600, (700, 690, 410, 290, -0.1, 0.02, 1e-3, -1e-3, 0, 0, 0, 0)),
        Lens("OPENCV_FISHEYE", 800, 600, (300, 300, 400, 300, 0, 0, 0, 0)),
    ],
    ids=lambda lens: lens.model,
)
def test_an_adjusted_lens_shows_at_each_pixel_what_the_adjusted_pinhole_did(lens):
    (pinhole,), zoom = undistorted_cameras(lens.reduced(2)), np.array([1.05, 1.04, 1])
    adjusted = Source(lens, pinhole, 2).lens_with(*zoom[:2] * (pinhole.fx, pinhole.fy))
    rays = lens.rays(np.random.default_rng(0).uniform((0, 0), lens.size, (500, 2)))
    rays = rays[pinhole.sees(rays)]
    misses = adjusted.camera.img_from_cam(rays / zoom) - lens.camera.img_from_cam(rays)
    assert np.abs(misses).max() < (1 if "FISHEYE" in lens.model else 0.2)


def test_photographs_of_another_place_are_refused(run_and_spares, tmp_path):
    earlier, taken = run_and_spares
    other = replace(taken[3], pixels=scenes.photograph(taken[3].optics, taken[3].pose, detail=4, seed=1))
    resume(earlier, "--data", scenes.save_images(tmp_path / "other", [other])).refused(tmp_path / "other")
