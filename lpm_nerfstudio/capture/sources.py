"""How the pixels of one view are made from a file."""

import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from lpm_nerfstudio.capture.images import read_image, reduced, size_contradiction
from lpm_nerfstudio.capture.lens import Lens
from lpm_nerfstudio.capture.masks import fitted_mask
from lpm_nerfstudio.capture.scene import Photograph
from lpm_nerfstudio.capture.undistortion import UndistortedCamera, resample, undistorted_cameras
from lpm_nerfstudio.errors import UserError

SHORTEST_SIDE = 16


@dataclass(frozen=True)
class Source:
    """Turn the file upright, reduce it, and look at it through a pinhole."""

    lens: Lens
    """Of the picture before it is reduced."""
    pinhole: UndistortedCamera
    reduction: int = 1
    upright: bool = True
    mask: str | None = None
    mask_turns: int = 0
    to_srgb: bool = True
    """False in runs that were trained before colour profiles were read."""

    def to_plain(self) -> dict:
        return asdict(self)

    @staticmethod
    def from_plain(plain: dict) -> "Source":
        lens = Lens(**plain["lens"] | {"params": tuple(plain["lens"]["params"])})
        pinhole = UndistortedCamera(**plain["pinhole"] | {"turn": tuple(plain["pinhole"]["turn"])})
        return replace(Source(**plain), lens=lens, pinhole=pinhole, to_srgb=plain.get("to_srgb", False))

    def lens_with(self, fx: float, fy: float) -> Lens:
        """The lens, if the pinhole's focal lengths have turned out to be these."""
        pinhole = self.pinhole
        pixels = np.mgrid[0:1:9j, 0:1:9j].reshape(2, -1).T * pinhole.size
        plane = (pixels - (pinhole.cx, pinhole.cy)) / (pinhole.fx, pinhole.fy)
        return self.lens.zoomed((fx / pinhole.fx, fy / pinhole.fy), plane)

    def read_pixels(self, path: Path) -> np.ndarray:
        """Height × width × 3 or 4, in bytes."""
        image = read_image(path, upright=self.upright, to_srgb=self.to_srgb)
        if image.size != self.lens.size:
            raise size_contradiction(path, image.size, self.lens.size)
        return self._resample(np.array(reduced(image, self.reduction)))

    def read_mask(self) -> np.ndarray | None:
        """True where a pixel owes nothing to a masked one."""
        if self.mask is None:
            return None
        mask = fitted_mask(Path(self.mask), self.mask_turns, self.lens.size)
        ignored = 255 - np.array(reduced(mask, self.reduction))
        return self._resample(ignored) == 0

    def _resample(self, pixels: np.ndarray) -> np.ndarray:
        return resample(pixels, self.lens.reduced(self.reduction), self.pinhole)


def automatic_reduction(lens: Lens) -> int:
    """Nerfstudio's rule: halve a view until it is at most 1600 pixels long."""
    length = lens.width / 4 if lens.is_panorama else max(lens.size)
    return 2 ** max(0, math.ceil(math.log2(length / 1600)))


def sources_of(photograph: Photograph, reduction: int | None) -> list[Source]:
    """The views that one photograph gives."""
    lens, mask = photograph.lens, str(photograph.mask) if photograph.mask else None
    reduction = max(1, reduction // photograph.reduced_by) if reduction else automatic_reduction(lens)
    if min(lens.size) // reduction < SHORTEST_SIDE:
        raise UserError(
            f"{photograph.path} would be under {SHORTEST_SIDE} pixels across, too few to train on. "
            "Use larger images or a smaller --downscale-factor."
        )
    return [
        Source(lens, pinhole, reduction, photograph.upright, mask, photograph.mask_turns)
        for pinhole in undistorted_cameras(lens.reduced(reduction))
    ]
