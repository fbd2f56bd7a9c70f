"""Cameras and correspondences, as the core sees them.

Cameras are undistorted pinholes in OpenCV's convention: x right, y down, z forward, and the centre of the first
pixel at (0.5, 0.5). A position in an image is kept as a point (x/z, y/z) on the camera's *image plane*, which holds
at every resolution.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor


@dataclass(frozen=True)
class Views:
    """A batch of cameras. Indexing it indexes the batch."""

    world_to_camera: Float[Tensor, "*views 4 4"]
    intrinsics: Float[Tensor, "*views 3 3"]
    sizes: Int[Tensor, "*views 2"]
    """Width and height in pixels."""
    times: Float[Tensor, "*views"] | None = None
    """From 0 at the capture's first instant to 1 at its last."""

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int | slice | Tensor | tuple) -> "Views":
        return Views(*(values[index] for values in self._tensors))

    def __add__(self, other: "Views") -> "Views":
        return Views(*map(torch.cat, zip(self._tensors, other._tensors, strict=True)))

    def to(self, device: torch.device | str) -> "Views":
        return Views(*(values.to(device) for values in self._tensors))

    @property
    def _tensors(self) -> list[Tensor]:
        return [values for values in vars(self).values() if values is not None]

    @property
    def rotations(self) -> Float[Tensor, "*views 3 3"]:
        """World to camera. The last row is the direction of view."""
        return self.world_to_camera[..., :3, :3]

    @property
    def centres(self) -> Float[Tensor, "*views 3"]:
        return -(self.rotations * self.world_to_camera[..., :3, 3:]).sum(-2)

    @property
    def focal_lengths(self) -> Float[Tensor, "*views 2"]:
        return self.intrinsics.diagonal(dim1=-2, dim2=-1)[..., :2]

    @property
    def mean_pixels(self) -> float:
        return float(self.sizes.prod(-1).double().mean())

    def to_plane(self, pixels: Float[Tensor, "*views 2"]) -> Float[Tensor, "*views 2"]:
        return (pixels - self.intrinsics[..., :2, 2]) / self.focal_lengths

    def to_pixels(self, points: Float[Tensor, "*views 2"]) -> Float[Tensor, "*views 2"]:
        return points * self.focal_lengths + self.intrinsics[..., :2, 2]

    def to_camera(self, positions: Float[Tensor, "*views 3"]) -> Float[Tensor, "*views 3"]:
        return (self.rotations * positions[..., None, :]).sum(-1) + self.world_to_camera[..., :3, 3]

    def directions(self, points: Float[Tensor, "*views 2"]) -> Float[Tensor, "*views 3"]:
        """Unit vectors in the world, from each camera through a point on its image plane."""
        rays = torch.nn.functional.pad(points, (0, 1), value=1.0)
        return torch.nn.functional.normalize((self.rotations * rays[..., None]).sum(-2), dim=-1)


@dataclass(frozen=True)
class Matches:
    """Points that two views see alike. Each pair of views is listed once, and its matches lie together."""

    views: Int[Tensor, "matches 2"]
    """The two views of each match, the lower index first."""
    points: Float[Tensor, "matches 2 2"]
    """For each of those views, the point on its image plane."""

    def __len__(self) -> int:
        return len(self.views)

    def to(self, device: torch.device | str) -> "Matches":
        return Matches(self.views.to(device), self.points.to(device))


@dataclass(frozen=True)
class Tracks:
    """What a reconstruction observed: one row for each sighting of a 3D point in a view."""

    point_ids: Int[Tensor, " sightings"]
    views: Int[Tensor, " sightings"]
    points: Float[Tensor, "sightings 2"]
    """Where the point was seen, on the view's image plane, with lens distortion removed."""

    def rows_by_view(self, view_count: int) -> tuple[Tensor, ...]:
        return self.views.argsort(stable=True).split(self.views.bincount(minlength=view_count).tolist())
