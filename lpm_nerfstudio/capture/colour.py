"""Converts wide-gamut and HDR pictures to sRGB, which is what splats are stored and shown in."""

from functools import lru_cache
from io import BytesIO

import numpy as np
from PIL import Image, ImageCms, ImageFilter

# Primaries and transfer functions go by their numbers in ITU-T H.273, which videos, HEIF, AVIF and PNG all use.
ADOBE_RGB = -1
"""It has no number there."""
_PQ, _HLG = 16, 18
_SRGB_PRIMARIES = ((0.64, 0.33), (0.30, 0.60), (0.15, 0.06))
_WIDE_PRIMARIES = {
    9: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),  # BT.2020
    12: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),  # Display P3
    ADOBE_RGB: ((0.64, 0.33), (0.21, 0.71), (0.15, 0.06)),
}
_D65 = (0.3127, 0.3290)
_WHITE_NITS, _HLG_PEAK_NITS = 203, 1000
"""As ITU-R BT.2408 has them."""
_KNEE = 0.75
"""Light above this share of white is compressed, so that HDR highlights keep their detail."""
_TABLE_SIZE = 65


def from_profile(image: Image.Image, icc_profile: bytes) -> Image.Image:
    transform = _transform(icc_profile, image.mode)
    return transform.apply(image) if transform else image


@lru_cache(maxsize=8)
def _transform(icc_profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for sRGB itself, and for a profile that is damaged or of other channels, which viewers ignore too."""
    try:
        profile = ImageCms.getOpenProfile(BytesIO(icc_profile))
        description = ImageCms.getProfileDescription(profile).lower()
        if description.startswith("srgb") and "linear" not in description:
            return None
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.buildTransform(profile, srgb, mode, "RGBA" if mode == "RGBA" else "RGB")
    except ImageCms.PyCMSError:
        return None


def from_tags(image: Image.Image, primaries: int, transfer: int) -> Image.Image:
    is_plain = primaries not in _WIDE_PRIMARIES and transfer not in (_PQ, _HLG)
    return image if is_plain else image.filter(_table(primaries, transfer))


@lru_cache(maxsize=4)
def _table(primaries: int, transfer: int) -> ImageFilter.Color3DLUT:
    """FFmpeg's scaler can convert too, but it clips everything that is brighter than white."""
    levels = _to_light(np.linspace(0, 1, _TABLE_SIZE), primaries, transfer)
    blue, green, red = np.meshgrid(levels, levels, levels, indexing="ij")
    matrix = np.linalg.solve(_to_xyz(_SRGB_PRIMARIES), _to_xyz(_WIDE_PRIMARIES.get(primaries, _SRGB_PRIMARIES)))
    light = (np.stack([red, green, blue], -1) @ matrix.T).clip(min=0)
    if transfer in (_PQ, _HLG):
        excess = (light.max(-1, keepdims=True) - _KNEE).clip(min=0)
        light *= (_KNEE + excess / (1 + excess / (1 - _KNEE))) / (_KNEE + excess)
        encoded = light ** (1 / 2.4)  # BT.1886, so that it looks as the same scene does in ordinary video
    else:
        encoded = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return ImageFilter.Color3DLUT(_TABLE_SIZE, encoded.astype(np.float32))


def _to_light(signal: np.ndarray, primaries: int, transfer: int) -> np.ndarray:
    """1 is white. The HDR curves are those of ITU-R BT.2100."""
    if transfer == _PQ:
        power = signal ** (1 / 78.84375)
        nits = 10_000 * ((power - 0.8359375).clip(min=0) / (18.8515625 - 18.6875 * power)) ** (16384 / 2610)
        return nits / _WHITE_NITS
    if transfer == _HLG:
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        return scene**1.2 * _HLG_PEAK_NITS / _WHITE_NITS
    if primaries == ADOBE_RGB:
        return signal**2.2
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _to_xyz(primaries: tuple[tuple[float, float], ...]) -> np.ndarray:
    *columns, white = ((x / y, 1, (1 - x - y) / y) for x, y in (*primaries, _D65))
    return np.transpose(columns) * np.linalg.solve(np.transpose(columns), white)
