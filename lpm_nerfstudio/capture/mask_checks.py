"""Says what a capture's masks keep, and stops for masks that cannot be meant as they are."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from lpm_nerfstudio.capture.files import Finder
from lpm_nerfstudio.capture.images import IMAGE_SUFFIXES
from lpm_nerfstudio.capture.masks import read_mask, small_mask
from lpm_nerfstudio.capture.scene import Capture, Photograph, evenly, note, without
from lpm_nerfstudio.capture.visibility import project
from lpm_nerfstudio.errors import UserError

_SAMPLE, _SIZE = 24, 96
_FEWEST_VIEWS = 10
"""Fewer masks may agree or disagree by chance."""
_OVERRIDE = "If they are meant as they are, add: capture --check-masks False"


def check_masks_match(images: Iterable[Path], project: Path, finder: Finder) -> None:
    """For a capture in which no image has a mask."""
    for image in {image.parent: image for image in sorted(images, reverse=True)}.values():
        for folder, _ in finder.mask_folders(image.parent, project):
            if mask := next((path for path in folder.rglob("[!.]*") if path.suffix.lower() in IMAGE_SUFFIXES), None):
                raise UserError(
                    f"None of the masks in {folder} matches an image. It holds {mask.relative_to(folder)}, where the "
                    f"mask of {image.name} would be {image.stem}.png or {image.name}.png. Rename the masks, or move "
                    "the folder away to train without them."
                )


def share_kept(masks: list[Path]) -> float:
    return float(np.mean([np.array(read_mask(path)).mean() for path in evenly(masks, _SAMPLE)])) / 255


def with_checked_masks(capture: Capture, refuse_inverted: bool) -> Capture:
    masked = [each for each in capture.photographs if each.mask]
    if not masked:
        return capture
    empty = _empty_masks({each.mask for each in masked if each.mask})
    sample = evenly([each for each in masked if each.mask not in empty], _SAMPLE)
    if not sample:
        raise UserError(f"The masks of {capture.source}, such as {masked[0].mask}, are all black. White must be kept.")
    masks = np.array([small_mask(each, (_SIZE, _SIZE)) for each in sample])
    if refuse_inverted and (cause := _sign_of_inversion(sample, masks)):
        raise UserError(
            f"The masks of {capture.source}, such as {sample[0].mask}, look inverted: they keep {masks.mean():.0%} of "
            f"the pixels, and {cause}. Invert them, so that white is kept and black ignored. {_OVERRIDE}"
        )
    notes = (
        f"{len(masked):,} images have masks, which keep {masks.mean():.0%} of their pixels.",
        *note("Used whole, because they have no mask", [each.name for each in capture.photographs if not each.mask]),
    )
    hidden = {each.name: "the mask hides everything" for each in masked if each.mask in empty}
    return without(replace(capture, notes=capture.notes + notes), hidden)


def _empty_masks(paths: set[Path]) -> set[Path]:
    """Blank pictures compress best, so the search can end at the smallest files that are not blank."""
    empty, drawn = set(), 0
    for path in sorted(paths, key=lambda path: (path.stat().st_size, path)):
        darkest, brightest = read_mask(path).getextrema()
        if not brightest:
            empty.add(path)
        elif (drawn := drawn + (darkest != brightest)) == _SAMPLE:
            break
    return empty


def _sign_of_inversion(photographs: list[Photograph], masks: np.ndarray) -> str | None:
    """Masks either keep a subject or hide distractions, and each kind gives itself away when it is inverted."""
    observed = np.concatenate([_look_up(mask, _keypoints(each)) for each, mask in zip(photographs, masks, strict=True)])
    observed = observed[~np.isnan(observed)]
    if len(observed) >= 500 and observed.mean() < masks.mean() / 20:
        return "next to none of the model's points are in that part"
    middle = slice(_SIZE * 7 // 16, _SIZE * 9 // 16)
    hide_the_middle = (masks[:, middle, middle].mean((1, 2)) < 0.5).mean() > 0.9
    usual = masks.mean(0) > 0.5
    if (masks != usual).mean() <= 0.02 * min(usual.mean(), 1 - usual.mean()):  # a crop, a logo or the camera's mount
        return "that is the same part of the edge of every picture" if hide_the_middle and masks.mean() < 0.25 else None
    if len(masks) < _FEWEST_VIEWS:
        return None
    if hide_the_middle and (masks[:, [0, -1]].mean() + masks[:, :, [0, -1]].mean()) / 2 > 0.8:
        return "they hide what is in the middle of nearly every picture"
    is_still = len({each.time for each in photographs}) == 1
    if masks.mean() < 1 / 3 and is_still and _best_agreement(photographs, masks) < 0.8:
        return "no place in the scene is kept by most of them"
    return None


def _keypoints(photograph: Photograph) -> np.ndarray:
    return project(photograph, photograph.centre + photograph.rays @ photograph.camera_to_world[:3, :3].T)


def _look_up(mask: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    x, y = (np.nan_to_num(fractions) * _SIZE).astype(int).T
    return np.where(np.isnan(fractions).any(1), np.nan, mask[y, x])


def _best_agreement(photographs: list[Photograph], masks: np.ndarray) -> float:
    """The largest share of the masks that keep one place, among places that most of the views show. 1 if none is."""
    random, centres, places = np.random.default_rng(0), np.array([each.centre for each in photographs]), []
    spread = np.median(np.linalg.norm(centres - np.median(centres, axis=0), axis=1))
    for photograph, mask in zip(photographs, masks, strict=True):
        if len(kept := np.argwhere(mask)[:, ::-1]):
            rays = photograph.lens.rays((random.choice(kept, 1000) + 0.5) / _SIZE * photograph.lens.size)
            depths = spread * np.exp(random.uniform(np.log(0.1), np.log(30), (1000, 1)))
            places.append(photograph.centre + depths * rays @ photograph.camera_to_world[:3, :3].T)
    points = np.concatenate([np.zeros((0, 3)), *places])
    kept = np.array([_look_up(mask, project(each, points)) for each, mask in zip(photographs, masks, strict=True)])
    kept = kept[:, np.isnan(kept).mean(0) <= 0.25]
    return float(np.nanmean(kept, axis=0).max()) if kept.size else 1
