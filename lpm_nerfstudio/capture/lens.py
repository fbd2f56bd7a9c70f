"""Cameras of any of COLMAP's models, as plain values."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Literal

import numpy as np

if TYPE_CHECKING:
    import pycolmap

LensKind = Literal["auto", "perspective", "fisheye", "equirectangular"]
_WITH_TWO_FOCAL_LENGTHS = {
    "SIMPLE_PINHOLE": "PINHOLE",
    "SIMPLE_RADIAL": "OPENCV",
    "RADIAL": "OPENCV",
    "SIMPLE_RADIAL_FISHEYE": "OPENCV_FISHEYE",
    "RADIAL_FISHEYE": "OPENCV_FISHEYE",
}


@dataclass(frozen=True)
class Lens:
    """A camera's intrinsics, with COLMAP's model names and order of parameters."""

    model: str
    width: int
    height: int
    params: tuple[float, ...]
    image_circle: float | None = None
    """If only a circle in the middle of the picture is lit, its radius as a share of the longer side."""

    @staticmethod
    def of(camera: "pycolmap.Camera") -> "Lens":
        return Lens(camera.model_name, camera.width, camera.height, tuple(camera.params.tolist()))

    @staticmethod
    def from_nerfstudio(kind: str, size: tuple[int, int], intrinsics: list[float], distortion: list[float]) -> "Lens":
        """From the name of a `CameraType`, (fx, fy, cx, cy), and (k1, k2, k3, k4, p1, p2) or Fisheye624's twelve."""
        k1, k2, k3, k4, p1, p2 = distortion[:6]
        match kind:
            case "PERSPECTIVE":
                k1, k2, k3, *divisors = _as_ratio((k1, k2, k3, k4), size, *intrinsics) if k4 else (k1, k2, k3, 0, 0, 0)
                return Lens("FULL_OPENCV", *size, (*intrinsics, k1, k2, p1, p2, k3, *divisors))
            case "FISHEYE" if p1 or p2:
                return Lens("THIN_PRISM_FISHEYE", *size, (*intrinsics, k1, k2, p1, p2, k3, k4, 0, 0))
            case "FISHEYE":
                return Lens("OPENCV_FISHEYE", *size, (*intrinsics, k1, k2, k3, k4))
            case "FISHEYE624" if len(distortion) == 12:
                return Lens("RAD_TAN_THIN_PRISM_FISHEYE", *size, (*intrinsics, *distortion))
            case "EQUIRECTANGULAR":
                if abs(size[0] / 2 - size[1]) > 1 and abs(intrinsics[1] - size[1]) > 1 and intrinsics[1]:
                    raise ValueError("an equirectangular picture must show the whole sphere")
                return Lens("EQUIRECTANGULAR", *size, size)
        raise ValueError(f"{kind} is not a perspective, fisheye or equirectangular camera")

    @property
    def camera(self) -> "pycolmap.Camera":
        import pycolmap

        return pycolmap.Camera(model=self.model, width=self.width, height=self.height, params=self.params)

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    @property
    def is_panorama(self) -> bool:
        return self.model == "EQUIRECTANGULAR"

    @property
    def can_turn(self) -> bool:
        return self.model not in ("EQUIRECTANGULAR", "RAD_TAN_THIN_PRISM_FISHEYE")

    @property
    def zoom(self) -> float:
        """The focal length as a share of the longer side."""
        return self.params[0] / max(self.size)

    @property
    def values(self) -> dict[str, float]:
        """The parameters by name. A single focal length is also given as fx and fy, a single k as k1."""
        values = dict(zip(self._names, self.params, strict=True))
        aliases = {"fx": "f", "fy": "f", "k1": "k"}
        return {alias: values[name] for alias, name in aliases.items() if name in values} | values

    @property
    def _names(self) -> list[str]:
        return self.camera.params_info.replace(" ", "").split(",")

    def _changed(self, width: int, height: int, **changes: float) -> "Lens":
        values = self.values | changes
        return replace(self, width=width, height=height, params=tuple(values[name] for name in self._names))

    def lit_within(self, radius: float | None) -> "Lens":
        """With nerfstudio's `fisheye_crop_radius`, which is in pixels."""
        return replace(self, image_circle=radius / max(self.size)) if radius and "FISHEYE" in self.model else self

    def resized(self, width: int, height: int) -> "Lens":
        """For the same picture resampled to another size."""
        return self._scaled(width, height, width / self.width, height / self.height)

    def reduced(self, factor: int) -> "Lens":
        """For the picture as `images.reduced` leaves it."""
        return self._scaled(self.width // factor, self.height // factor, 1 / factor, 1 / factor)

    def _scaled(self, width: int, height: int, x: float, y: float) -> "Lens":
        scales = {"f": (x + y) / 2, "fx": x, "fy": y, "cx": x, "cy": y, "w": x, "h": y}
        return self._changed(width, height, **{name: v * scales.get(name, 1) for name, v in self.values.items()})

    def turned(self) -> "Lens":
        """For the picture turned a quarter clockwise, which takes (x, y) on the image plane to (-y, x)."""
        v = self.values
        changes = {"fx": v["fy"], "fy": v["fx"], "cx": self.height - v["cy"], "cy": v["cx"]}
        if "p2" in v:
            changes |= {"p1": v["p2"], "p2": -v["p1"]}
        if "sx1" in v:
            changes |= {"sx1": -v["sy1"], "sy1": v["sx1"]}
        return self._changed(self.height, self.width, **changes)

    def zoomed(self, zoom: tuple[float, float], plane: np.ndarray) -> "Lens":
        """The lens that takes points of the image plane, divided by `zoom`, to the pixels that this takes them to."""
        from scipy.optimize import least_squares

        if self.is_panorama or np.allclose(zoom, 1, rtol=0, atol=1e-5):
            return self
        values, pixels = self.values, self.camera.img_from_cam(np.column_stack([plane, np.ones(len(plane))]))
        lens = replace(self, model=_WITH_TWO_FOCAL_LENGTHS.get(self.model, self.model))
        lens = replace(lens, params=tuple(values.get(name, 0.0) for name in lens._names))
        is_fisheye, rays = "FISHEYE" in self.model, np.column_stack([plane / zoom, np.ones(len(plane))])
        free = [name for name in lens._names if name[0] != "c" and (values.get(name) or is_fisheye)]

        def fitted(params: np.ndarray) -> Lens:
            return lens._changed(*self.size, **dict(zip(free, params.tolist(), strict=True)))

        def misses(params: np.ndarray) -> np.ndarray:
            return (fitted(params).camera.img_from_cam(rays) - pixels).ravel()

        return fitted(least_squares(misses, [lens.values[name] for name in free], x_scale="jac").x)

    def rays(self, pixels: np.ndarray) -> np.ndarray:
        """Unit directions in the camera's frame; NaN where the model has none."""
        return np.asarray(self.camera.cam_ray_from_img(pixels.reshape(-1, 2).astype(float))).reshape(-1, 3)


@lru_cache(maxsize=16)
def _as_ratio(radial: tuple[float, ...], size: tuple[int, int], *intrinsics: float) -> list[float]:
    """OpenCV's k1 to k6, fitted over the picture to a polynomial whose k4 multiplies r⁸, as Metashape's does."""
    fx, fy, cx, cy = intrinsics
    corner = (max(cx, size[0] - cx) / fx) ** 2 + (max(cy, size[1] - cy) / fy) ** 2
    if not np.isfinite([*radial, corner]).all():
        return [np.nan] * 6
    squares = np.linspace(0, 3 * corner, 600)
    gains = np.polynomial.polynomial.polyval(squares, (1, *radial))
    reach = squares * gains**2
    inside = np.logical_and.accumulate((reach <= 1.1 * corner) & (np.diff(reach, prepend=-1) > 0))
    powers, gains = squares[inside, None] ** (1, 2, 3), gains[inside]
    system = np.hstack([powers, -gains[:, None] * powers])
    fits = [np.linalg.lstsq(system, gains - 1, rcond=10.0**-digits)[0] for digits in range(1, 10)]
    fits.append(np.append(np.linalg.lstsq(powers, gains - 1, rcond=None)[0], (0, 0, 0)))
    # The closest fit may divide by zero somewhere in the picture.
    safe = [fit for fit in fits if (1 + powers @ fit[3:]).min() > 0.3]
    return min(safe, key=lambda fit: np.abs((1 + powers @ fit[:3]) / (1 + powers @ fit[3:]) - gains).max()).tolist()
