"""Photographs that come without poses."""

import shutil
from dataclasses import replace
from functools import cache

import capture_scenes as scenes
import cv2
import numpy as np
import pillow_heif
import pycolmap
import pytest
import torch
from capture_checks import assert_refused, contents
from capture_scenes import Optics, save_images, save_turned

from lpm_nerfstudio.capture.layout import open_capture
from lpm_nerfstudio.capture.poses import mapping, posing
from lpm_nerfstudio.capture.poses.checks import fault_of
from lpm_nerfstudio.capture.poses.features import find_keypoints, guess_cameras
from lpm_nerfstudio.capture.poses.matches import verified
from lpm_nerfstudio.capture.poses.pairs import Retrieval
from lpm_nerfstudio.capture.poses.search import ViewGraph
from lpm_nerfstudio.capture.unposed import read_folder
from lpm_nerfstudio.errors import UserError

pillow_heif.register_heif_opener()

OPTICS = scenes.pinhole(240, 180, 190)


@cache
def walk(count=6, optics=OPTICS):
    return scenes.shots(count, optics, detail=4, degrees=6 * count)


def assert_placed(capture, taken, tolerance=0.02):
    assert len(capture.photographs) == len(taken)
    found, true = [p.camera_to_world[:3, 3] for p in capture.photographs], [shot.pose[:3, 3] for shot in taken]
    assert scenes.centre_error(found, true) < tolerance


