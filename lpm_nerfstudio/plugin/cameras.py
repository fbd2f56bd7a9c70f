"""Nerfstudio's cameras in the core's convention. This is the only place that converts."""

from dataclasses import dataclass, replace
from functools import cache

import torch
from jaxtyping import Float
from nerfstudio.cameras.cameras import Cameras
from torch import Tensor

from lpm_nerfstudio.schedule import STRIDE
from lpm_nerfstudio.views import Views

_LATTICES = (0, 0), (1, 1), (1, 0), (0, 1)  # the column and row of the first pixel


def world_to_camera(camera_to_world: Float[Tensor, "*views 3 4"]) -> Float[Tensor, "*views 4 4"]:
    """Inverts an OpenGL pose (y up, z back) into an OpenCV one."""
    right, up, back, centre = camera_to_world.unbind(-1)
    rotation = torch.stack([right, -up, -back], dim=-2)
    top = torch.cat([rotation, -rotation @ centre[..., None]], dim=-1)
    bottom = torch.eye(4, device=top.device)[3:].expand(*top.shape[:-2], 1, 4)
    return torch.cat([top, bottom], dim=-2)


def to_views(cameras: Cameras, corrections: Float[Tensor, "views 3 4"] | None = None) -> Views:
    """`corrections` are the camera optimiser's: they turn and move each camera in the world."""
    poses, sizes = cameras.camera_to_worlds, torch.cat([cameras.width, cameras.height], dim=-1)
    if corrections is not None:
        poses = torch.cat([corrections[..., :3] @ poses[..., :3], corrections[..., 3:] + poses[..., 3:]], dim=-1)
    times = None if cameras.times is None else cameras.times[..., 0].float()
    return Views(world_to_camera(poses), cameras.get_intrinsics_matrices().to(sizes.device), sizes, times)


@dataclass(frozen=True)
class Pinhole:
    """One camera, with its size on the host so that a training step need not wait for the device."""

    world_to_camera: Float[Tensor, "4 4"]
    intrinsics: Float[Tensor, "3 3"]
    width: int
    height: int
    time: Float[Tensor, ""] | None = None
    stride: int = 1
    pixels: tuple[slice, ...] = ()
    """Picks what it draws from the photograph."""

    @staticmethod
    def of(camera: Cameras, device: torch.device | str) -> "Pinhole":
        return Pinhole.of_view(to_views(camera.reshape((1,)))[0], device)

    @staticmethod
    def of_view(view: Views, device: torch.device | str) -> "Pinhole":
        (width, height), view = view.sizes.tolist(), view.to(device)
        return Pinhole(view.world_to_camera, view.intrinsics, width, height, view.times)

    def reduced(self, factor: int) -> "Pinhole":
        """For the image averaged over blocks of `factor` pixels, with any partial blocks dropped."""
        if factor == 1:
            return self
        intrinsics = torch.cat([self.intrinsics[:2] / factor, self.intrinsics[2:]])
        return replace(self, intrinsics=intrinsics, width=self.width // factor, height=self.height // factor)

    def subsampled(self, turn: int) -> "Pinhole":
        """For every other pixel of every other row. Four turns cover the image, but for an odd last row or column."""
        (x, y), width, height = _LATTICES[turn % len(_LATTICES)], self.width // STRIDE, self.height // STRIDE
        intrinsics = _onto_lattice(x, y, self.intrinsics.device) @ self.intrinsics
        pixels = slice(y, STRIDE * height, STRIDE), slice(x, STRIDE * width, STRIDE)
        return replace(self, intrinsics=intrinsics, width=width, height=height, stride=STRIDE, pixels=pixels)


@cache
def _onto_lattice(x: int, y: int, device: torch.device) -> Float[Tensor, "3 3"]:
    """Takes the centre of pixel (x, y) to that of the first. It is made on the device, which a copy would wait for."""
    across, down, ahead = torch.eye(3, device=device)
    rows = ((axis - (first + 0.5) * ahead) / STRIDE + 0.5 * ahead for axis, first in ((across, x), (down, y)))
    return torch.stack([*rows, ahead])
