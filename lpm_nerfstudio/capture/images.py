"""Image files of every kind, as 8-bit RGB or RGBA."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from lpm_nerfstudio.capture import colour
from lpm_nerfstudio.capture.checks import check_pixels, too_many_pixels
from lpm_nerfstudio.errors import UserError

HEIF_SUFFIXES = {".heic", ".heif", ".hif"}
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".png", ".tif", ".tiff", ".webp", ".avif", *HEIF_SUFFIXES}
IMAGE_SUFFIXES |= {".bmp", ".tga", ".ppm", ".pgm"}
VIDEO_SUFFIXES = {".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".mts", ".m2ts", ".mpg", ".mpeg", ".wmv", ".3gp"}
UNREADABLE_SUFFIXES = {".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".raf", ".orf", ".rw2", ".pef", ".srw"}
UNREADABLE_SUFFIXES |= {".gpr", ".3fr", ".iiq", ".x3f", ".raw", ".exr", ".hdr", ".jxl", ".psd", ".gif", ".mpo", ".insp"}
UNREADABLE_SUFFIXES |= {".insv", ".360", ".osv", ".braw", ".r3d", ".mxf", ".flv", ".ogv", ".ts"}
"""Pictures and videos that are not read, and so must be named."""
_COLOUR_TAGS = re.compile(rb"colrnclx\0(.)\0(.)|\0\0\0\x04cICP(.)(.)", re.DOTALL)
"""Primaries and transfer function in HEIF, AVIF and PNG. Pillow does not report them."""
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
    exposure: float = math.nan
    """log₂(seconds × ISO / f-number²), in stops. NaN if EXIF does not give the seconds."""
    taken: str | None = None
    """When, as EXIF writes it."""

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
        tags = ExifTags.Base.ExposureTime, ExifTags.Base.ISOSpeedRatings, ExifTags.Base.FNumber
        seconds, iso, f_number = (_positive(details.get(tag, exif.get(tag))) for tag in tags)
        return Header(
            size=image.size[::-1] if orientation >= 5 and not turned_already else image.size,
            orientation=orientation,
            device=str(device),
            focal_35mm=_positive(details.get(ExifTags.Base.FocalLengthIn35mmFilm)),
            exposure=math.log2((seconds or math.nan) * (iso or 1) / (f_number or 1) ** 2),
            taken=details.get(ExifTags.Base.DateTimeOriginal),
        )


def _positive(value: object) -> float | None:
    """EXIF has 0, 0/0 or text for a number that is unknown, and may list several."""
    value = value[0] if isinstance(value, tuple) and value else value
    return float(value) if isinstance(value, Real) and 0 < float(value) < math.inf else None


def read_image(path: Path, *, upright: bool = True, to_srgb: bool = True, at_least: int | None = None) -> Image.Image:
    """RGBA if the file has any transparent pixel, otherwise RGB. A JPEG may come reduced, to sides of `at_least`."""
    with opened(path) as file:
        if at_least:
            file.draft(None, (at_least, at_least))
        file.load()
        profile, tags = (file.info.get("icc_profile"), _colour_tags(path, file)) if to_srgb else (None, None)
        if upright:
            ImageOps.exif_transpose(file, in_place=True)
        image: Image.Image = file
        if image.mode.startswith(("I", "F")):
            # Pillow's conversion clips these instead of scaling them.
            white = 1 if image.mode == "F" else 65535
            image = Image.fromarray((np.asarray(image) * (255 / white)).round().clip(0, 255).astype(np.uint8))
        if profile and image.mode in ("CMYK", "L"):
            image, profile = colour.from_profile(image, profile), None
        if image.has_transparency_data and (rgba := image.convert("RGBA")).getchannel("A").getextrema()[0] != 255:
            image = rgba
        else:
            image = image.convert("RGB")
        return colour.from_profile(image, profile) if profile else colour.from_tags(image, *tags) if tags else image


def _colour_tags(path: Path, image: Image.Image) -> tuple[int, int] | None:
    """What a file without a colour profile says of its primaries and transfer function."""
    if image.format in ("HEIF", "AVIF", "PNG"):
        with path.open("rb") as file:
            found = _COLOUR_TAGS.search(file.read(2**14))
        return (ord(found[1] or found[3]), ord(found[2] or found[4])) if found else None
    exif = image.getexif()
    if ExifTags.IFD.Interop in exif.get_ifd(ExifTags.IFD.Exif) and exif.get_ifd(ExifTags.IFD.Interop).get(1) == "R03":
        return colour.ADOBE_RGB, 0  # Cameras mark it this way, and embed no profile.
    return None


def thumbnail(path: Path, size: tuple[int, int], *, upright: bool = True) -> np.ndarray:
    """Height × width × 3 floats up to 255, over black."""
    image = read_image(path, upright=upright, at_least=max(size))
    image = Image.merge("RGB", image.convert("RGBa").split()[:3]) if image.mode == "RGBA" else image
    return np.array(image.resize(size, Image.Resampling.BOX), np.float32)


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
