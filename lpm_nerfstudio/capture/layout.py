"""Works out what a path holds."""

from dataclasses import replace
from functools import reduce
from itertools import islice
from pathlib import Path

from lpm_nerfstudio.capture import colmap, panoptic, transforms, video_rig
from lpm_nerfstudio.capture.agreement import combined
from lpm_nerfstudio.capture.checks import MAX_UNPOSED_IMAGES, MIN_IMAGES, check_capture, check_count
from lpm_nerfstudio.capture.files import Finder, photographs_in, visible
from lpm_nerfstudio.capture.fitting import fitted
from lpm_nerfstudio.capture.images import IMAGE_SUFFIXES
from lpm_nerfstudio.capture.lens import LensKind
from lpm_nerfstudio.capture.poses.posing import posed
from lpm_nerfstudio.capture.scene import Capture
from lpm_nerfstudio.capture.splits import with_checked_times
from lpm_nerfstudio.capture.video import VIDEO_SUFFIXES, frames_of
from lpm_nerfstudio.errors import UserError

_WHAT_WORKS = (
    "Give --data a folder of photographs (JPEG, PNG, HEIC, TIFF), a video, a COLMAP project or a transforms.json."
)


def open_capture(
    data: Path, downscale_factor: int | None = None, lens: LensKind = "auto", max_instants: int | None = None
) -> Capture:
    """Its photographs are in order of name, and their lenses fit their files. `lens` is for captures without poses."""
    try:
        if data.name in (video_rig.POSES, *panoptic.LISTS.values()) and data.is_file():
            data = data.parent
        if data.is_dir():
            capture = _open_folder(data, downscale_factor, lens, max_instants)
        else:
            capture = _open_file(data, downscale_factor, lens)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or data} ({error.strerror}). Check its permissions.") from None
    capture = with_checked_times(capture, max_instants)
    return replace(capture, photographs=sorted(capture.photographs, key=lambda photograph: photograph.name))


def _open_file(path: Path, downscale_factor: int | None, lens: LensKind) -> Capture:
    suffix, finder = path.suffix.lower(), Finder()
    if not path.exists():
        raise UserError(f"{path} does not exist. Check the path given to --data.")
    if suffix in VIDEO_SUFFIXES:
        return _open_video(path, lens)
    if suffix == ".json":
        is_blender = path.name in [f"transforms_{split}.json" for split in transforms.SPLITS] and _is_blender(
            path.parent
        )
        capture = (
            transforms.read_blender_set(path.parent, finder) if is_blender else transforms.read_transforms(path, finder)
        )
        check_capture(capture)
        return fitted(capture, path.parent, downscale_factor, finder)
    if suffix in IMAGE_SUFFIXES:
        check_count(path, 1)
    raise UserError(f"{path} is neither a video nor a list of cameras. {_WHAT_WORKS}")


def _open_folder(folder: Path, downscale_factor: int | None, lens: LensKind, max_instants: int | None) -> Capture:
    if video_rig.is_video_rig(folder) and (video_rig.has_a_video_for_each_pose(folder) or not _has_poses(folder)):
        return video_rig.read_video_rig(folder, downscale_factor, max_instants)
    if _has_poses(folder):
        finder = Finder()
        return fitted(_read_poses(folder, finder), folder, downscale_factor, finder)
    contents = visible(folder)
    if not any(path.suffix.lower() in IMAGE_SUFFIXES for path in contents):
        inner = [path for path in contents if path.is_dir() and (_has_poses(path) or video_rig.is_video_rig(path))]
        if inner:
            return _open_folder(_only(folder, inner, "captures"), downscale_factor, lens, max_instants)
    photographs = list(islice(photographs_in(folder), MAX_UNPOSED_IMAGES + 1))
    videos = [path for path in contents if path.suffix.lower() in VIDEO_SUFFIXES]
    if videos and len(photographs) < MIN_IMAGES:
        return _open_video(_only(folder, videos, "videos"), lens)
    if not photographs:
        raise UserError(f"{folder} holds no photographs, video or cameras. {_WHAT_WORKS}")
    return posed(folder, {path.relative_to(folder).as_posix(): path for path in photographs}, folder, lens)


def _is_blender(folder: Path) -> bool:
    return (folder / "transforms_train.json").is_file()


def _has_poses(folder: Path) -> bool:
    is_listed = _is_blender(folder) or (folder / "transforms.json").is_file() or panoptic.is_panoptic(folder)
    return is_listed or bool(colmap.find_models(folder))


def _read_poses(folder: Path, finder: Finder) -> Capture:
    captures = []
    if panoptic.is_panoptic(folder):
        captures.append(panoptic.read_panoptic(folder, finder))
    if _is_blender(folder):
        captures.append(transforms.read_blender_set(folder, finder))
    if (folder / "transforms.json").is_file():
        captures.append(transforms.read_transforms(folder / "transforms.json", finder))
    if models := colmap.find_models(folder):
        captures.append(colmap.read_project(models, finder))
    # A layout whose images have all gone is a leftover.
    captures = [capture for capture in captures if capture.photographs] or captures[:1]
    for capture in captures:
        check_capture(capture)
    return reduce(combined, captures)


def _open_video(path: Path, lens: LensKind) -> Capture:
    folder, numbers = frames_of(path)
    capture = posed(path, {frame.name: frame for frame in photographs_in(folder)}, folder, lens)
    return replace(capture, kind=f"video, of which {len(numbers)} frames were taken", video_frames=numbers)


def _only(folder: Path, paths: list[Path], what: str) -> Path:
    if len(paths) > 1:
        raise UserError(f"{folder} holds {len(paths)} {what}. Give --data one of them, such as {paths[0]}.")
    return paths[0]
