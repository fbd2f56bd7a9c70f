"""Poses that fit their own points but not the photographs, and the repeating patterns that cause them."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import capture_scenes as scenes
import numpy as np
import pytest
from capture_checks import load
from capture_scenes import save_images, save_project
from scipy.spatial.transform import Rotation

from lpm_nerfstudio.capture.layout import open_capture
from lpm_nerfstudio.capture.poses import folds, mapping
from lpm_nerfstudio.capture.poses.matches import without_repeats


@cache
def walk():
    return scenes.shots(8, scenes.pinhole(240, 180, 190), detail=4, degrees=48)


def turned(degrees, axis="z", shift=(0, 0, 0)):
    motion = np.eye(4)
    motion[:3, :3], motion[:3, 3] = Rotation.from_euler(axis, degrees, degrees=True).as_matrix(), shift
    return motion


@pytest.mark.parametrize(
    ("moved", "motion"),
    [([5, 6, 7], turned(15)), ([0, 1], turned(0, shift=(0, 0, 0.6)))],
    ids=["a turned end", "a raised start"],
)
def test_a_fold_in_poses_that_are_brought_is_named(moved, motion, tmp_path, capsys):
    taken = [replace(shot, pose=motion @ shot.pose) if i in moved else shot for i, shot in enumerate(walk())]
    dataset, names = load(save_project(tmp_path, taken)), [taken[i].name for i in moved]
    assert f"Misplaced against the rest ({len(moved)}): {', '.join(names)}\n" in capsys.readouterr().out
    assert dataset.metadata["misplaced"] == [str(tmp_path / "images" / name) for name in names]
    assert len(dataset) == len(taken)


def test_cameras_that_slid_along_a_straight_path_are_named(tmp_path):
    """Every pair still fits its matches. Only three views together show it."""
    poses = [scenes.look_at((2.8, y, 0.5), (0, y, 0)) for y in np.linspace(-1, 1, 8)]
    taken = [
        replace(
            shot, pose=turned(0, shift=(0, 0.4 * (i > 4), 0)) @ pose, pixels=scenes.photograph(shot.optics, pose, 4)
        )
        for i, (shot, pose) in enumerate(zip(walk(), poses, strict=True))
    ]
    assert [path.name for path in open_capture(save_project(tmp_path, taken)).misplaced] == [s.name for s in taken[5:]]


@pytest.mark.parametrize("pose", [turned(8, "x") @ walk()[3].pose, walk()[3].pose @ np.diag([1, -1, -1, 1])])
def test_one_camera_that_its_matches_contradict_is_left_out(pose, tmp_path, capsys):
    dataset = load(save_project(tmp_path, [replace(s, pose=pose) if i == 3 else s for i, s in enumerate(walk())]))
    assert "contradicts the matches with other images (1): 003.png" in capsys.readouterr().out
    assert len(dataset) == len(walk()) - 1 and "misplaced" not in dataset.metadata


def test_right_poses_are_not_accused_and_are_checked_once(tmp_path, monkeypatch):
    capture = open_capture(save_project(tmp_path, walk()))
    assert (capture.misplaced, capture.notes) == ((), ())
    monkeypatch.setattr(folds, "keypoints_of", lambda *_: pytest.fail("checked again"))
    open_capture(tmp_path)
    scenes.save_model(tmp_path / "sparse/0", walk(), shift=(1, 0, 0))
    with pytest.raises(pytest.fail.Exception):
        open_capture(tmp_path)


def test_a_fold_that_the_mappers_make_is_cut_off(tmp_path, monkeypatch):
    def folded(model):
        for frame in map(model.frame, (7, 8)):
            frame.rig_from_world.rotation.quat = (
                Rotation.from_euler("x", 10, degrees=True) * Rotation.from_quat(frame.rig_from_world.rotation.quat)
            ).as_quat()
        return model

    monkeypatch.setattr(mapping, "polished", folded)
    capture = open_capture(save_images(tmp_path, walk()))
    assert [each.name for each in capture.photographs] == [shot.name for shot in walk()[:6]]
    assert capture.notes == ("Left out, because their poses came out folded against the rest (2): 006.png, 007.png",)


def test_matches_on_a_repeating_pattern_are_set_aside():
    """Three views of a picture above a cloth. Between two of them, the cloth is matched one tile along."""
    rows, columns = np.divmod(np.arange(200), 10)
    is_cloth, same = rows >= 10, np.arange(200)
    image = SimpleNamespace(pixels=np.column_stack([40 * columns, 20 * rows + 200 * is_cloth]), size=(400, 600))
    one_along = np.where(is_cloth, 10 * rows + (columns + 1) % 10, same)
    matches = {(0, 1): np.c_[same, same], (1, 2): np.c_[same, same], (0, 2): np.c_[same, one_along]}
    kept = without_repeats([image] * 3, matches)
    assert {pair: rows[:, 0].tolist() for pair, rows in kept.items()} == {pair: [*range(100)] for pair in matches}
