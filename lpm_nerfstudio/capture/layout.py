"""Works out what a path holds, and reads it."""

from dataclasses import replace
from functools import reduce
from pathlib import Path, PurePosixPath

from lpm_nerfstudio.capture import colmap, panoptic, transforms, video_rig
from lpm_nerfstudio.capture.checks import check_baseline, check_count, with_checked_times, with_valid_cameras
from lpm_nerfstudio.capture.files import IMAGES_FOLDER, Finder, files_in, is_media, visible
from lpm_nerfstudio.capture.fitting import fitted
from lpm_nerfstudio.capture.images import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from lpm_nerfstudio.capture.lens import LensKind
from lpm_nerfstudio.capture.mask_checks import with_checked_masks
from lpm_nerfstudio.capture.merging import combined
from lpm_nerfstudio.capture.outliers import without_outliers
from lpm_nerfstudio.capture.point_cloud import with_point_cloud_from
from lpm_nerfstudio.capture.poses.folds import checked_for_folds
from lpm_nerfstudio.capture.poses.metres import KnownDistance, in_metres
from lpm_nerfstudio.capture.scene import Capture, note
from lpm_nerfstudio.capture.twins import without_twins
from lpm_nerfstudio.capture.unposed import WHAT_WORKS, read_folder, read_video
from lpm_nerfstudio.errors import UserError


def open_capture(
    data: Path,
    downscale_factor: int | None = None,
    lens: LensKind = "auto",
    max_instants: int | None = None,
    check_masks: bool = True,
    known_distance: KnownDistance | None = None,
) -> Capture:
    """Its photographs are in order of name, and their lenses fit their files. `lens` is for captures without poses."""
    try:
        if data.name in (video_rig.POSES, *panoptic.LISTS.values()) and data.is_file():
            data = data.parent
        if data.is_dir():
            capture = _open_folder(data, downscale_factor, lens, max_instants)
        else:
            capture = _open_file(data, downscale_factor, lens)
        capture = with_checked_times(capture, max_instants)
        capture = replace(capture, photographs=sorted(capture.photographs, key=lambda photograph: photograph.name))
        capture = without_outliers(capture)
        check_baseline(capture)
        capture = with_checked_masks(without_twins(capture), check_masks)
        check_count(capture.source, len(capture.photographs), notes=capture.notes)
        return in_metres(capture if capture.poses_were_found else checked_for_folds(capture), known_distance)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or data} ({error.strerror}). Check its permissions.") from None


def _open_file(path: Path, downscale_factor: int | None, lens: LensKind) -> Capture:
    suffix, folder, finder = path.suffix.lower(), path.parent, Finder()
    if not path.exists():
        raise UserError(f"{path} does not exist. Check the path given to --data.")
    if suffix in VIDEO_SUFFIXES:
        return read_video(path, lens)
    if suffix == ".json":
        is_blender = path.name in [f"transforms_{split}.json" for split in transforms.SPLITS] and _is_blender(folder)
        listed = transforms.read_blender_set(folder, finder) if is_blender else transforms.read_transforms(path, finder)
        return _completed(with_valid_cameras(listed), folder, downscale_factor, finder)
    if suffix in IMAGE_SUFFIXES:
        check_count(path, 1)
    raise UserError(f"{path} is neither a video nor a list of cameras. {WHAT_WORKS}")


def _open_folder(folder: Path, downscale_factor: int | None, lens: LensKind, max_instants: int | None) -> Capture:
    if video_rig.is_video_rig(folder) and (video_rig.has_a_video_for_each_pose(folder) or not _has_poses(folder)):
        return with_point_cloud_from(video_rig.read_video_rig(folder, downscale_factor, max_instants), [folder])
    if _has_poses(folder):
        finder = Finder()
        return _completed(_read_poses(folder, finder), folder, downscale_factor, finder)
    if not (inner := _captures_inside(folder)):
        return read_folder(folder, lens)
    if len(inner) > 1:
        raise UserError(f"{folder} holds {len(inner)} captures. Give --data one of them, such as {inner[0]}.")
    capture = _open_folder(inner[0], downscale_factor, lens, max_instants)
    used = {parent for each in capture.photographs for parent in each.path.parents}
    others = [path for path in visible(folder) if path not in used and path not in inner]
    others = [path for path in others if any(map(is_media, files_in(path) if path.is_dir() else [path]))]
    notes = note(f"Left out, because they are not part of {inner[0].name}", [path.name for path in others])
    return replace(capture, notes=capture.notes + notes)


def brings_poses(data: Path) -> bool:
    return _has_poses(data) or bool(_captures_inside(data)) if data.is_dir() else not is_media(data)


def _captures_inside(folder: Path) -> list[Path]:
    """None if it has photographs of its own."""
    contents = visible(folder)
    if any(path.suffix.lower() in IMAGE_SUFFIXES for path in contents):
        return []
    return [path for path in contents if path.is_dir() and (_has_poses(path) or video_rig.is_video_rig(path))]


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
    captures = [capture for capture in captures if capture.photographs or capture.rejected] or captures[:1]
    return reduce(combined, map(with_valid_cameras, captures))


def _completed(capture: Capture, project: Path, downscale_factor: int | None, finder: Finder) -> Capture:
    """With the seed points and masks that lie beside a capture that has poses."""
    # A .ply is in the coordinates of the file beside it, which for a list of cameras are ours.
    to_world = capture.input_to_world if capture.source.is_dir() else None
    capture = with_point_cloud_from(capture, [project, project / "dense"], to_world)
    capture = with_point_cloud_from(capture, colmap.model_folders(project), capture.input_to_world)
    notes = note("Left out, because there is no pose for them", _unposed_beside(capture, project))
    return fitted(replace(capture, notes=capture.notes + notes), project, downscale_factor, finder)


def _unposed_beside(capture: Capture, project: Path) -> list[str]:
    used = {path for each in capture.photographs for path in (each.path, each.mask)}
    named = {PurePosixPath(name).name for name in capture.rejected}
    folders = {each.path.parent for each in capture.photographs}
    trees = {above for each in folders for above in (each, *each.parents[:2]) if IMAGES_FOLDER.fullmatch(above.name)}
    paths = {path for tree in trees for path in files_in(tree)}
    paths |= {path for folder in folders - trees for path in files_in(folder, subfolders=False)}
    paths |= {path for path in visible(project) if path.suffix.lower() in VIDEO_SUFFIXES}
    return [path.name for path in sorted(paths - used) if is_media(path) and not {path.name, path.stem} & named]
