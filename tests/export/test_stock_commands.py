"""`ns-render` and `ns-export` on our runs: every camera type, the crop's colour, and the subcommands for rays."""

import importlib
import json
import shlex
import sys
from unittest.mock import patch

import numpy as np
import pytest
import torch
from export_runs import ns_lpm
from nerfstudio.cameras.cameras import Cameras, CameraType
from PIL import Image

from lpm_nerfstudio.plugin.stored_run import StoredRun

LOOKING_ALONG_Y = [1, 0, 0, 0, 0, 0, -1, 0, 0, 1, 0, 0, 0, 0, 0, 1]
BEADS = torch.tensor([[0.1, 0.5, 0.1], [-0.3, 0.3, -0.15], [0.35, 0.2, 0.3]])
"""Red, green and blue. They are near, so that the two eyes see them pixels apart."""


def stock(script, *words):
    with patch.object(sys, "argv", [script, *map(str, words)]):
        importlib.import_module(f"nerfstudio.scripts.{script}").entrypoint()


@pytest.fixture(scope="module")
def beads(trained):
    model = StoredRun(trained).model
    rows = {name: torch.zeros_like(values[:3]) for name, values in model.gauss_params.items()}
    rows |= {"means": BEADS, "features_dc": 3.5 * torch.eye(3) - 1.75, "quats": torch.ones(3, 4)}
    model.gauss_params.update(rows | {"scales": rows["scales"] - 4.5, "opacities": rows["opacities"] + 5})
    model.set_background(torch.zeros(3))
    return model


@pytest.mark.parametrize(
    "kind", ["FISHEYE", "EQUIRECTANGULAR", "OMNIDIRECTIONALSTEREO_L", "OMNIDIRECTIONALSTEREO_R", "VR180_L", "VR180_R"]
)
def test_each_bead_is_drawn_where_nerfstudios_rays_meet_it(beads, kind):
    pose, focal = torch.tensor(LOOKING_ALONG_Y).view(1, 4, 4)[:, :3].float(), 50.0 if kind == "FISHEYE" else 128.0
    camera = Cameras(pose, focal, focal, 128.0, 64.0, 256, 128, camera_type=CameraType[kind])
    outputs, rays = beads.get_outputs_for_camera(camera), camera.generate_rays(0)
    for channel, bead in enumerate(BEADS):
        weights = outputs["rgb"][..., channel, None] ** 2
        origin, direction = ((weights * part).sum((0, 1)) / weights.sum() for part in (rays.origins, rays.directions))
        assert torch.cosine_similarity(direction, bead - origin, dim=0).clamp(max=1).acos() < 0.02  # under a pixel
        assert abs((weights * outputs["depth"]).sum() / weights.sum() / (bead - origin).norm() - 1) < 0.05


def rendered(trained, folder, kind, **more):
    path = {"camera_type": kind, "render_width": 128, "render_height": 64, "seconds": 1} | more
    path["camera_path"] = [{"camera_to_world": LOOKING_ALONG_Y, "fov": 90}]
    (folder / "path.json").write_text(json.dumps(path))
    flags = "--camera-path-filename", folder / "path.json", "--output-format", "images", "--image-format", "png"
    stock("render", "camera-path", "--load-config", trained, "--output-path", folder / kind, *flags)
    return np.array(Image.open(folder / kind / "00000.png"))[..., :3].astype(int)


def test_ns_render_gives_each_eye_its_own_panorama(trained, tmp_path):
    middle = rendered(trained, tmp_path, "equirectangular")
    left, right = np.split(rendered(trained, tmp_path, "omnidirectional"), 2)
    assert np.abs(left - right).mean() > 1
    assert np.abs((left + right) / 2 - middle).mean() < np.abs(np.flip(left, 0) - middle).mean() / 3


def test_a_crop_has_its_background_colour(trained, tmp_path):
    crop = {"crop_center": [0, 0, -0.4], "crop_scale": [2, 4, 1], "crop_rot": [0, 0, 0]}
    picture = rendered(trained, tmp_path, "perspective", crop=crop | {"crop_bg_color": {"r": 255, "g": 0, "b": 255}})
    is_magenta = (picture == [255, 0, 255]).all(-1)
    assert is_magenta[0].all() and not is_magenta[-1].all()


@pytest.mark.parametrize("subcommand", ["spiral", "pointcloud", "tsdf", "poisson", "marching-cubes"])
def test_a_subcommand_for_rays_names_a_command_that_works(trained, tmp_path, monkeypatch, subcommand):
    monkeypatch.chdir(tmp_path)
    words = ["render", subcommand] if subcommand == "spiral" else ["exporter", subcommand, "--output-dir", tmp_path]
    with pytest.raises(SystemExit, match=f"Error: ns-.* {subcommand} needs") as stopped:
        stock(*words, "--load-config", trained)
    program, *advised = shlex.split(stopped.value.code.splitlines()[-1])
    assert program == "ns-lpm"
    if subcommand in ("spiral", "tsdf"):
        ns_lpm(*advised, *(["--seconds", 0.1, "--width", 64, "--height", 48] if subcommand == "spiral" else []))
        assert (tmp_path / advised[-1]).stat().st_size > 1000
