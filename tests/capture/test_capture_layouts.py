"""One scene in every layout and spelling gives the same cameras and pixels."""

import math
import shutil
import unicodedata
from dataclasses import replace

import capture_scenes as scenes
import numpy as np
import plyfile
import pytest
import torch
from capture_checks import assert_same_cameras, assert_shows_the_room, contents, in_room, load, names
from capture_scenes import camera_list, save_images, save_json, save_model, save_project
from nerfstudio.data.dataparsers.blender_dataparser import BlenderDataParserConfig
from nerfstudio.data.dataparsers.colmap_dataparser import ColmapDataParserConfig
from nerfstudio.data.dataparsers.instant_ngp_dataparser import InstantNGPDataParserConfig
from nerfstudio.data.dataparsers.nerfstudio_dataparser import NerfstudioDataParserConfig
from PIL import Image

from lpm_nerfstudio.capture.files import photographs_in
from lpm_nerfstudio.plugin.dataset import PinholeDataset

SHOTS = scenes.shots(9, scenes.pinhole(96, 64, 80))
ANGLE = 2 * math.atan(48 / 80)
GEOREFERENCE = (512_345.6, 5_412_345.7, 321.0)


def renamed(pattern):
    return [replace(shot, name=pattern.format(shot.name)) for shot in SHOTS]


def listed(folder, content=None, encoding="utf-8", taken=SHOTS):
    save_images(folder / "images", taken)
    save_json(folder / "transforms.json", content or camera_list(taken), encoding)
    return folder


def bare_frames(taken, prefix):
    frames = camera_list(taken, prefix)["frames"]
    return [
        {"file_path": f["file_path"].removesuffix(".png"), "transform_matrix": f["transform_matrix"]} for f in frames
    ]


def blender(folder, **splits):
    save_images(folder / "images", SHOTS)
    for split, taken in splits.items():
        content = {"camera_angle_x": ANGLE, "frames": bare_frames(taken, "./images/")}
        save_json(folder / f"transforms_{split}.json", content)
    return folder


def from_windows(folder):
    save_images(folder / "Images/día 1", SHOTS)
    for path in save_model(folder / "sparse/0", renamed("día 1\\{}"), text=True).iterdir():
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    return folder


def from_a_mac(folder):
    save_images(folder / "images", renamed(unicodedata.normalize("NFD", "é 雪 {}")))
    (folder / "images/._000.png").write_bytes(b"resource fork")
    return save_model(folder / "sparse/0", renamed("É 雪 {}")).parents[1]


def with_a_fragment(folder):
    save_model(folder / "sparse/0", SHOTS[:3])
    return save_project(folder, SHOTS, "sparse/1")


def with_scaled_cameras(folder):
    content = camera_list(SHOTS)
    for frame in content["frames"]:
        frame["transform_matrix"] = (np.array(frame["transform_matrix"]) * (0.01, 0.01, 0.01, 1))[:3].tolist()
    return listed(folder, content)


