"""A Neural 3D Video folder: a video for each camera, and LLFF's `poses_bounds.npy`.

Reaching one frame of a video means decoding all since the last key frame, and training jumps about. So the frames are
written to the cache once, at the size that is trained.
"""

import re
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from lpm_nerfstudio.capture.checks import MAX_IMAGES, check_count, with_valid_cameras
from lpm_nerfstudio.capture.files import file_digest, key_of, visible
from lpm_nerfstudio.capture.images import VIDEO_SUFFIXES, read_header, same_shape, size_contradiction
from lpm_nerfstudio.capture.lens import Lens
from lpm_nerfstudio.capture.progress import in_parallel
from lpm_nerfstudio.capture.scene import Capture, Photograph, note
from lpm_nerfstudio.capture.sources import automatic_reduction
from lpm_nerfstudio.capture.video import decoded, describe_video, save_frame
from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.store import cached

POSES = "poses_bounds.npy"
VERSION = 2
"""Raise it when the same videos would give other frames."""
_FEWEST_CAMERAS = 3


def is_video_rig(folder: Path) -> bool:
    return (folder / POSES).is_file() and bool(_videos(folder))


def has_a_video_for_each_pose(folder: Path) -> bool:
    """LLFF and Mip-NeRF 360 have the same file for their photographs, and may have a video beside it."""
    try:
        return len(_videos(folder)) == len(_read_poses(folder / POSES))
    except UserError:
        return False


def read_video_rig(folder: Path, downscale_factor: int | None, most_frames: int | None) -> Capture:
    """The first camera is held out. Time is counted in frames of the fastest video."""
    rig = _cameras(folder)
    cameras = rig.photographs
    reduction = downscale_factor or automatic_reduction(cameras[0].lens)
    frames = rig_frames(folder, reduction, most_frames)
    files = [visible(frames / camera.name) for camera in cameras]
    photographs = []
    rates = [describe_video(camera.path).frames_per_second for camera in cameras]
    strides = [max(rates) / rate for rate in rates]
    for camera, paths, stride in zip(cameras, files, strides, strict=True):
        reduced = replace(camera, lens=camera.lens.resized(*read_header(paths[0]).size), reduced_by=reduction)
        for number, path in enumerate(paths):
            name, time = f"{camera.name}/{path.name}", round(number * stride)
            photographs.append(replace(reduced, name=name, path=path, time=time))
    check_count(folder, len(photographs))
    lengths = [round(len(paths) * stride) for paths, stride in zip(files, strides, strict=True)]
    short = [camera.path.name for camera, length in zip(cameras, lengths, strict=True) if length < max(lengths)]
    return Capture(
        folder,
        f"rig of {len(cameras)} videos",
        photographs,
        notes=rig.notes + note("Shorter than the others, and taken to start with them", short),
        rig_settings=(reduction, most_frames),
    )


def rig_frames(folder: Path, reduction: int, most_frames: int | None) -> Path:
    """A folder in the cache, with a folder of frames for each video."""
    videos = _videos(folder)

    def extract(target: Path) -> None:
        in_parallel(lambda video: _extract(video, target / video.stem, reduction, most_frames), videos, "Taking frames")

    listed = sum(min(describe_video(video).frames, most_frames or MAX_IMAGES) for video in videos)
    if listed > MAX_IMAGES:
        raise UserError(
            f"The videos of {folder} have more frames than the limit of {MAX_IMAGES:,}. Train on their start, with: "
            f"capture --max-instants {MAX_IMAGES // len(videos)}"
        )
    digests = [(video.stem, file_digest(video)) for video in videos]
    return cached("frames", key_of("rig", VERSION, reduction, most_frames, digests), extract, hold=True)


def _videos(folder: Path) -> list[Path]:
    """In the order of the poses, which skips the numbers of cameras that were left out. cam2 comes before cam10."""
    videos = [path for path in visible(folder) if path.suffix.lower() in VIDEO_SUFFIXES]
    return sorted(videos, key=lambda path: re.sub(r"[0-9]+", lambda number: number[0].zfill(20), path.stem.lower()))


def _cameras(folder: Path) -> Capture:
    """One for each video, checked before any is decoded."""
    videos, matrices = _videos(folder), _read_poses(folder / POSES)
    if len(videos) != len(matrices):
        raise UserError(
            f"{folder} has {len(videos)} videos, but {POSES} has {len(matrices)} cameras. It needs a row for each "
            "video, in order of name. Put back any video that you removed, and move any other away."
        )
    if len(videos) < _FEWEST_CAMERAS:
        raise UserError(f"{folder} has only {len(videos)} videos. Film with {_FEWEST_CAMERAS} cameras or more.")
    cameras: list[Photograph] = []
    for video, matrix in zip(videos, matrices, strict=True):
        down, right, back, centre, (height, width, focal) = matrix.T
        pose = np.vstack([np.column_stack([right, down, -back, centre]), (0, 0, 0, 1)])
        width, height = np.nan_to_num([width, height], posinf=0, neginf=0)
        lens = Lens("PINHOLE", round(width), round(height), tuple(map(float, (focal, focal, width / 2, height / 2))))
        cameras.append(Photograph(video.stem, video, lens, pose, splits=frozenset({"train"})))
    rig = with_valid_cameras(Capture(folder / POSES, "rig", cameras))
    first, *others = map(_fitted, rig.photographs)
    return replace(rig, photographs=[replace(first, splits=frozenset({"test"})), *others])


def _fitted(camera: Photograph) -> Photograph:
    size = describe_video(camera.path).size
    if not same_shape(size, camera.lens.size):
        raise size_contradiction(camera.path, size, camera.lens.size)
    return replace(camera, lens=camera.lens.resized(*size))


def _read_poses(path: Path) -> np.ndarray:
    """For each camera 3 × 5: its axes down, right and back, its centre, and its height, width and focal length."""
    try:
        rows = np.asarray(np.load(path), float)
        if rows.shape[1:] != (17,):
            raise ValueError("a row is not 17 numbers")
    except (EOFError, TypeError, ValueError) as error:
        raise UserError(f"{path} is cut short or not LLFF's poses ({error}). Copy it again.") from None
    return rows[:, :15].reshape(-1, 3, 5)


def _extract(video: Path, folder: Path, reduction: int, most_frames: int | None) -> None:
    folder.mkdir()
    for number, (frame, encoding) in enumerate(islice(decoded(video, threads=1), most_frames or MAX_IMAGES)):
        width, height = (
            max(1, side // reduction) for side in (round(frame.width * encoding.pixel_aspect), frame.height)
        )
        image = frame.to_image(width=width, height=height, interpolation="AREA").rotate(frame.rotation, expand=True)
        save_frame(image, encoding, folder / f"{number:05}.jpg")
