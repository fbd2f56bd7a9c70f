"""Lenses, turned photographs, pixel formats and masks."""

from dataclasses import replace

import capture_scenes as scenes
import cv2
import numpy as np
import pillow_heif
import pytest
import torch
from capture_checks import assert_same_cameras, assert_shows_the_room, load
from capture_scenes import Optics, camera_list, save_images, save_json, save_model, save_project, save_turned
from nerfstudio.data.dataparsers.nerfstudio_dataparser import NerfstudioDataParserConfig
from PIL import Image

from lpm_nerfstudio.capture.images import read_image
from lpm_nerfstudio.capture.masks import read_mask
from lpm_nerfstudio.plugin.dataset import PinholeDataset
from lpm_nerfstudio.plugin.photographs import ImageCache

pillow_heif.register_heif_opener()

DISTORTED = Optics(params=(80.0, 78.0, 51.0, 30.0, -0.15, 0.03, 0.02, -0.01))
FISHEYE = Optics("OPENCV_FISHEYE", 128, 96, (45.0, 45.0, 65.0, 47.0, 0.03, 0, 0, 0))
PANORAMA = Optics("EQUIRECTANGULAR", 384, 192, (384, 192))


def as_list(folder, taken):
    save_images(folder / "images", taken)
    return save_json(folder / "transforms.json", camera_list(taken))


def assert_tracks_meet_their_points(dataset):
    tracks = dataset.metadata["tracks"]
    poses = dataset.cameras.camera_to_worlds[tracks.views]
    offsets = dataset.metadata["points3D_xyz"][tracks.point_ids] - poses[:, :, 3]
    x, y, z = (offsets[:, None] @ poses[:, :, :3])[:, 0].T
    torch.testing.assert_close(tracks.points, torch.stack([-x / z, y / z], 1), atol=1e-3, rtol=0)


@pytest.mark.parametrize("save", [save_project, as_list])
@pytest.mark.parametrize("optics", [DISTORTED, FISHEYE, PANORAMA], ids=lambda optics: optics.model)
def test_any_lens_gives_true_pinhole_views(optics, save, tmp_path):
    dataset = load(save(tmp_path, scenes.shots(3, optics)))
    assert len(dataset) == (18 if optics is PANORAMA else 3)
    assert_shows_the_room(dataset, tolerance=1.5)
    if save is save_project:
        assert_tracks_meet_their_points(dataset)


@pytest.mark.parametrize("optics", [FISHEYE, PANORAMA], ids=lambda optics: optics.model)
def test_nerfstudio_means_the_same_by_these_lenses(optics, tmp_path):
    """So the test's own idea of them is not all that we agree with."""
    shot, *_ = taken = scenes.shots(3, optics)
    config = NerfstudioDataParserConfig(data=as_list(tmp_path, taken), eval_mode="all", orientation_method="none")
    theirs = config.setup().get_dataparser_outputs().cameras.generate_rays(0).directions.numpy()
    ours = optics.rays(scenes.pixel_grid(optics.width, optics.height)) @ (scenes.APPLIED @ shot.pose)[:3, :3].T
    assert np.median(np.abs(theirs - ours)) < 1e-3


@pytest.mark.parametrize(
    "terms",
    [
        {"camera_model": "OPENCV", "k1": -0.1, "k2": 0.05, "k3": -0.02, "k4": 0.2, "p1": 0.01, "p2": -0.02},
        {"camera_model": "OPENCV", "k1": 0.038, "k2": 0.017, "k3": -0.124, "k4": 0.078},
        {"camera_model": "OPENCV_FISHEYE", "k1": 0.03, "k3": 0.02, "k4": -0.01, "p1": 0.02, "p2": -0.01},
    ],
    ids=str,
)
def test_every_lens_term_means_what_it_does_to_nerfstudio(terms, tmp_path):
    content = camera_list(taken := scenes.shots(3))
    content["frames"] = [frame | terms for frame in content["frames"]]
    save_images(tmp_path / "images", taken)
    path = save_json(tmp_path / "transforms.json", content | {"camera_model": terms["camera_model"]})
    camera = NerfstudioDataParserConfig(data=path, eval_mode="all").setup().get_dataparser_outputs().cameras[0]
    theirs = (camera.generate_rays(0).directions @ camera.camera_to_worlds[:, :3]).numpy() * (1, -1, -1)
    lens = load(path).sources[0].lens
    assert np.abs(lens.rays(scenes.pixel_grid(96, 64)) - theirs.reshape(-1, 3)).max() < 2e-4


def test_a_rational_lens_in_a_list(tmp_path):
    taken = scenes.shots(3, Optics(params=(*DISTORTED.params, 0.1, 0.3, -0.1, 0.2)))
    content = camera_list(taken) | {"camera_model": "FULL_OPENCV", "k3": 0.1, "k4": 0.3, "k5": -0.1, "k6": 0.2}
    save_images(tmp_path / "images", taken)
    assert_shows_the_room(load(save_json(tmp_path / "transforms.json", content)), tolerance=1.5)


