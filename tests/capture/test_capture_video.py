import shutil
import subprocess

import av
import capture_scenes as scenes
import cv2
import numpy as np
import pillow_heif
import pytest
from capture_checks import assert_refused, contents, load
from PIL import Image

from lpm_nerfstudio.capture.layout import open_capture
from lpm_nerfstudio.capture.video import MOST_FRAMES, choose_frames, frames_of
from lpm_nerfstudio.plugin.dataset import with_frames_restored

WALL = scenes.photograph(scenes.pinhole(640, 96, 400), scenes.arc(1)[0], detail=4)


def film(path, pictures, clockwise=0, **options):
    """Stored on its side if `clockwise` degrees are needed to view it, as a phone does."""
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream("libx264", 30, {"crf": "12", "preset": "ultrafast"})
        stream.codec_context.height, stream.codec_context.width = np.rot90(pictures[0], clockwise // 90).shape[:2]
        stream.set_display_rotation(-clockwise)
        for picture in pictures:
            stored = np.ascontiguousarray(np.rot90(picture, clockwise // 90))
            container.mux(stream.encode(av.VideoFrame.from_ndarray(stored, "rgb24")))
        container.mux(stream.encode())
    return path


def pan(offsets):
    return [WALL[:, offset : offset + 128] for offset in offsets]


@pytest.mark.parametrize("clockwise", [0, 90, 180, 270])
def test_frames_are_upright(clockwise, tmp_path):
    pictures = pan(range(0, 40, 8))
    folder, numbers = frames_of(film(tmp_path / "clip.mov", pictures, clockwise))
    assert numbers == (0, 1, 2, 3, 4)
    for path, picture in zip(sorted(folder.glob("*.jpg")), pictures, strict=True):
        assert np.abs(np.asarray(Image.open(path), float) - picture).mean() < 8


def test_sharp_frames_are_taken_evenly_and_a_pause_gives_no_more(tmp_path):
    offsets = np.array([*range(120), *[120] * 100, *range(120, 240)])
    pictures = [each if i % 2 else cv2.GaussianBlur(each, (0, 0), 1.2) for i, each in enumerate(pan(offsets))]
    numbers = np.array(frames_of(film(tmp_path / "clip.mp4", pictures))[1])
    assert np.mean(numbers % 2) > 0.95
    assert 40 <= len(numbers) <= 80
    assert np.diff(offsets[numbers]).max() <= 10
    assert (offsets[numbers] == 120).sum() <= 2


def test_a_long_video_gives_a_bounded_number_of_frames():
    chosen = choose_frames(np.arange(50_000) * 0.01, np.random.default_rng(0).random(50_000))
    assert 0.95 * MOST_FRAMES < len(chosen) <= MOST_FRAMES


def test_a_folder_with_a_video_becomes_a_capture(tmp_path):
    taken = scenes.shots(7, scenes.pinhole(180, 240, 190), detail=3, degrees=40)
    film(tmp_path / "my clip é.MP4", [shot.pixels for shot in taken], 90)
    before, capture = contents(tmp_path), open_capture(tmp_path)
    assert [int(photograph.path.stem) for photograph in capture.photographs] == list(range(7))
    assert capture.photographs[0].lens.size == (180, 240)
    found, true = [p.camera_to_world[:3, 3] for p in capture.photographs], [shot.pose[:3, 3] for shot in taken]
    assert scenes.centre_error(found, true) < 0.03
    assert contents(tmp_path) == before


def test_videos_that_cannot_be_used(tmp_path):
    assert_refused(film(tmp_path / "still.mp4", pan([0] * 20)), "still.mp4", "Nothing moves")
    for index_first in "-faststart", "+faststart":
        path = film(tmp_path / "cut.mp4", pan(range(40)), movflags=index_first)
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
        assert_refused(path, path, "cut short")
    assert_refused(tmp_path, "0 usable images", "cut.mp4 is cut short", "Nothing moves")


def test_wide_pixels_are_made_square(tmp_path):
    stored, shown = film(tmp_path / "stored.mov", pan(range(0, 40, 8))), tmp_path / "shown.mov"
    subprocess.run(["ffmpeg", "-nostdin", "-v", "error", "-i", stored, "-vf", "setsar=3/2", shown], check=True)
    assert {Image.open(path).size for path in frames_of(shown)[0].glob("*.jpg")} == {(192, 96)}


def test_stills_and_a_video_are_both_used_and_the_rest_is_named(tmp_path, cache):
    taken = scenes.shots(11, scenes.pinhole(180, 240, 190), detail=3, degrees=50)
    film(tmp_path / "clip.mp4", [shot.pixels for shot in taken[:6]])
    pillow_heif.register_heif_opener()
    stills = {"a.avif": 6, "b.jfif": 7, "c.jpg": 8, "c.heic": 8, "d.png": 9, "e.png": 10, "e copy.jpg": 10}
    for name, index in stills.items():
        Image.fromarray(taken[index].pixels).save(tmp_path / name, quality=90)
    film(tmp_path / "c.mov", [shot.pixels for shot in taken[7:10]])
    for name in "f.dng", "notes.txt", "depth/a.png":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    capture = open_capture(tmp_path)
    frames = [f"clip.mp4/{number:07}.jpg" for number in range(6)]
    assert [each.name for each in capture.photographs] == ["a.avif", "b.jfif", "c.jpg", *frames, "d.png", "e.png"]
    true = [taken[index].pose[:3, 3] for index in (6, 7, 8, *range(6), 9, 10)]
    assert scenes.centre_error([each.centre for each in capture.photographs], true) < 0.08
    named = {line.rpartition(": ")[2] for line in capture.notes}
    assert named >= {"f.dng", "depth", "c.mov", "c.heic", "e copy.jpg"}

    dataset = load(tmp_path)
    shutil.rmtree(cache / "frames")
    assert all(path.exists() for path in with_frames_restored(dataset.image_filenames, dataset.metadata))


def test_interlaced_frames_are_not_combed(tmp_path):
    pictures = pan(range(0, 64, 8))
    weave = ["-vf", "tinterlace=interleave_top", "-flags", "+ildct+ilme", "-crf", "10", tmp_path / "woven.mts"]
    subprocess.run(["ffmpeg", "-nostdin", "-v", "error", "-i", film(tmp_path / "a.mov", pictures), *weave], check=True)
    folder, numbers = frames_of(tmp_path / "woven.mts")
    frame = np.asarray(Image.open(folder / f"{numbers[0]:07}.jpg"), float)
    assert np.abs(frame - pictures[2 * numbers[0]]).mean() < 0.4 * np.abs(frame - pictures[2 * numbers[0] + 1]).mean()
