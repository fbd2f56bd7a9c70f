"""The pinhole cameras that stand in for a lens, since Gaussians are drawn through pinholes only."""

import math
from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np

from lpm_nerfstudio.capture.lens import Lens

BROWN_MODELS = {"SIMPLE_PINHOLE", "PINHOLE", "SIMPLE_RADIAL", "RADIAL", "OPENCV", "FULL_OPENCV"}
WIDEST_TANGENT = math.tan(math.radians(55))
"""A fisheye is cut here: further out a pinhole spends most of its pixels on the rim."""
QUARTER = math.pi / 2
CUBE_FACES = [(0, 0, 0), (0, QUARTER, 0), (0, math.pi, 0), (0, -QUARTER, 0), (QUARTER, 0, 0), (-QUARTER, 0, 0)]


@dataclass(frozen=True)
class UndistortedCamera:
    """A pinhole camera at the centre of a lens, which sees all or a part of its picture."""

    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    turn: tuple[float, float, float] = (0, 0, 0)
    """From this camera's frame to the lens's, as axis times angle."""

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    @property
    def rotation(self) -> np.ndarray:
        return cv2.Rodrigues(np.array(self.turn, float))[0]

    def sees(self, rays: np.ndarray) -> np.ndarray:
        """Which directions in this camera's frame fall inside its image."""
        x, y, z = rays.T
        u, v = x * self.fx + z * self.cx, y * self.fy + z * self.cy
        return (u > 0) & (u < z * self.width) & (v > 0) & (v < z * self.height)


@lru_cache(maxsize=64)
def undistorted_cameras(lens: Lens) -> tuple[UndistortedCamera, ...]:
    """The faces of a cube for a panorama; for any other lens, the widest view that has no empty border."""
    if lens.is_panorama:
        half = lens.width // 4 / 2
        return tuple(
            UndistortedCamera(lens.width // 4, lens.width // 4, half, half, half, half, face) for face in CUBE_FACES
        )
    return (_brown_pinhole(lens) if lens.model in BROWN_MODELS else _inscribed_pinhole(lens),)


def share_used(lens: Lens) -> float:
    """How much of its picture the undistorted cameras see."""
    rays = lens.rays(np.mgrid[0.01:1:0.02, 0.01:1:0.02].T * lens.size)
    return float(np.any([camera.sees(rays @ camera.rotation) for camera in undistorted_cameras(lens)], axis=0).mean())


def _brown_coefficients(lens: Lens) -> np.ndarray:
    values = lens.values
    return np.array([values.get(name, 0) for name in ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6")], np.float32)


def _is_pinhole(lens: Lens) -> bool:
    return lens.model in BROWN_MODELS and not _brown_coefficients(lens).any()


def _brown_pinhole(lens: Lens) -> UndistortedCamera:
    """The camera that nerfstudio's own datamanager picks, so that scores compare."""
    fx, fy, cx, cy = (lens.values[name] for name in ("fx", "fy", "cx", "cy"))
    if _is_pinhole(lens):
        return UndistortedCamera(lens.width, lens.height, fx, fy, cx, cy)
    # OpenCV has the centre of the first pixel at 0, not at 0.5.
    matrix = np.array([[fx, 0, cx - 0.5], [0, fy, cy - 0.5], [0, 0, 1]], np.float32)
    new, (left, top, width, height) = cv2.getOptimalNewCameraMatrix(matrix, _brown_coefficients(lens), lens.size, 0)
    (fx, _, cx), (_, fy, cy), _ = new.tolist()
    return UndistortedCamera(width, height, fx, fy, cx + 0.5 - left, cy + 0.5 - top)


def _inscribed_pinhole(lens: Lens) -> UndistortedCamera:
    """Keeps the focal length, and so the detail at the centre."""
    fx, fy = lens.values["fx"], lens.values["fy"]
    left, right, top, bottom = (_reach(lens, axis, sign) for axis in (0, 1) for sign in (-1, 1))
    if lens.image_circle:
        left, right, top, bottom = np.multiply(
            (left, right, top, bottom), _lit_share(lens, left, right, top, bottom)
        ).tolist()
    return UndistortedCamera(int((left + right) * fx), int((top + bottom) * fy), fx, fy, left * fx, top * fy)


def _lit_share(lens: Lens, left: float, right: float, top: float, bottom: float) -> float:
    """By how much a view must shrink for its corners to lie within the lens's image circle."""
    shares = np.linspace(0.01, 1, 100)
    corners = [(x * share, y * share, 1) for share in shares for x in (-left, right) for y in (-top, bottom)]
    radii = np.linalg.norm(lens.camera.img_from_cam(np.array(corners)) - np.divide(lens.size, 2), axis=1)
    return shares[radii.reshape(-1, 4).max(1) <= (lens.image_circle or 1) * max(lens.size)].max(initial=0)


def _reach(lens: Lens, axis: int, sign: int) -> float:
    """How near one edge of the picture comes to the optical axis, on the image plane."""
    edge = np.linspace((0.5, 0.5), np.subtract(lens.size, 0.5), 33)
    edge[:, axis] = edge[-1 if sign > 0 else 0, axis]
    rays = lens.rays(edge)
    ahead = rays[(rays[:, 2] > 0) & (sign * rays[:, axis] > 0)]
    return float(np.min(sign * ahead[:, axis] / ahead[:, 2], initial=WIDEST_TANGENT))


@lru_cache(maxsize=12)
def _lookup(lens: Lens, pinhole: UndistortedCamera) -> tuple[np.ndarray, np.ndarray]:
    """Where each of the pinhole's pixels lies in the lens's picture, in the form that `cv2.remap` is fastest with."""
    x = (np.arange(pinhole.width) + 0.5 - pinhole.cx) / pinhole.fx
    y = (np.arange(pinhole.height) + 0.5 - pinhole.cy) / pinhole.fy
    rays = np.stack(np.broadcast_arrays(x, y[:, None], 1.0), -1).reshape(-1, 3) @ pinhole.rotation.T
    pixels = lens.camera.img_from_cam(rays).reshape(pinhole.height, pinhole.width, 2) - 0.5
    if lens.is_panorama:
        pixels[..., 1] = pixels[..., 1].clip(0, lens.height - 1)  # Only the longitude wraps round.
    return cv2.convertMaps(pixels.astype(np.float32), None, cv2.CV_16SC2)  # type: ignore[call-overload]


def resample(pixels: np.ndarray, lens: Lens, pinhole: UndistortedCamera) -> np.ndarray:
    """What the pinhole sees of a picture taken through the lens."""
    if _is_pinhole(lens):
        return pixels
    border = cv2.BORDER_WRAP if lens.is_panorama else cv2.BORDER_CONSTANT
    return cv2.remap(pixels, *_lookup(lens, pinhole), cv2.INTER_LINEAR, borderMode=border)
