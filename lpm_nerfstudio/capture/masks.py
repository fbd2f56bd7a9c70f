"""Masks: which pixels of a photograph are ignored."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from lpm_nerfstudio.capture.images import QUARTER_TURNS, Header, opened, read_header, same_shape
from lpm_nerfstudio.capture.scene import Photograph
from lpm_nerfstudio.errors import UserError


def mask_turns(mask: Path, photograph: Header, posed_as_stored: bool) -> int:
    """The quarter turns clockwise that bring it upright. Where its shape does not tell, it goes with the poses."""
    own = read_header(mask)
    stored, upright = (same_shape(size, own.size) for size in (photograph.stored_size, photograph.size))
    is_stored = stored if stored != upright else posed_as_stored and own.orientation == 1
    return QUARTER_TURNS.get(photograph.orientation, 0) if is_stored else 0


def read_mask(path: Path) -> Image.Image:
    """255 where a pixel counts and 0 where it is ignored: transparent in the file or, if none is, black."""
    with opened(path) as image:
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        is_lossy = image.format in ("JPEG", "MPO")
        if image.mode.startswith(("I", "F")) or image.mode == "L":
            levels = np.asarray(image)
        else:
            levels = np.maximum.reduce([np.asarray(channel) for channel in image.convert("RGB").split()])
        # An editor's soft brush leaves a little alpha in a mask that is drawn in black and white.
        if image.has_transparency_data and (alpha := np.asarray(image.convert("RGBA").getchannel("A"))).min() < 128:
            levels = alpha
    # Half of the brightest level suits soft edges, and JPEGs, whose black is not quite black.
    bright = levels > levels.max() / 2
    kept = levels > 0 if not is_lossy and _are_labels(levels, (levels > 0) & ~bright) else bright
    return Image.fromarray(kept.astype(np.uint8) * 255)


def _are_labels(levels: np.ndarray, dim: np.ndarray) -> bool:
    """Whether its dim pixels are the classes of a segmentation, which fill areas, rather than a soft edge."""
    if not dim.any() or (levels.dtype.kind in "iu" and levels.max() < 128):
        return True
    inner = levels[:-1, :-1]
    is_flat = (inner == levels[1:, :-1]) & (inner == levels[:-1, 1:])
    return levels.min() == 0 and is_flat[dim[:-1, :-1]].sum() > 0.6 * dim.sum() and len(np.unique(levels[dim])) < 48


def fitted_mask(path: Path, turns: int, size: tuple[int, int]) -> Image.Image:
    """Turned and resized to lie over its photograph."""
    mask = read_mask(path).rotate(-90 * turns, expand=True)
    if not same_shape(mask.size, size):
        raise UserError(
            f"The mask {path} is {mask.width} × {mask.height} pixels, but its photograph is {size[0]} × {size[1]}. "
            "Give it the same shape."
        )
    return mask.resize(size, Image.Resampling.NEAREST)


def small_mask(photograph: Photograph, size: tuple[int, int]) -> np.ndarray:
    assert photograph.mask
    mask = fitted_mask(photograph.mask, photograph.mask_turns, photograph.lens.size)
    return np.array(mask.resize(size, Image.Resampling.NEAREST)) > 0
