"""Bad input stops with one message that names the file."""

import struct
import zlib
from dataclasses import replace

import capture_scenes as scenes
import numpy as np
import pytest
from capture_checks import assert_refused
from capture_scenes import camera_list, save_images, save_json, save_project
from PIL import Image

SHOTS = scenes.shots(4)


def cut(path, share=0.6):
    content = path.read_bytes()
    path.write_bytes(content[: int(len(content) * share)])
    return path


def listed(folder, first_frame=None, taken=SHOTS, **settings):
    content = camera_list(taken) | settings
    content["frames"][0] |= first_frame or {}
    save_images(folder / "images", taken)
    return save_json(folder / "transforms.json", content)


def test_nothing_to_train_on(tmp_path):
    assert_refused(tmp_path / "typo", tmp_path / "typo", "does not exist")
    assert_refused(tmp_path, tmp_path, "no photographs")
    (tmp_path / "notes.txt").write_text("")
    assert_refused(tmp_path / "notes.txt", "notes.txt", "neither a video")
    save_images(tmp_path, SHOTS[:1])
    assert_refused(tmp_path, tmp_path, "only 1 usable image")
    assert_refused(tmp_path / "000.png", "000.png", "only 1 usable image")


def test_a_folder_of_several_captures(tmp_path):
    for name in "train", "truck":
        save_project(tmp_path / name, SHOTS)
    assert_refused(tmp_path, "2 captures", tmp_path / "train")


def test_a_model_without_its_images(tmp_path):
    scenes.save_model(tmp_path / "sparse/0", SHOTS)
    assert_refused(tmp_path, "sparse/0", "None of the images", "000.png")


@pytest.mark.parametrize("share", [0, 0.6])
def test_a_truncated_image(share, tmp_path):
    assert_refused(save_project(tmp_path, SHOTS), cut(tmp_path / "images/002.png", share), "Copy it again")


@pytest.mark.parametrize("share", [0, 0.3, 0.75, 0.999])
@pytest.mark.parametrize("name", ["cameras.bin", "images.bin", "points3D.bin"])
def test_a_truncated_binary_model(name, share, tmp_path):
    assert_refused(save_project(tmp_path, SHOTS), cut(tmp_path / "sparse/0" / name, share), "cut short")


@pytest.mark.parametrize("name", ["cameras.bin", "images.bin", "points3D.bin"])
def test_a_model_file_that_is_noise_or_absent(name, tmp_path):
    path = save_project(tmp_path, SHOTS) / "sparse/0" / name
    path.write_bytes(np.random.default_rng(0).bytes(500))
    assert_refused(tmp_path, path, "damaged")
    path.unlink()
    assert_refused(tmp_path, path, "No such file")


@pytest.mark.parametrize("name", ["cameras.txt", "images.txt", "points3D.txt"])
def test_a_truncated_text_model(name, tmp_path):
    path = cut(save_project(tmp_path, SHOTS, text=True) / "sparse/0" / name, 0.7 if name == "images.txt" else 0.9)
    assert_refused(tmp_path, path, "cut short")


def test_text_points_that_are_cut_at_a_line_break(tmp_path):
    path = cut(save_project(tmp_path, SHOTS, text=True) / "sparse/0/points3D.txt")
    path.write_text(path.read_text().rpartition("\n")[0] + "\n")
    assert_refused(tmp_path, path, "cut short")


def test_a_panorama_that_is_not_a_whole_sphere(tmp_path):
    save_images(tmp_path / "images", SHOTS)
    content = camera_list(SHOTS) | {"camera_model": "EQUIRECTANGULAR"}
    assert_refused(save_json(tmp_path / "transforms.json", content), "whole sphere")


def test_cameras_that_are_all_bad(tmp_path):
    content = camera_list(SHOTS) | {"camera_model": "ORTHOPHOTO"}
    save_images(tmp_path / "images", SHOTS)
    assert_refused(save_json(tmp_path / "transforms.json", content), "0 usable images", "ORTHOPHOTO", "000.png")


def test_a_truncated_list(tmp_path):
    assert_refused(tmp_path, cut(listed(tmp_path)), "cut short")


@pytest.mark.parametrize("body", [b"binary_little_endian 1.0", b"ascii 1.0"])
def test_a_truncated_point_cloud(body, tmp_path):
    properties = b"".join(b"property float %c\n" % axis for axis in b"xyz")
    (tmp_path / "seed.ply").write_bytes(
        b"ply\nformat %s\nelement vertex 9\n%send_header\n1 2 3\n4 5 6\n" % (body, properties)
    )
    assert_refused(listed(tmp_path, ply_file_path="seed.ply"), "seed.ply", "cut short")


@pytest.mark.parametrize(
    ("frame", "phrase"),
    [
        ({"w": 64, "h": 96}, "its camera is 64 × 96"),
        ({"mask_path": "masks/000.png"}, "not there"),
    ],
)
def test_a_bad_frame_is_named(frame, phrase, tmp_path):
    assert_refused(listed(tmp_path, frame), "000.png", phrase)


def test_json_that_is_no_list_of_cameras(tmp_path):
    assert_refused(save_json(tmp_path / "other.json", {"name": 1}), "other.json", "'frames'")
    assert_refused(save_json(tmp_path / "other.json", [1]), "other.json")


def test_cameras_all_in_one_place(tmp_path):
    turning = [replace(shot, pose=scenes.look_at((2, 2, 0), (index, 0, 0))) for index, shot in enumerate(SHOTS)]
    assert_refused(listed(tmp_path / "list", taken=turning), "transforms.json", "one place")
    assert_refused(save_project(tmp_path / "model", turning), "sparse/0", "one place")


def test_a_cropped_image_or_mask(tmp_path):
    (save_project(tmp_path, SHOTS) / "masks").mkdir()
    Image.new("L", (64, 64), 255).save(tmp_path / "masks/001.png")
    assert_refused(tmp_path, "masks/001.png", "64 × 64", "96 × 64")
    Image.new("RGB", (80, 64)).save(tmp_path / "images/002.png")
    assert_refused(tmp_path, "images/002.png", "80 × 64", "96 × 64")


@pytest.mark.parametrize("change", [{"transform_matrix": np.eye(4).tolist()}, {"fl_x": 60}])
def test_layouts_that_disagree(change, tmp_path):
    assert_refused(
        save_project(tmp_path, SHOTS), listed(tmp_path, change), tmp_path / "sparse/0", "disagree", "000.png"
    )


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_100, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side, tmp_path):
    path = save_images(tmp_path, SHOTS) / "001.png"
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    assert_refused(tmp_path, path, "170 megapixels")


def test_too_many_images_are_refused_before_any_is_read(tmp_path):
    assert_refused(save_json(tmp_path / "list.json", {"frames": [{}] * 20_001}), "list.json", "20,000")
    for index in range(5001):
        (tmp_path / f"{index}.jpg").touch()
    assert_refused(tmp_path, tmp_path, "5,000")


@pytest.mark.parametrize(("factor", "phrase"), [(0, "1 or more"), (8, "too few")])
def test_an_impossible_downscale_factor(factor, phrase, tmp_path):
    assert_refused(save_project(tmp_path, SHOTS), phrase, downscale_factor=factor)