def test_a_folder_as_people_leave_it(tmp_path, monkeypatch):
    names = ["a/0 é.JPG", "a/1.Png", "a/2.heic", "a/3.TIFF", "a/4.jpeg", "a/5.png"]
    for turns, (name, shot) in enumerate(zip(names, walk(), strict=True)):
        save_turned(tmp_path / "data" / name, shot.pixels, turns % 4)
    data = tmp_path / "data"
    save_turned(data / "b/elsewhere.png", scenes.photograph(OPTICS, walk()[0].pose, 3, seed=1), 0)
    shutil.copy(data / names[1], data / "b/copy.png")
    for stray in "a/._0.JPG", "a/Thumbs.db", "notes.txt":
        (data / stray).write_text("stray")
    (data / "a/up").symlink_to(data)
    before, capture = contents(data), open_capture(data)
    assert [photograph.name for photograph in capture.photographs] == names
    assert_placed(capture, walk())
    assert capture.photographs[0].lens.values["fx"] == pytest.approx(190, rel=0.03)
    assert [note.rpartition(": ")[2] for note in capture.notes] == ["b/copy.png", "b/elsewhere.png"]
    assert contents(data) == before

    centres = [[p.camera_to_world[:3, 3] for p in capture.photographs], [shot.pose[:3, 3] for shot in walk()]]
    true_colours = scenes.colour((pycolmap.estimate_sim3d(*centres) * capture.points)[None], detail=4)[0]
    assert np.median(np.abs(capture.colours.astype(int) - true_colours)) < 30

    # The poses are kept, wherever the folder goes, until a photograph changes.
    monkeypatch.setattr(posing, "find_keypoints", lambda *_: pytest.fail("computed again"))
    moved = data.rename(tmp_path / "moved")
    (moved / "a/up").unlink()
    np.testing.assert_array_equal(open_capture(moved).points, capture.points)
    save_turned(moved / names[5], walk()[5].pixels // 2, 0)
    with pytest.raises(pytest.fail.Exception):
        open_capture(moved)


def test_three_photographs(tmp_path, capfd):
    assert_placed(open_capture(save_images(tmp_path, walk()[::2])), walk()[::2], 0.05)
    assert capfd.readouterr().err == ""  # pycolmap keeps its log to itself


def test_several_cameras(tmp_path):
    taken = [*walk()[:3], *walk(optics=scenes.pinhole(180, 260, 250))[3:]]
    assert_placed(open_capture(save_images(tmp_path, taken)), taken, 0.05)


def test_photographs_larger_than_what_is_matched(tmp_path, monkeypatch):
    monkeypatch.setattr("lpm_nerfstudio.capture.poses.features.MOST_PIXELS", 200 * 150)
    lens = open_capture(save_images(tmp_path, walk())).photographs[0].lens
    assert (lens.size, lens.values["fx"]) == ((240, 180), pytest.approx(190, rel=0.04))


def test_a_fisheye(tmp_path):
    taken = walk(optics=Optics("OPENCV_FISHEYE", 320, 240, (120.0, 120.0, 160.0, 120.0, 0.02, 0, 0, 0)))
    capture = open_capture(save_images(tmp_path, taken), lens="fisheye")
    assert_placed(capture, taken)
    assert capture.photographs[0].lens.values["fx"] == pytest.approx(120, rel=0.03)


def test_panoramas_are_recognised(tmp_path):
    taken = scenes.shots(4, Optics("EQUIRECTANGULAR", 512, 256, (512, 256)), detail=2, degrees=40)
    capture = open_capture(save_images(tmp_path, taken))
    assert capture.photographs[0].lens.is_panorama
    assert_placed(capture, taken)


def test_a_wide_picture_is_no_panorama(tmp_path):
    save_images(tmp_path, walk(1, scenes.pinhole(240, 120, 190)))
    assert not find_keypoints(tmp_path / "000.png", None).wraps_round


def test_masked_pixels_give_no_points(tmp_path):
    save_images(tmp_path / "images", walk())
    save_images(tmp_path / "masks", [replace(s, pixels=np.tile(np.arange(240) >= 60, (180, 1))) for s in walk()])
    capture = open_capture(tmp_path)
    assert_placed(capture, walk())
    for photograph in capture.photographs:
        assert 59.9 < photograph.lens.camera.img_from_cam(photograph.rays)[:, 0].min() < 75
        assert photograph.mask == tmp_path / "masks" / photograph.path.name


@pytest.mark.parametrize("blank", [False, True])
def test_no_overlap(blank, tmp_path):
    pictures = [scenes.photograph(OPTICS, walk()[0].pose, 3, seed) * (not blank) + seed for seed in range(4)]
    save_images(tmp_path, [replace(shot, pixels=pixels) for shot, pixels in zip(walk(), pictures, strict=False)])
    assert_refused(tmp_path, tmp_path, "overlap")


@pytest.mark.parametrize("distortion", [0, -0.1])
def test_no_baseline(distortion, tmp_path):
    optics = Optics("OPENCV", 240, 180, (170, 170, 120, 90, distortion, 0, 0, 0))
    poses = [scenes.look_at((2.8, 0, 0.5), (0, 0.4 * index, 0.1 * index)) for index in range(5)]
    taken = [
        replace(shot, pixels=scenes.photograph(optics, pose, 3)) for shot, pose in zip(walk(), poses, strict=False)
    ]
    assert_refused(save_images(tmp_path, taken), tmp_path, "one place")


def test_a_walk_straight_ahead_in_no_order(tmp_path):
    eyes = [np.array([x, 1.6, 0.3 + 0.01 * np.sin(9 * x)]) for x in (2.6, 3.5, 2.0, 2.9, 2.3, 3.2)]
    poses = [scenes.look_at(eye, eye - (1, 0, 0)) for eye in eyes]
    taken = [replace(s, pose=p, pixels=scenes.photograph(OPTICS, p, 4)) for s, p in zip(walk(), poses, strict=True)]
    assert_placed(open_capture(save_images(tmp_path, taken)), taken)


def test_a_photograph_that_no_pair_places_is_placed_by_the_points(tmp_path, monkeypatch):
    def without_the_third(images, cameras, matches):
        return verified(images, cameras, {pair: rows for pair, rows in matches.items() if 2 not in pair})

    monkeypatch.setattr("lpm_nerfstudio.capture.poses.search.verified", without_the_third)
    assert_placed(open_capture(save_images(tmp_path, walk())), walk())


def in_front_of_a_still_room(half_width):
    is_subject = np.abs(scenes.pixel_grid(240, 180) - (120, 90)).max(-1) < half_width
    room = scenes.photograph(OPTICS, walk()[0].pose, 4, seed=1)
    return [replace(shot, pixels=np.where(is_subject[..., None], shot.pixels, room)) for shot in walk()]


def test_a_turntable_is_recognised(tmp_path):
    assert_refused(save_images(tmp_path, in_front_of_a_still_room(70)), "stood still", "masks/")


def test_a_watermark_is_no_turntable(tmp_path):
    assert_placed(open_capture(save_images(tmp_path, in_front_of_a_still_room(105))), walk())


def test_one_photograph_is_placed_among_known_ones(tmp_path):
    known = open_capture(scenes.save_project(tmp_path / "run", walk()[:5]))
    capture = read_folder(save_images(tmp_path / "more", walk()[5:]), "auto", known.photographs)
    assert [each.name for each in capture.photographs] == [shot.name for shot in walk()]
    found = [each.camera_to_world for each in capture.photographs]
    np.testing.assert_array_equal(found[:5], [each.camera_to_world for each in known.photographs])
    np.testing.assert_allclose(found[5], known.input_to_world @ walk()[5].pose, atol=0.05)

    save_turned(tmp_path / "other/0.png", scenes.photograph(OPTICS, walk()[0].pose, 3, seed=1), 0)
    with pytest.raises(UserError, match="None of the new images"):
        read_folder(tmp_path / "other", "auto", known.photographs)


def test_a_scene_that_no_cameras_explain(tmp_path):
    """Each picture ripples in its own way, as under water."""
    random, grid = np.random.default_rng(0), scenes.pixel_grid(240, 180)
    ripples = [cv2.resize(random.normal(0, 3, (7, 9, 2)), (240, 180), interpolation=cv2.INTER_CUBIC) for _ in walk()]
    pictures = [cv2.remap(s.pixels, np.float32(grid + r), None, 2) for s, r in zip(walk(), ripples, strict=True)]
    save_images(tmp_path, [replace(shot, pixels=pixels) for shot, pixels in zip(walk(), pictures, strict=True)])
    assert_refused(tmp_path, tmp_path, "can be trusted")


@pytest.mark.parametrize("mapper", [mapping.incremental, mapping.all_at_once])
def test_a_right_model_is_trusted_and_a_wrong_focal_length_is_not(mapper, tmp_path):
    images = [find_keypoints(path, None) for path in sorted(save_images(tmp_path, walk()).iterdir())]
    cameras = guess_cameras(images, "perspective", shared=True)
    graph = ViewGraph(images, cameras).distinct
    model = mapping.polished(mapper(images, cameras, graph))
    assert (model.num_reg_images(), fault_of(model, graph)) == (6, None)
    model.camera(1).focal_length *= 1.05
    model.update_point_3d_errors()
    assert "miss their keypoints" in fault_of(model, graph)


def test_wrong_matches_do_not_drag_a_camera_away():
    pycolmap.set_random_seed(0)
    options = pycolmap.SyntheticDatasetOptions(num_rigs=1, num_frames_per_rig=8, num_points3D=60)
    model = pycolmap.synthesize_dataset(options)
    image = model.image(8)
    for row in image.get_observation_point2D_idxs()[::5]:
        image.point2D(row).xy = image.point2D(row).xy + np.array([20, 0])
    mapping.adjust(model)
    misses = [image.project_point(model.point3D(p.point3D_id).xyz) - p.xy for p in image.get_observation_points2D()]
    assert np.median(np.linalg.norm(misses, axis=1)) < 0.05


def test_a_thousand_shuffled_images_are_paired_with_their_neighbours_and_few_others():
    random = torch.Generator().manual_seed(0)
    along_a_street = torch.randint(256, (10_200, 128), generator=random, dtype=torch.uint8)
    places = torch.randperm(1000, generator=random).tolist()
    pairs = Retrieval([along_a_street[10 * place : 10 * place + 200] for place in places]).first_pairs()
    assert len(pairs) < 12_000
    assert sum(abs(places[i] - places[j]) == 1 for i, j in pairs) > 990
