"""Gathers the photographs and videos of a capture that has no poses, and has them found."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from lpm_nerfstudio.capture.checks import MAX_UNPOSED_IMAGES, MIN_IMAGES, check_most_images
from lpm_nerfstudio.capture.files import Finder, files_in, is_media, photographs_in
from lpm_nerfstudio.capture.images import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from lpm_nerfstudio.capture.lens import LensKind
from lpm_nerfstudio.capture.mask_checks import check_masks_match, share_kept
from lpm_nerfstudio.capture.poses.posing import posed
from lpm_nerfstudio.capture.scene import Capture, Photograph, note
from lpm_nerfstudio.capture.twins import twins_by_name, twins_note
from lpm_nerfstudio.capture.video import describe_video, frames_of
from lpm_nerfstudio.errors import UserError

WHAT_WORKS = (
    "Give --data a folder of photographs (JPEG, PNG, HEIC, TIFF), a video, a COLMAP project or a transforms.json."
)


def read_video(video: Path, lens: LensKind, known: Sequence[Photograph] = ()) -> Capture:
    folder, _ = frames_of(video)
    frames = {path.name: path for path in photographs_in(folder)}
    capture = _from_videos(posed(video, frames, folder, lens, known), {folder: video})
    return replace(capture, kind=f"video, of which {len(frames)} frames were taken")


def read_folder(folder: Path, lens: LensKind, known: Sequence[Photograph] = ()) -> Capture:
    """The `known` photographs keep their cameras, and the others are placed among them."""

    def names(paths: list[Path]) -> list[str]:
        return [path.relative_to(folder).as_posix() for path in paths]

    passed_over: list[Path] = []
    media = list(islice(filter(is_media, files_in(folder, passed_over=passed_over)), 4 * MAX_UNPOSED_IMAGES))
    stills = [path for path in media if path.suffix.lower() in IMAGE_SUFFIXES]
    check_most_images(folder, len({path.with_suffix("") for path in stills}), MAX_UNPOSED_IMAGES)
    videos = [path for path in media if path.suffix.lower() in VIDEO_SUFFIXES]
    unreadable = [path for path in media if path.suffix.lower() not in IMAGE_SUFFIXES | VIDEO_SUFFIXES]
    twins, stems = twins_by_name(stills), {path.with_suffix("") for path in stills}
    live = [path for path in videos if path.with_suffix("") in stems and len(stills) >= MIN_IMAGES and _is_short(path)]
    notes = note("Left out, because their format cannot be read. Convert them to JPEG", names(unreadable))
    notes += note("Left out, because their names say that they hold no photographs", names(passed_over))
    notes += note("Left out, because they are the clips of Live Photos", names(live)) + twins_note(names(sorted(twins)))
    stills, videos = [path for path in stills if path not in twins], sorted(set(videos) - set(live))
    if not stills and not videos:
        raise UserError(" ".join([f"{folder} holds no photographs, video or cameras. {WHAT_WORKS}", *notes]))

    images = dict(zip(names(stills), stills, strict=True))
    video_of: dict[Path, Path] = {}
    for video, name in zip(videos, names(videos), strict=True):
        try:
            frames, _ = frames_of(video)
        except UserError as error:
            if len(videos) == 1 and len(stills) < MIN_IMAGES:
                raise
            notes += (f"Left out: {error}",)
            continue
        if video_of.setdefault(frames, video) != video:
            notes += twins_note([name])
            continue
        images |= {f"{name}/{path.name}": path for path in photographs_in(frames)}
        check_most_images(folder, len(images), MAX_UNPOSED_IMAGES)
    capture = _from_videos(_posed_with_masks(folder, images, lens, known, notes), video_of)
    kinds = [f"{len(stills):,} photographs"] * bool(stills)
    kinds += [f"{len(images) - len(stills):,} frames of {', '.join(names([*video_of.values()]))}"]
    return replace(capture, kind=" and ".join(kinds) if video_of else "photographs", notes=notes + capture.notes)


def _is_short(video: Path) -> bool:
    try:
        clip = describe_video(video)
    except UserError:
        return False
    return 0 < clip.frames < 5 * clip.frames_per_second


def _posed_with_masks(
    folder: Path, images: dict[str, Path], lens: LensKind, known: Sequence[Photograph], notes: tuple[str, ...]
) -> Capture:
    """What was left out, or masked, may be why no poses are found."""
    finder = Finder()
    masks = [mask for path in images.values() if (mask := finder.mask(path, folder))]
    if not masks:
        check_masks_match(images.values(), folder, finder)
    try:
        return posed(folder, images, folder, lens, known)
    except UserError as error:
        if masks:
            notes += (f"The masks keep {share_kept(masks):.0%} of the pixels. They are inverted unless white is kept.",)
        raise UserError("\n".join([str(error), *notes])) from None


def _from_videos(capture: Capture, video_of: dict[Path, Path]) -> Capture:
    photographs = [replace(each, video=video_of.get(each.path.parent, each.video)) for each in capture.photographs]
    return replace(capture, photographs=photographs)
