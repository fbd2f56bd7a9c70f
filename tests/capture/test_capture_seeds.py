"""Seed points are found wherever tools put them, and used only if they lie where the cameras look."""

import shutil
from dataclasses import replace

import capture_scenes as scenes
import cv2
import numpy as np
import pytest
from capture_checks import assert_shows_the_room, in_room, load
from capture_scenes import camera_list, save_images, save_json, save_model, save_ply, save_project, surface_points

from lpm_nerfstudio.capture.point_cloud import read_point_cloud

SHOTS = scenes.shots(9, scenes.pinhole(96, 64, 80))
POINTS = surface_points(SHOTS)
IN_LIST = POINTS @ scenes.APPLIED[:3, :3].T


def listed(folder, name="transforms.json"):
    save_images(folder / "images", SHOTS)
    return save_json(folder / name, camera_list(SHOTS))


def assert_seeded(data):
    dataset = load(data)
    np.testing.assert_allclose(in_room(dataset, dataset.metadata["points3D_xyz"]), POINTS, atol=1e-4)
    np.testing.assert_array_equal(dataset.metadata["points3D_rgb"], scenes.colour(POINTS[None])[0])


@pytest.mark.parametrize("place", ["sparse/0/points3D.ply", "sparse/points3D.ply", "lidar.ply", "dense/fused.ply"])
@pytest.mark.parametrize("points_file", ["empty", "absent"])
def test_a_ply_seeds_a_model_that_has_no_points(place, points_file, tmp_path):
    model = save_project(tmp_path, SHOTS, text=True) / "sparse/0"
    lines = (model / "images.txt").read_text().splitlines()
    (model / "images.txt").write_text("".join(f"{line}\n\n" for line in lines if line.endswith(".png")))
    (model / "points3D.txt").write_text("") if points_file == "empty" else (model / "points3D.txt").unlink()
    save_ply(tmp_path / place, POINTS, scenes.colour(POINTS[None])[0])
    assert_seeded(tmp_path)


@pytest.mark.parametrize("name", ["transforms.json", "transforms_train.json"])
def test_a_ply_seeds_a_list_that_does_not_name_it(name, tmp_path):
    listed(tmp_path, name)
    save_ply(tmp_path / "scan.ply", IN_LIST, scenes.colour(POINTS[None])[0])
    (tmp_path / "splat.ply").write_text("ply\nformat ascii 1.0\nelement vertex 0\nproperty float f_dc_0\nend_header\n")
    assert_seeded(tmp_path)


def test_a_ply_in_the_place_of_a_model_seeds_a_list_from_the_models_coordinates(tmp_path):
    listed(tmp_path)
    save_ply(tmp_path / "sparse/0/points3D.ply", POINTS, scenes.colour(POINTS[None])[0])
    assert_seeded(tmp_path)


@pytest.mark.parametrize("coloured", [True, False])
@pytest.mark.parametrize(
    "points",
    [
        (IN_LIST + np.array([3, 1, -1]))[:, [1, 2, 0]] - (3, 1, -1),
        IN_LIST * 1000,
        IN_LIST * 0.5,
        np.add(IN_LIST, (5e5, 4e6, 120)),
        IN_LIST + 1.5,
    ],
    ids=["other axes", "millimetres", "half the size", "georeferenced", "shifted"],
)
def test_points_in_other_coordinates_are_not_used(points, coloured, tmp_path, capsys):
    save_ply(tmp_path / "points.ply", points, scenes.colour(POINTS[None])[0] if coloured else None)
    assert "points3D_xyz" not in load(listed(tmp_path)).metadata
    assert "points.ply do not lie where the cameras look" in capsys.readouterr().out


def test_a_rough_colourless_scan_of_a_part_of_the_scene_is_used(tmp_path):
    part = IN_LIST[POINTS[:, 1] < 0]
    save_ply(tmp_path / "points.ply", part + np.random.default_rng(0).normal(0, 0.03, part.shape))
    assert len(load(listed(tmp_path)).metadata["points3D_xyz"]) == len(part)


@pytest.mark.parametrize(
    ("header", "body"),
    [
        ("ascii", b"1 2 3 1 0.2 0\r\n\r\n-1.#IND 5 6 0 0 0\r\n3 0 1 2\r\n"),
        ("binary_big_endian", np.array([1, 2, 3, 1, 0.2, 0, np.nan, 5, 6, 0, 0, 0], ">f4").tobytes()),
    ],
)
def test_a_mesh_from_windows_with_float_colours(header, body, tmp_path):
    fields = [f"property float32 {name}" for name in ("x", "y", "z", "diffuse_red", "diffuse_green", "diffuse_blue")]
    lines = ["ply", f"format {header} 1.0", "comment été", "element vertex 2", *fields, "element face 1"]
    lines += ["property list uchar int vertex_indices", "end_header", ""]
    (tmp_path / "mesh.ply").write_bytes("\r\n".join(lines).encode() + body)
    points, colours = read_point_cloud(tmp_path / "mesh.ply")
    np.testing.assert_array_equal(points, [[1, 2, 3], [np.nan, 5, 6]])
    assert colours.tolist() == [[255, 51, 0], [0, 0, 0]]


def test_points_that_are_each_seen_once_give_no_tracks(tmp_path):
    lines = (path := save_project(tmp_path, SHOTS, text=True) / "sparse/0/images.txt").read_text().split("\n")
    assert "tracks" in load(tmp_path).metadata
    path.write_text("\n".join(line if line.startswith("#") else " ".join(line.split()[:60]) for line in lines))
    metadata = load(tmp_path).metadata
    assert ("tracks" in metadata, len(metadata["points3D_xyz"])) == (False, 180)


@pytest.mark.parametrize("right", ["images", "input", "frames", "dense/images"])
@pytest.mark.parametrize("wrong", ["other shape", "other pictures", "few"])
def test_of_several_folders_the_one_that_fits_the_model_is_taken(right, wrong, tmp_path):
    others = {
        "other shape": [replace(shot, pixels=shot.pixels[:, 8:-8]) for shot in SHOTS],
        "other pictures": [replace(shot, pixels=cv2.flip(shot.pixels, 1)) for shot in SHOTS],
        "few": SHOTS[:4],
    }[wrong]
    save_model(tmp_path / "sparse/0", SHOTS)
    save_images(tmp_path / ("input" if right == "images" else "images"), others)
    save_images(tmp_path / right, SHOTS)
    dataset = load(tmp_path)
    assert [path.parent for path in dataset.image_filenames] == [tmp_path / right] * 9
    assert_shows_the_room(dataset)


def test_a_model_does_not_take_the_images_of_the_next_project(tmp_path):
    save_project(tmp_path / "a", SHOTS)
    shutil.copytree(tmp_path / "a/images", tmp_path / "b/images")
    (tmp_path / "a/images/004.png").unlink()
    assert len(load(tmp_path / "a")) == 8