LAYOUTS = {
    "sparse": lambda folder: save_project(folder, SHOTS, "sparse"),
    "colmap/sparse/0": lambda folder: save_project(folder, SHOTS, "colmap/sparse/0"),
    "text": lambda folder: save_project(folder, SHOTS, text=True),
    "the model itself": lambda folder: save_project(folder, SHOTS) / "sparse/0",
    "unzipped into a folder": lambda folder: save_project(folder / "scene", SHOTS).parent,
    "images beside sparse": lambda folder: save_model(save_images(folder, SHOTS) / "sparse/0", SHOTS).parents[1],
    "a fragment first": with_a_fragment,
    "text from Windows": from_windows,
    "names from a Mac": from_a_mac,
    "georeferenced": lambda folder: save_project(folder, SHOTS, shift=GEOREFERENCE),
    "nerfstudio": listed,
    "nerfstudio's file": lambda folder: listed(folder) / "transforms.json",
    "ns-process-data": lambda folder: save_project(listed(folder), SHOTS, "colmap/sparse/0"),
    "byte-order mark": lambda folder: listed(folder, camera_list(SHOTS, ".\\images\\"), "utf-8-sig"),
    "UTF-16": lambda folder: listed(folder, encoding="utf-16"),
    "paths of another machine": lambda folder: listed(folder, camera_list(SHOTS, "C:\\Users\\me\\scene\\images\\")),
    "scaled cameras": with_scaled_cameras,
    "instant-ngp": lambda folder: listed(
        folder, {"x_fov": math.degrees(ANGLE), "w": 96.0, "h": 64.0, "frames": bare_frames(SHOTS[::-1], "images/")}
    ),
    "Blender": lambda folder: blender(folder, train=SHOTS[2:], test=SHOTS[:2]),
    "Blender and a list of all": lambda folder: blender(listed(folder), train=SHOTS[2:], test=SHOTS[:2]),
    "Blender's file": lambda folder: blender(folder, train=SHOTS[2:], test=SHOTS[:2]) / "transforms_train.json",
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return load(save_project(tmp_path_factory.mktemp("plain"), SHOTS))


def test_the_plain_project_shows_the_room(plain):
    assert_shows_the_room(plain, tolerance=0)
    assert names(plain) == [shot.name for shot in SHOTS]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_views_and_stays_untouched(layout, plain, tmp_path):
    data = LAYOUTS[layout](tmp_path)
    before, dataset = contents(tmp_path), load(data)
    assert_same_cameras(dataset, plain)
    for index, shot in enumerate(SHOTS):
        np.testing.assert_array_equal(dataset.get_numpy_image(index), shot.pixels)
    assert contents(tmp_path) == before


def test_one_line_says_what_it_is(tmp_path, capsys):
    load(with_a_fragment(tmp_path))
    assert capsys.readouterr().out == f"{tmp_path}/sparse/1: the largest of 2 COLMAP models, 9 images, 180 points\n"


def test_georeferenced_points_keep_their_place(plain, tmp_path):
    dataset = load(save_project(tmp_path, SHOTS, shift=GEOREFERENCE))
    assert_shows_the_room(dataset, shift=GEOREFERENCE)
    found, true = (in_room(each, each.metadata["points3D_xyz"]) for each in (dataset, plain))
    np.testing.assert_allclose(found - GEOREFERENCE, true, atol=1e-4)


@pytest.mark.parametrize("text", [False, True])
def test_a_georeferenced_ply_seeds_in_double_precision(text, tmp_path):
    moved = [replace(shot, pose=shot.pose + np.outer((*GEOREFERENCE, 0), (0, 0, 0, 1))) for shot in SHOTS]
    true = np.random.default_rng(0).uniform(-1, 1, (12, 3)) + GEOREFERENCE
    fields = [*((axis, "f8") for axis in "xyz"), *((name, "u1") for name in ("red", "green", "blue"))]
    rows = np.array([(*point, 10, 20, 200) for point in true @ scenes.APPLIED[:3, :3].T], fields)
    plyfile.PlyData([plyfile.PlyElement.describe(rows, "vertex")], text).write(tmp_path / "seed.ply")
    dataset = load(listed(tmp_path, camera_list(moved) | {"ply_file_path": "seed.ply"}))
    np.testing.assert_allclose(in_room(dataset, dataset.metadata["points3D_xyz"]), true, rtol=0, atol=1e-4)
    assert dataset.metadata["points3D_rgb"].tolist() == [[10, 20, 200]] * 12


def test_a_list_borrows_the_points_of_a_model_in_another_frame(plain, tmp_path):
    content = camera_list(SHOTS)
    for frame in content["frames"]:  # as instant-ngp's converter moves and scales them
        frame["transform_matrix"] = (np.array(frame["transform_matrix"]) * (1, 1, 1, 3) + (0, 0, 0, 1))[:3].tolist()
    dataset = load(save_project(listed(tmp_path, content), SHOTS))
    torch.testing.assert_close(dataset.metadata["points3D_xyz"], plain.metadata["points3D_xyz"])
    torch.testing.assert_close(vars(dataset.metadata["tracks"]), vars(plain.metadata["tracks"]))


def test_a_model_whose_points_were_swapped_for_others_has_no_tracks(tmp_path):
    (save_project(tmp_path, SHOTS, text=True) / "sparse/0/points3D.txt").write_text("900 0 0 0 1 2 3 0\n")
    metadata = load(tmp_path).metadata
    assert metadata["points3D_rgb"].tolist() == [[1, 2, 3]]
    assert "tracks" not in metadata


@pytest.mark.parametrize("save", [listed, lambda folder: save_project(folder, SHOTS)])
def test_absent_frames_are_skipped_and_counted(save, tmp_path, capsys):
    save(tmp_path)
    for name in "002.png", "005.png":
        (tmp_path / "images" / name).unlink()
    dataset = load(tmp_path)
    assert len(dataset) == 7
    assert_shows_the_room(dataset)
    note = capsys.readouterr().out.splitlines()[1]
    assert all(part in note for part in ("Skipped", "(2)", "002.png", "005.png"))


def test_images_without_a_pose_are_named(tmp_path, capsys):
    save_model(save_images(tmp_path / "images", SHOTS).parent / "sparse/0", SHOTS[:7])
    assert len(load(tmp_path)) == 7
    assert "no pose for them (2): 007.png, 008.png" in capsys.readouterr().out


def halved(folder):
    return save_images(folder, [replace(s, pixels=np.array(Image.fromarray(s.pixels).reduce(2))) for s in SHOTS])


@pytest.mark.parametrize("keep_originals", [True, False])
def test_ready_made_copies_stand_in_for_reducing(keep_originals, tmp_path):
    reduced_here = load(save_project(tmp_path / "a", SHOTS), downscale_factor=2)
    halved(save_project(tmp_path / "b", SHOTS) / "images_2")
    if not keep_originals:
        shutil.rmtree(tmp_path / "b/images")
    dataset = load(tmp_path / "b", downscale_factor=2)
    assert {path.parent.name for path in dataset.image_filenames} == {"images_2"}
    assert_same_cameras(dataset, reduced_here)
    assert_shows_the_room(dataset, tolerance=1)
    assert int(load(tmp_path / "b").cameras.width[0]) == (96 if keep_originals else 48)


def test_images_smaller_than_their_cameras_as_in_tanks_and_temples(tmp_path, capsys):
    halved(save_project(tmp_path, SHOTS) / "images")
    assert_shows_the_room(load(tmp_path), tolerance=1)
    assert "resized" in capsys.readouterr().out
    assert int(load(tmp_path, downscale_factor=2).cameras.width[0]) == 24


def split_names(data):
    return [
        [int(name[-7:-4]) for name in names(load(data, split, eval_mode="interval"))]
        for split in ("train", "val", "test")
    ]


def test_every_eighth_by_name_is_held_out(tmp_path):
    assert split_names(save_project(tmp_path, SHOTS)) == [[1, 2, 3, 4, 5, 6, 7], [0, 8], [0, 8]]


def test_three_images_are_enough(tmp_path):
    assert split_names(save_project(tmp_path, SHOTS[:3])) == [[1, 2], [0], [0]]


def test_a_blender_set_holds_out_its_test_images_even_if_it_lists_them_twice(tmp_path):
    blender(tmp_path, train=SHOTS[:6], val=SHOTS[6:8], test=[SHOTS[5], SHOTS[8]])
    assert split_names(tmp_path) == [[0, 1, 2, 3, 4], [5, 8], [5, 8]]


@pytest.mark.parametrize(
    ("lists", "held_out"),
    [({"test": [3]}, [3]), ({"train": range(7)}, [7, 8]), ({"train": range(9), "val": range(9)}, [0, 8])],
)
def test_a_list_may_name_its_own_split(lists, held_out, tmp_path):
    own = {f"{split}_filenames": [f"images\\{i:03}.png" for i in numbers] for split, numbers in lists.items()}
    training, _, found = split_names(listed(tmp_path, camera_list(SHOTS) | own))
    assert (training, found) == ([i for i in range(9) if i not in held_out], held_out)


def test_times_are_kept(tmp_path):
    content = camera_list(SHOTS)
    content["frames"] = [frame | {"time": index / 8} for index, frame in enumerate(content["frames"])]
    assert load(listed(tmp_path, content)).cameras.times.flatten().tolist() == [index / 8 for index in range(9)]


DISTORTED = scenes.Optics(params=(80.0, 80.0, 49.0, 31.0, -0.1, 0.02, 0.01, -0.005))


def test_nerfstudios_own_parsers_read_the_same_cameras(tmp_path):
    taken = scenes.shots(9, DISTORTED)
    content = camera_list(taken)
    content |= {key: value for key, value in content["frames"][0].items() if isinstance(value, int | float)}
    ours = load(save_project(listed(tmp_path, content, taken=taken), taken))
    config = NerfstudioDataParserConfig(data=tmp_path, eval_mode="all", orientation_method="vertical")
    theirs = PinholeDataset(config.setup().get_dataparser_outputs())
    assert_same_cameras(ours, theirs)
    np.testing.assert_array_equal(ours.get_numpy_image(4), theirs.get_numpy_image(4))

    config = ColmapDataParserConfig(data=tmp_path, colmap_path=tmp_path / "sparse/0", downscale_factor=1)
    assert_shows_the_room(PinholeDataset(config.setup().get_dataparser_outputs()), 1)
    unturned = InstantNGPDataParserConfig(data=tmp_path, eval_mode="all").setup().get_dataparser_outputs()
    assert_shows_the_room(PinholeDataset(replace(unturned, dataparser_transform=torch.tensor(scenes.APPLIED[:3]))), 1)


def test_nerfstudios_blender_parser_still_works(tmp_path):
    outputs = BlenderDataParserConfig(data=blender(tmp_path, train=SHOTS)).setup().get_dataparser_outputs()
    assert_shows_the_room(PinholeDataset(replace(outputs, dataparser_transform=torch.tensor(scenes.APPLIED[:3]))))


def save_reduced(folder, factor):
    return save_images(
        folder, [replace(shot, pixels=np.array(Image.fromarray(shot.pixels).reduce(factor))) for shot in SHOTS]
    )


def test_a_copy_reduced_by_any_factor_is_not_reduced_again(tmp_path):
    save_reduced(save_project(tmp_path, SHOTS) / "images_3", 3)
    dataset = load(tmp_path, downscale_factor=3)
    assert {path.parent.name for path in dataset.image_filenames} == {"images_3"}
    assert dataset.get_numpy_image(0).shape == (22, 32, 3)


def test_numbered_batches_are_not_taken_for_reduced_copies(tmp_path):
    save_images(tmp_path / "images", SHOTS[1:])
    save_images(tmp_path / "images_2", SHOTS[:3])
    save_reduced(tmp_path / "images_3", 3)
    save_images(tmp_path / "images_4", [replace(SHOTS[0], name="other.png")])
    assert {path.parent.name for path in photographs_in(tmp_path)} == {"images", "images_2", "images_4"}


def test_a_frame_that_is_listed_twice_is_not_both_trained_on_and_held_out(tmp_path, capsys):
    content = camera_list(SHOTS)
    save_images(tmp_path / "images", SHOTS)
    clean = save_json(tmp_path / "clean.json", content)
    doubled = save_json(tmp_path / "doubled.json", content | {"frames": content["frames"] * 2})
    for split in "train", "test":
        assert names(load(doubled, split, eval_mode="interval")) == names(load(clean, split, eval_mode="interval"))
    assert "listed more than once (9)" in capsys.readouterr().out


def test_a_list_that_is_reached_through_a_link_finds_images_above_it(tmp_path):
    save_images(tmp_path / "real/images", SHOTS)
    (tmp_path / "real/lists").mkdir()
    save_json(tmp_path / "real/lists/transforms.json", camera_list(SHOTS, "../images/"))
    (tmp_path / "link").symlink_to(tmp_path / "real/lists")
    assert_shows_the_room(load(tmp_path / "link"))


def test_a_survey_flown_there_and_back_whose_cameras_have_no_common_up(tmp_path):
    poses = [np.diag([way, -way, -1.0, 1]) for way in (1, -1, 1, -1)]
    taken = []
    for index, (shot, pose) in enumerate(zip(SHOTS, poses, strict=False)):
        pose[:3, 3] = index / 2, index % 2, 3
        taken.append(replace(shot, pose=pose, pixels=scenes.photograph(shot.optics, pose)))
    save_images(tmp_path / "images", taken)
    assert_shows_the_room(load(save_json(tmp_path / "transforms.json", camera_list(taken))))


def test_one_picture_that_was_posed_in_two_formats_is_used_once(tmp_path, capsys):
    save_project(tmp_path, [*SHOTS, *(replace(shot, name=f"{shot.name[:3]}.tiff") for shot in SHOTS)])
    assert split_names(tmp_path) == [[1, 2, 3, 4, 5, 6, 7], [0, 8], [0, 8]]
    assert "copies of others (9): 000.tiff" in capsys.readouterr().out


def test_whatever_is_not_trained_on_is_named(tmp_path, capsys):
    blender(tmp_path, train=SHOTS[:5], val=SHOTS[5:6], test=SHOTS[6:8])
    save_images(tmp_path / "images/second day", [replace(SHOTS[0], name="later.png")])
    (tmp_path / "walk.mp4").touch()
    load(tmp_path, eval_mode="interval")
    printed = capsys.readouterr().out
    assert "no pose for them (3): 008.png, later.png, walk.mp4" in printed
    assert "neither trains nor tests on them (1): images/005" in printed
