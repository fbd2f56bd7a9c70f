"""One bad camera or point among good ones is left out and named, and changes nothing else."""

import json
from dataclasses import replace

import capture_scenes as scenes
import numpy as np
import pytest
from capture_checks import assert_same_cameras, assert_shows_the_room, load, names
from capture_scenes import camera_list, save_images, save_json, save_model, save_ply, save_project, surface_points

SHOTS = scenes.shots(12, scenes.pinhole(96, 64, 80))
OTHERS = [shot for shot in SHOTS if shot.name != "003.png"]
SPELLINGS = ["NaN", "nan", "-nan(ind)", "1.#QNAN", "-1.#IND00", "inf", "-Infinity", "1.#INF"]


def assert_left_out(data, capsys, phrase):
    dataset = load(data)
    assert names(dataset) == [shot.name for shot in OTHERS]
    assert any(phrase in line and "003.png" in line for line in capsys.readouterr().out.splitlines())
    assert_shows_the_room(dataset)
    assert names(load(data, "test", eval_mode="interval")) == ["000.png", "008.png"]
    return dataset


def listed(folder, change, points=False):
    content = camera_list(SHOTS)
    content["frames"][3] |= change
    save_images(folder / "images", SHOTS)
    if points:
        save_ply(folder / "sparse_pc.ply", surface_points(SHOTS) @ scenes.APPLIED[:3, :3].T)
    return save_json(folder / "transforms.json", content)


@pytest.mark.parametrize("spelling", [*SPELLINGS, "null", '"NaN"'])
def test_nan_in_a_list_however_it_is_spelt(spelling, tmp_path, capsys):
    path = listed(tmp_path, {"transform_matrix": [["HERE"] * 4] * 4, "comment": 'a "nan" and inf, // in words'})
    path.write_text(path.read_text().replace('"HERE"', spelling) + "// edited")
    assert_left_out(path, capsys, "NaN")


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"transform_matrix": np.diag([1, 1, -1, 1]).tolist()}, "mirrored"),
        ({"transform_matrix": [1, 2, 3]}, "3 × 4"),
        ({"fl_x": 0, "fl_y": 0}, "fl_x"),
        ({"fl_x": -80}, "focal length"),
        ({"fl_x": "wide"}, "wide"),
        ({"fl_x": 2000, "fl_y": 2000}, "focal length"),
        ({"cx": 1e6}, "principal point"),
        ({"k1": np.nan}, "NaN"),
        ({"k1": 5e3}, "distortion"),
        ({"w": np.nan}, "NaN"),
    ],
)
def test_a_bad_frame(change, phrase, tmp_path, capsys):
    assert_left_out(listed(tmp_path, change), capsys, phrase)


def edit_pose(folder, change):
    lines = (path := folder / "sparse/0/images.txt").read_text().split("\n")
    row = next(index for index, line in enumerate(lines) if line.endswith("003.png"))
    lines[row : row + 2] = change(lines[row].split(), lines[row + 1])
    path.write_text("\n".join(lines))


@pytest.mark.parametrize("spelling", SPELLINGS[1:4])
def test_nan_in_a_text_model(spelling, tmp_path, capsys):
    edit_pose(save_project(tmp_path, SHOTS, text=True), lambda w, seen: [" ".join([*w[:5], spelling, *w[6:]]), seen])
    lines = (path := tmp_path / "sparse/0/points3D.txt").read_text().split("\n")
    words = lines[5].split()
    path.write_text("\n".join([*lines[:5], " ".join([words[0], spelling, *words[2:]]), *lines[6:]]))
    points = assert_left_out(tmp_path, capsys, "NaN").metadata["points3D_xyz"]
    assert len(points) == 239
    assert points.isfinite().all()


def test_nan_in_a_binary_model(tmp_path, capsys):
    save_project(tmp_path, [*OTHERS, replace(SHOTS[3], pose=SHOTS[3].pose * (1, 1, 1, np.nan))])
    assert_left_out(tmp_path, capsys, "NaN")


def test_tracks_may_name_an_image_that_was_deleted(tmp_path, capsys):
    edit_pose(save_project(tmp_path, SHOTS, text=True), lambda *_: [])
    dataset = load(tmp_path)
    assert "no pose for them (1): 003.png" in capsys.readouterr().out
    assert (len(dataset), len(dataset.metadata["points3D_xyz"])) == (11, 240)
    assert len(dataset.metadata["tracks"].views.unique()) == 11


@pytest.mark.parametrize("keeps_observations", [False, True])
@pytest.mark.parametrize("distance", [15, 3000])
def test_a_stray_camera_moves_neither_centre_nor_scale(distance, keeps_observations, tmp_path, capsys):
    def stray(words, seen):
        return [" ".join([*words[:5], str(distance), *words[6:]]), seen * keeps_observations]

    edit_pose(save_project(tmp_path / "stray", SHOTS, text=True), stray)
    dataset = assert_left_out(tmp_path / "stray", capsys, "Left out")
    assert_same_cameras(dataset, load(save_project(tmp_path / "clean", OTHERS)))


@pytest.mark.parametrize("beside", ["nothing", "points", "model"])
def test_a_stray_camera_in_a_list(beside, tmp_path, capsys):
    far = np.array(camera_list(SHOTS)["frames"][3]["transform_matrix"]) * (1, 1, 1, 100)
    listed(tmp_path, {"transform_matrix": far.tolist()}, points=beside == "points")
    if beside == "model":
        save_model(tmp_path / "colmap/sparse/0", SHOTS)
    assert_left_out(tmp_path, capsys, "Left out")


@pytest.mark.parametrize("save", ["model", "list"])
def test_a_far_camera_that_does_see_the_scene_is_kept(save, tmp_path, capsys):
    pose = scenes.look_at((3.9, 3.9, 3.5))
    near = [scenes.look_at((1.3 + 0.02 * i, 1.3 - 0.03 * i, 0.5 + 0.05 * (i % 3))) for i in range(11)]
    taken = [
        replace(s, pose=p, pixels=scenes.photograph(s.optics, p)) for s, p in zip(SHOTS, [*near, pose], strict=True)
    ]
    save_images(tmp_path / "images", taken)
    if save == "model":
        save_model(tmp_path / "sparse/0", taken)
    else:
        save_ply(tmp_path / "points.ply", surface_points(taken) @ scenes.APPLIED[:3, :3].T)
        (tmp_path / "transforms.json").write_text(json.dumps(camera_list(taken)))
    dataset = load(tmp_path)
    assert len(dataset) == 12
    assert len(capsys.readouterr().out.splitlines()) == 1
    centres = dataset.cameras.camera_to_worlds[:, :, 3]
    assert centres[:11].mean(0).norm() < 1e-5


@pytest.mark.parametrize("change", [{"fl_x": 160}, {"fl_x": 160, "fl_y": 160}, {"cx": 0}], ids=str)
def test_a_possible_lens_that_the_pictures_contradict(change, tmp_path, capsys):
    assert_left_out(listed(tmp_path, change, points=True), capsys, "focal length or principal point")


def test_a_frame_that_names_no_image(tmp_path, capsys):
    assert names(load(listed(tmp_path, {"file_path": None}))) == [shot.name for shot in OTHERS]
    assert "frame 3, which has no file_path" in capsys.readouterr().out
