"""Masks are found under the field's names, keep every label, and stop the run if they cannot be meant."""

from dataclasses import replace

import capture_scenes as scenes
import cv2
import numpy as np
import pytest
from capture_checks import assert_refused, load, names
from capture_scenes import camera_list, save_images, save_json, save_project
from PIL import Image

from lpm_nerfstudio.capture.files import photographs_in
from lpm_nerfstudio.capture.masks import read_mask

SHOTS = scenes.shots(16, scenes.pinhole(96, 64, 80), degrees=200)
QUARTER_HIDDEN = np.arange(96)[None].repeat(64, 0) >= 24


def subject(shot):
    rays = shot.optics.rays(scenes.pixel_grid(96, 64)) @ shot.pose[:3, :3].T
    return np.abs(scenes.trace(shot.pose[:3, 3], rays)).max(-1) < 2


def without_passer_by(shot):
    mask, left = np.ones((64, 96), bool), np.random.default_rng(int(shot.name[:3])).integers(70)
    mask[15:, left : left + 26] = False
    return mask


def without_bonnet(_):
    return np.arange(64)[:, None].repeat(96, 1) < 55


def masked_list(folder, mask_of):
    save_images(folder / "images", SHOTS)
    save_images(folder / "masks", [replace(shot, pixels=mask_of(shot)) for shot in SHOTS])
    return save_json(folder / "transforms.json", camera_list(SHOTS))


@pytest.mark.parametrize(
    "pattern",
    [
        "masks/{}.png.mask.png",
        "images/{}.png.mask.png",
        "images/{}_mask.png",
        "Mask/{}.mask.png",
        "images/masks/{}.png",
        "masks/mask.png",
        "images/{}.png@mask.png",
        "images/{}-mask.png",
        ".mask/{}.png",
    ],
)
def test_masks_are_found_and_their_share_is_printed(pattern, tmp_path, capsys):
    save_project(tmp_path, SHOTS[:3])
    save_images(tmp_path, [replace(s, name=pattern.format(s.name[:3]), pixels=QUARTER_HIDDEN) for s in SHOTS[:3]])
    np.testing.assert_array_equal(load(tmp_path).get_data(1)["mask"][..., 0], QUARTER_HIDDEN)
    assert capsys.readouterr().out.splitlines()[1:] == ["3 images have masks, which keep 75% of their pixels."]
    assert len(list(photographs_in(tmp_path))) == 3


@pytest.mark.parametrize("with_poses", [True, False])
def test_masks_that_match_no_image(with_poses, tmp_path):
    save_project(tmp_path, SHOTS[:3]) if with_poses else save_images(tmp_path, SHOTS[:3])
    save_images(tmp_path / "masks", [replace(SHOTS[0], name="seg_0.png", pixels=QUARTER_HIDDEN)])
    assert_refused(tmp_path, tmp_path / "masks", "seg_0.png", "000.png")


def test_masks_in_a_folder_of_another_name_are_named(tmp_path, capsys):
    save_images(save_project(tmp_path, SHOTS[:3]) / "sky_masks", [replace(SHOTS[0], pixels=QUARTER_HIDDEN)])
    assert "mask" not in load(tmp_path).get_data(0)
    assert "(1): sky_masks" in capsys.readouterr().out


LABELS = np.arange(3).repeat(20)[None].repeat(30, 0).astype(np.uint8)


@pytest.mark.parametrize(
    "levels",
    [[0, 1, 2], [0, 1, 255], [0, 100, 200], [(0, 0, 0), (0, 0, 128), (255, 255, 0)], np.array([0, 7, 1000], "u2")],
    ids=str,
)
def test_every_label_but_zero_is_kept(levels, tmp_path):
    Image.fromarray(np.asarray(levels, getattr(levels, "dtype", np.uint8))[LABELS]).save(tmp_path / "mask.png")
    np.testing.assert_array_equal(read_mask(tmp_path / "mask.png"), 255 * (LABELS > 0))


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_a_soft_edge_is_cut_in_the_middle(suffix, tmp_path):
    Image.fromarray(cv2.GaussianBlur(255 * LABELS.clip(0, 1), (0, 0), 3)).save(tmp_path / f"mask{suffix}")
    np.testing.assert_array_equal(read_mask(tmp_path / f"mask{suffix}"), 255 * (LABELS > 0))


@pytest.mark.parametrize("mask_of", [subject, without_passer_by, without_bonnet])
def test_inverted_masks_stop_the_run_and_right_ones_do_not(mask_of, tmp_path):
    assert len(load(masked_list(tmp_path / "right", mask_of))) == 16
    inverted = masked_list(tmp_path / "inverted", lambda shot: ~mask_of(shot))
    assert_refused(inverted, "inverted", "masks/000.png", "--check-masks False")
    assert len(load(inverted, check_masks=False)) == 16


def test_masks_that_keep_only_the_sky(tmp_path):
    sky = np.arange(64)[:, None].repeat(96, 1) < 5
    save_images(save_project(tmp_path, SHOTS) / "masks", [replace(shot, pixels=sky) for shot in SHOTS])
    assert_refused(tmp_path, "inverted", "none of the model's points")


def test_a_view_that_is_wholly_masked_is_left_out(tmp_path, capsys):
    masked_list(tmp_path, lambda shot: QUARTER_HIDDEN & (shot.name != "008.png"))
    assert names(load(tmp_path, "test", eval_mode="interval")) == ["000.png"]
    assert "hides everything (1): images/008.png" in capsys.readouterr().out
    assert_refused(masked_list(tmp_path, lambda _: QUARTER_HIDDEN & False), "all black")
