"""Masks: which pixels of a photograph are ignored."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from lpm_nerfstudio.capture.images import QUARTER_TURNS, Header, opened, read_header, same_shape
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
        levels = np.asarray(image if image.mode.startswith(("I", "F")) else image.convert("L"))
        # An editor's soft brush leaves a little alpha in a mask that is drawn in black and white.
        if image.has_transparency_data and (alpha := np.asarray(image.convert("RGBA"))[..., 3]).min() < 128:
            levels = alpha
    # Half of the brightest level suits masks of 0 and 1 as well as JPEGs, whose black is not quite black.
    return Image.fromarray((levels > levels.max() / 2).astype(np.uint8) * 255)


def fitted_mask(path: Path, turns: int, size: tuple[int, int]) -> Image.Image:
    """Turned and resized to lie over its photograph."""
    mask = read_mask(path).rotate(-90 * turns, expand=True)
    if not same_shape(mask.size, size):
        raise UserError(
            f"The mask {path} is {mask.width} × {mask.height} pixels, but its photograph is {size[0]} × {size[1]}. "
            "Give it the same shape."
        )
    return mask.resize(size, Image.Resampling.NEAREST)
