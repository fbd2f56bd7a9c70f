"""Fits a capture's cameras to its files, which may have been turned or resized since the poses were computed."""

from dataclasses import replace
from pathlib import Path

from lpm_nerfstudio.capture.files import REDUCED_IMAGES, Finder
from lpm_nerfstudio.capture.images import read_header, same_shape, size_contradiction
from lpm_nerfstudio.capture.mask_checks import check_masks_match
from lpm_nerfstudio.capture.masks import mask_turns
from lpm_nerfstudio.capture.orientation import posed_as_stored, turned_upright
from lpm_nerfstudio.capture.scene import Capture, Photograph, note
from lpm_nerfstudio.capture.sources import automatic_reduction


def fitted(capture: Capture, project: Path, downscale_factor: int | None, finder: Finder) -> Capture:
    """Each lens gets the size of its file, and each photograph its mask."""
    masked = [replace(each, mask=each.mask or finder.mask(each.path, project)) for each in capture.photographs]
    capture = replace(capture, photographs=[_smallest(each, downscale_factor, finder) for each in masked])
    headers = [read_header(photograph.path) for photograph in capture.photographs]
    photographs, resized = [], []
    stored, guessed = posed_as_stored(capture, headers)
    for photograph, header, as_stored in zip(capture.photographs, headers, stored, strict=True):
        photograph = turned_upright(photograph, header) if as_stored else photograph
        size = header.size if photograph.upright else header.stored_size
        if not same_shape(size, photograph.lens.size):
            raise size_contradiction(photograph.path, size, photograph.lens.size)
        if size != photograph.lens.size:
            photograph = _resized(photograph, size)
            resized += [photograph.name] * (photograph.reduced_by == 1)
        turns = mask_turns(photograph.mask, header, as_stored) if photograph.mask and photograph.upright else 0
        photographs.append(replace(photograph, mask_turns=turns))
    notes = capture.notes + note("Taken to have been resized since their poses were computed", resized)
    notes += note("Taken to be posed as they are stored, and not as EXIF turns them", guessed)
    if not any(photograph.mask for photograph in photographs):
        check_masks_match([photograph.path for photograph in photographs], project, finder)
    return replace(capture, photographs=photographs, notes=notes)


def _smallest(photograph: Photograph, downscale_factor: int | None, finder: Finder) -> Photograph:
    """A ready-made reduced copy is quicker to read, and is what published scores were measured on."""
    factor = downscale_factor or automatic_reduction(photograph.lens)
    copy = finder.reduced_copy(photograph.path, factor) if factor > 1 else None
    return replace(photograph, path=copy or photograph.path)


def _resized(photograph: Photograph, size: tuple[int, int]) -> Photograph:
    is_copy = any(REDUCED_IMAGES.fullmatch(folder.name) for folder in photograph.path.parents[:3])
    reduced_by = max(1, round(photograph.lens.width / size[0])) if is_copy else 1
    return replace(photograph, lens=photograph.lens.resized(*size), reduced_by=reduced_by)