def test_the_dark_corners_of_a_fisheye_are_not_trained_on(tmp_path, capsys):
    lit = np.linalg.norm(scenes.pixel_grid(128, 96) - (64, 48), axis=-1, keepdims=True) < 41
    taken = [
        replace(shot, pixels=np.where(lit, 255, 0).repeat(3, -1).astype("u1")) for shot in scenes.shots(3, FISHEYE)
    ]
    save_images(tmp_path / "images", taken)
    path = save_json(tmp_path / "transforms.json", camera_list(taken) | {"fisheye_crop_radius": 40})
    theirs = NerfstudioDataParserConfig(data=path, eval_mode="all").setup().get_dataparser_outputs()
    for dataset in load(path), PinholeDataset(theirs):
        assert dataset.get_numpy_image(0).min() == 255
        assert min(dataset.get_numpy_image(0).shape[:2]) > 55
    assert "only the middle 2" in capsys.readouterr().out


def test_exposures_come_from_exif(tmp_path):
    save_project(tmp_path, taken := scenes.shots(3))
    exif = Image.Exif()
    exif[0x8769] = {0x829A: 1 / 100, 0x829D: 2.0, 0x8827: 800}
    Image.fromarray(taken[1].pixels).save(tmp_path / "images/001.png", exif=exif.tobytes())
    np.testing.assert_allclose(load(tmp_path).metadata["exposures"], [np.nan, 1, np.nan], atol=1e-6)


def test_all_the_crops_of_a_panorama_are_held_out_together(tmp_path):
    save_project(tmp_path, scenes.shots(3, PANORAMA))
    assert [path.name for path in load(tmp_path, "test", eval_mode="interval").image_filenames] == ["000.png"] * 6


@pytest.mark.parametrize("save", [save_project, as_list])
def test_mixed_sizes_and_cameras(save, tmp_path):
    lenses = [DISTORTED, scenes.pinhole(61, 97, 70), scenes.pinhole(150, 100, 200)]
    dataset = load(save(tmp_path, [scenes.shots(3, optics)[i] for i, optics in enumerate(lenses)]))
    assert_shows_the_room(dataset, tolerance=1)
    assert dataset.cameras.width[1:].flatten().tolist() == [61, 150]


def test_large_photographs_are_halved_unasked(tmp_path):
    dataset = load(save_project(tmp_path, scenes.shots(3, scenes.pinhole(1701, 41, 1500))))
    assert dataset.get_numpy_image(0).shape == (20, 850, 3)
    assert_shows_the_room(dataset)


def posed_for_stored_pixels(shot, turns):
    """The same shot by a camera that was rolled, so that its pixels need `turns` clockwise."""
    for _ in range(turns):
        fx, fy, cx, cy, k1, k2, p1, p2 = shot.optics.params
        width, height = shot.optics.width, shot.optics.height
        optics = Optics("OPENCV", height, width, (fy, fx, cy, width - cx, k1, k2, -p2, p1))
        right, down, forward, centre = shot.pose.T
        shot = replace(shot, optics=optics, pose=np.column_stack([down, -right, forward, centre]))
    return shot


@pytest.mark.parametrize("as_stored", [True, False])
@pytest.mark.parametrize(
    ("turns", "optics", "suffix"),
    [
        *((turns, DISTORTED, ".png") for turns in (1, 2, 3)),
        (1, scenes.pinhole(64, 64, 60), ".png"),
        *((1, DISTORTED, suffix) for suffix in (".jpg", ".tif", ".heic")),
    ],
)
def test_turned_photographs_whichever_way_their_poses_were_computed(turns, optics, suffix, as_stored, tmp_path):
    taken = [replace(shot, name=shot.name.replace(".png", suffix)) for shot in scenes.shots(3, optics)]
    for shot in taken:
        save_turned(tmp_path / "images" / shot.name, shot.pixels, turns)
    save_model(tmp_path / "sparse/0", [posed_for_stored_pixels(shot, turns * as_stored) for shot in taken])
    dataset = load(tmp_path)
    assert_same_cameras(dataset, load(save_project(tmp_path / "upright", scenes.shots(3, optics))))
    assert_shows_the_room(dataset, tolerance=2)
    assert_tracks_meet_their_points(dataset)


@pytest.mark.parametrize("as_stored", [True, False])
def test_without_points_an_upside_down_photograph_goes_with_the_others(as_stored, tmp_path):
    taken = scenes.shots(3, DISTORTED)
    for turns, shot in enumerate(taken):
        save_turned(tmp_path / "images" / shot.name, shot.pixels, turns)
    posed = [posed_for_stored_pixels(shot, turns * as_stored) for turns, shot in enumerate(taken)]
    assert_shows_the_room(load(save_json(tmp_path / "transforms.json", camera_list(posed))), tolerance=1)


