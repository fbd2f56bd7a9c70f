"""Image files of every kind, as 8-bit RGB or RGBA."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from lpm_nerfstudio.capture.checks import check_pixels, too_many_pixels
from lpm_nerfstudio.errors import UserError

HEIF_SUFFIXES = {".heic", ".heif", ".hif"}
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".tif", ".tiff", ".webp", ".bmp", *HEIF_SUFFIXES}
QUARTER_TURNS = {1: 0, 6: 1, 3: 2, 8: 3}
"""Clockwise, by EXIF's code. The other codes mirror."""


@dataclass(frozen=True)
class Header:
    """What an image file says before it is decoded."""

    size: tuple[int, int]
    """Width and height as a viewer shows the image."""
    orientation: int
    """EXIF's code for how the stored pixels are turned for viewing; 1 for not at all."""
    device: str
    """Tells apart cameras, lenses and zoom settings."""
    focal_35mm: float | None

    @property
    def stored_size(self) -> tuple[int, int]:
        return self.size[::-1] if self.orientation >= 5 else self.size


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    if path.suffix.lower() in HEIF_SUFFIXES:
        import pillow_heif

        pillow_heif.register_heif_opener()
    try:
        with Image.open(path) as image:
            check_pixels(path, *image.size)
            yield image
    except Image.DecompressionBombError:
        raise too_many_pixels(path) from None
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        cause = "not an image" if isinstance(error, Image.UnidentifiedImageError) else str(error).strip()
        raise UserError(f"Cannot read {path} ({cause}). Copy it again from its source, or remove it.") from None


def read_header(path: Path) -> Header:
    with opened(path) as image:
        # PNG's own getexif decodes the whole file, to look behind the pixels.
        exif = Image.Image.getexif(image)
        details = exif.get_ifd(ExifTags.IFD.Exif)
        code = image.info.get("original_orientation") or exif.get(ExifTags.Base.Orientation, 1)
        orientation = code if code in range(1, 9) else 1
        turned_already = image.format in ("TIFF", "HEIF")
        device = (exif.get(ExifTags.Base.Make), exif.get(ExifTags.Base.Model), details.get(ExifTags.Base.FocalLength))
        return Header(
            size=image.size[::-1] if orientation >= 5 and not turned_already else image.size,
            orientation=orientation,
            device=str(device),
            focal_35mm=float(details.get(ExifTags.Base.FocalLengthIn35mmFilm) or 0) or None,
        )


def read_image(path: Path, *, upright: bool = True) -> Image.Image:
    """RGBA if the file has any transparent pixel, otherwise RGB."""
    with opened(path) as image:
        image.load()
        if upright:
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            # Pillow's conversion clips these instead of scaling them.
            white = 1 if image.mode == "F" else 65535
            image = Image.fromarray((np.asarray(image) * (255 / white)).round().clip(0, 255).astype(np.uint8))
        if image.has_transparency_data and (rgba := image.convert("RGBA")).getchannel("A").getextrema()[0] != 255:
            return rgba
        return image.convert("RGB")


def reduced(image: Image.Image, factor: int) -> Image.Image:
    """Box-filtered, without the last rows and columns that fill no box, so that coordinates scale exactly."""
    return image.reduce(factor, (0, 0, image.width // factor * factor, image.height // factor * factor))


def same_shape(a: tuple[int, int], b: tuple[int, int]) -> bool:
    """Whether one size is the other resized, with each side rounded either way."""
    (small_width, small_height), (width, height) = sorted((a, b))
    return abs(small_width * height - small_height * width) < width + height


def size_contradiction(path: Path, found: tuple[int, int], expected: tuple[int, int]) -> UserError:
    return UserError(
        f"{path} is {found[0]} × {found[1]} pixels, but its camera is {expected[0]} × {expected[1]}. "
        "Use the images that the poses were computed from, or compute the poses again."
    )
