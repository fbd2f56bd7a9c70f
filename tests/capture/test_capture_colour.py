"""Wide-gamut and HDR pictures come out in sRGB."""

import struct
import subprocess

import capture_scenes as scenes
import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

from lpm_nerfstudio.capture.images import read_image
from lpm_nerfstudio.capture.lens import Lens
from lpm_nerfstudio.capture.sources import Source
from lpm_nerfstudio.capture.undistortion import undistorted_cameras
from lpm_nerfstudio.capture.video import frames_of

pillow_heif.register_heif_opener()

TRUE = scenes.shots(1)[0].pixels
# Linear sRGB to each, as CSS Color 4 publishes them.
TO_P3 = [[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]]
TO_ADOBE = [[0.7151, 0.2849, 0], [0, 1, 0], [0, 0.0412, 0.9588]]
LINEAR = np.where(TRUE <= 10, TRUE / 255 / 12.92, ((TRUE / 255 + 0.055) / 1.055) ** 2.4)
_P3 = LINEAR @ np.transpose(TO_P3)
P3 = (255 * np.where(_P3 < 0.0031308, 12.92 * _P3, 1.055 * _P3 ** (1 / 2.4) - 0.055)).round().astype(np.uint8)
ADOBE = (255 * (LINEAR @ np.transpose(TO_ADOBE)) ** (1 / 2.2)).round().astype(np.uint8)


def display_p3_profile():
    """sRGB's, with the name and the primaries of Apple's."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    primaries = {b"r": (0.5151, 0.2412, -0.0011), b"g": (0.2920, 0.6922, 0.0419), b"b": (0.1571, 0.0666, 0.7841)}
    for channel, xyz in primaries.items():
        (start,) = struct.unpack_from(">I", profile, profile.index(channel + b"XYZ") + 4)
        struct.pack_into(">3i", profile, start + 8, *(round(65536 * value) for value in xyz))
    return bytes(profile).replace("sRGB".encode("utf-16-be"), "P3  ".encode("utf-16-be"))


def png_tags():
    info = PngImagePlugin.PngInfo()
    info.add(b"cICP", bytes([12, 13, 0, 1]))
    return info


def adobe_exif():
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.ColorSpace: 65535, ExifTags.IFD.Interop: {1: "R03"}}
    return exif.tobytes()


BEST_JPEG, LOSSLESS_HEIF = {"quality": 100, "subsampling": 0}, {"quality": -1, "chroma": 444}
STILLS = {
    "profile.jpg": (P3, BEST_JPEG | {"icc_profile": display_p3_profile()}),
    "profile.heic": (P3, LOSSLESS_HEIF | {"icc_profile": display_p3_profile()}),
    "profile.avif": (P3, {"quality": 100, "subsampling": "4:4:4", "icc_profile": display_p3_profile()}),
    "tags.heic": (P3, LOSSLESS_HEIF | {"color_primaries": 12, "transfer_characteristics": 13}),
    "tags.png": (P3, {"pnginfo": png_tags()}),
    "adobe.jpg": (ADOBE, BEST_JPEG | {"exif": adobe_exif()}),
    "damaged profile.jfif": (TRUE, BEST_JPEG | {"icc_profile": b"noise"}),
}


@pytest.mark.parametrize("name", STILLS)
def test_a_still_becomes_srgb(name, tmp_path):
    pixels, options = STILLS[name]
    Image.fromarray(pixels).save(tmp_path / name, **options)
    assert np.abs(P3 - TRUE.astype(int)).mean() > 4
    assert np.abs(read_image(tmp_path / name) - TRUE.astype(int)).mean() < 1.2


def test_alpha_survives_and_an_older_run_keeps_the_colours_that_it_was_trained_on(tmp_path):
    stored = np.dstack([P3, TRUE[..., 0]])
    Image.fromarray(stored).save(tmp_path / "a.png", icc_profile=display_p3_profile())
    lens = Lens("PINHOLE", 96, 64, (80, 80, 48, 32))
    plain = Source(lens, *undistorted_cameras(lens)).to_plain()
    pixels = Source.from_plain(plain).read_pixels(tmp_path / "a.png")
    assert np.abs(pixels - np.dstack([TRUE, TRUE[..., 0]]).astype(int)).mean() < 0.5
    del plain["to_srgb"]
    np.testing.assert_array_equal(Source.from_plain(plain).read_pixels(tmp_path / "a.png"), stored)


@pytest.mark.parametrize("transfer", ["arib-std-b67", "smpte2084"])
def test_hdr_video_looks_like_the_ordinary_video_that_it_was_made_from(transfer, tmp_path):
    """zimg makes the video, with white at 203 nits."""
    wall = scenes.photograph(scenes.pinhole(160, 96, 130), scenes.arc(1)[0])
    pictures = np.array([wall[:, offset : offset + 128] for offset in range(0, 32, 8)])
    convert = "format=gbrpf32le,zscale=tin=bt709:pin=bt709:min=gbr:rin=full"
    command = (
        f"ffmpeg -v error -f rawvideo -pix_fmt rgb24 -s 128x96 -i - -vf {convert}:p=bt2020:t={transfer}:m=bt2020nc"
        ":r=tv:npl=203,format=yuv444p10le "
        f"-c:v ffv1 -color_primaries bt2020 -color_trc {transfer} -colorspace bt2020nc hdr.mkv"
    )
    subprocess.run(command.split(), input=pictures.tobytes(), cwd=tmp_path, check=True)
    folder, numbers = frames_of(tmp_path / "hdr.mkv")
    found = np.array([Image.open(folder / f"{number:07}.jpg") for number in numbers], int)
    assert np.abs(found - pictures).mean() < 4
    assert np.ptp(found, axis=-1).mean() == pytest.approx(np.ptp(pictures, axis=-1).mean(), rel=0.04)