RGB = scenes.shots(1)[0].pixels
GREY = RGB[..., :1].repeat(3, -1)
FORMATS = {
    "grey.png": (lambda path: Image.fromarray(GREY[..., 0]).save(path), GREY, 0),
    "grey16.png": (lambda path: cv2.imwrite(str(path), GREY[..., 0].astype(np.uint16) * 257), GREY, 0),
    "grey16.tif": (lambda path: cv2.imwrite(str(path), GREY[..., 0].astype(np.uint16) * 257), GREY, 0),
    "rgb16.png": (lambda path: cv2.imwrite(str(path), RGB[..., ::-1].astype(np.uint16) * 257), RGB, 0),
    "rgb16.tif": (lambda path: cv2.imwrite(str(path), RGB[..., ::-1].astype(np.uint16) * 257), RGB, 0),
    "opaque.png": (lambda path: Image.fromarray(RGB).convert("RGBA").save(path), RGB, 0),
    "cmyk.JPG": (lambda path: Image.fromarray(RGB).convert("CMYK").save(path, quality=100), RGB, 1),
    "palette.png": (lambda path: Image.fromarray(GREY[..., 0]).convert("P").save(path), GREY, 0),
    "phone.HEIC": (lambda path: Image.fromarray(RGB).save(path, quality=-1, chroma=444), RGB, 1),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_pixel_format_becomes_rgb_bytes(name, tmp_path):
    save, true, tolerance = FORMATS[name]
    save(tmp_path / name)
    found = np.asarray(read_image(tmp_path / name))
    assert (found.shape, found.dtype) == (true.shape, np.uint8)
    assert np.abs(found.astype(int) - true).mean() <= tolerance


def test_alpha_is_kept_and_hidden_colours_do_not_bleed(tmp_path):
    pixels = np.full((64, 96, 4), (200, 0, 0, 255), np.uint8)
    pixels[:, 49:] = 0, 255, 0, 0
    save_project(tmp_path, [replace(shot, pixels=pixels) for shot in scenes.shots(3)])
    row = load(tmp_path, downscale_factor=2).get_numpy_image(0)[0]
    np.testing.assert_allclose(row[23:25], [(200, 0, 0, 255), (200, 0, 0, 128)], atol=1)
    assert row[25, 3] == 0


@pytest.mark.parametrize("where", ["masks/{}.png", "masks/{}", "listed"])
@pytest.mark.parametrize("turns", [0, 1])
def test_a_mask_hides_all_that_it_covers_and_little_more(where, turns, tmp_path):
    taken, shown = scenes.shots(3, DISTORTED), np.ones((64, 96), np.uint8)
    shown[5:30, 11:40] = 0
    content = camera_list([posed_for_stored_pixels(shot, turns) for shot in taken])
    for shot, frame in zip(taken, content["frames"], strict=True):
        save_turned(tmp_path / "images" / shot.name, np.dstack([255 - 255 * shown] * 3), turns)
        if where == "listed":
            frame["mask_path"] = f"cut/{shot.name}"
        save_turned(tmp_path / frame.get("mask_path", where.format(shot.name)), np.rot90(shown, turns), 0)
    item = load(save_json(tmp_path / "transforms.json", content), downscale_factor=2).get_data(1, "uint8")
    covered, hidden = item["image"][..., 0] > 0, ~item["mask"][..., 0]
    assert covered.sum() > 150
    assert torch.equal(hidden, covered)


def test_images_that_do_not_fit_in_memory_are_read_when_needed(tmp_path):
    taken = scenes.shots(5)
    cache = ImageCache(load(save_project(tmp_path, taken)), 2.5 * 4 * 96 * 64, "cpu", "")
    assert [cache[index] is cache[index] for index in range(5)] == [True, True, False, False, False]
    for shot, item in zip(taken, cache, strict=True):
        np.testing.assert_array_equal(item["image"], shot.pixels)


@pytest.mark.parametrize("kind", ["16-bit", "nearly opaque", "cut out"])
def test_a_mask_is_the_same_however_it_was_saved(kind, tmp_path):
    shown = np.tri(8, dtype=np.uint8)
    pixels = {
        "16-bit": shown.astype(np.uint16),
        "nearly opaque": np.dstack([255 * shown] * 3 + [255 - np.eye(8, dtype=np.uint8)]),
        "cut out": np.dstack([0 * shown] * 3 + [255 * shown]),
    }
    Image.fromarray(pixels[kind]).save(tmp_path / "mask.png")
    assert np.array_equal(read_mask(tmp_path / "mask.png"), 255 * shown)
