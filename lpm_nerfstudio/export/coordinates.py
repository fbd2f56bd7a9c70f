"""The coordinates of a file, and how Gaussians move into them."""

import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from gsplat.cuda._torch_impl import _eval_sh_bases_fast
from jaxtyping import Float
from scipy.spatial.transform import Rotation
from torch import Tensor

from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.export.splats import Splats

if TYPE_CHECKING:
    from lpm_nerfstudio.plugin.stored_run import StoredRun

_DIRECTIONS = 100  # four times as many as degree 4 has coefficients


@dataclass(frozen=True)
class Similarity:
    """Takes a point x to scale × rotation × x + shift."""

    rotation: Rotation = field(default_factory=Rotation.identity)
    scale: float = 1.0
    shift: np.ndarray = field(default_factory=lambda: np.zeros(3))

    @staticmethod
    def of_matrix(matrix: np.ndarray) -> "Similarity | None":
        """From a 3 × 4 matrix. None if it mirrors or shears, which Gaussians' axes and harmonics cannot follow."""
        scale = float(np.cbrt(np.linalg.det(matrix[:, :3])))
        if not scale > 0 or not np.allclose(matrix[:, :3] @ matrix[:, :3].T / scale**2, np.eye(3), atol=1e-3):
            return None
        return Similarity(Rotation.from_matrix(matrix[:, :3] / scale), scale, matrix[:, 3])

    def inverse(self) -> "Similarity":
        back = self.rotation.inv()
        return Similarity(back, 1 / self.scale, -back.apply(self.shift) / self.scale)

    def points(self, points: Float[Tensor, "points 3"]) -> Float[Tensor, "points 3"]:
        """In double precision, which georeferenced coordinates need."""
        points = points.double()
        return points @ points.new_tensor(self.scale * self.rotation.as_matrix().T) + points.new_tensor(self.shift)

    def splats(self, splats: Splats) -> Splats:
        """They look the same from a camera that has moved with them."""
        return replace(
            splats,
            means=self.points(splats.means).float(),
            quats=splats.quats @ _quaternion_product(self.rotation).to(splats.quats).T,
            log_scales=splats.log_scales + math.log(self.scale),
            harmonics=_harmonic_rotation(self.rotation, splats.degree).to(splats.harmonics) @ splats.harmonics,
        )


Z_UP_TO_Y_UP = Similarity(Rotation.from_euler("x", -90, degrees=True))
Z_UP_TO_Y_DOWN = Similarity(Rotation.from_euler("x", 90, degrees=True))


def to_capture(run: "StoredRun") -> Similarity:
    """From training's coordinates to those that the capture came in."""
    to_training = Similarity.of_matrix(run.dataparser_transform)
    if to_training is None:
        raise UserError(
            f"The capture of {run.folder} was mirrored or sheared for training, so its Gaussians cannot be "
            "turned back. Leave out --coordinates capture."
        )
    return to_training.inverse()


def _quaternion_product(rotation: Rotation) -> Float[Tensor, "4 4"]:
    """The matrix that multiplies a quaternion by this one from the left."""
    x, y, z, w = rotation.as_quat()
    return torch.tensor([[w, -x, -y, -z], [x, w, -z, y], [y, z, w, -x], [z, -y, x, w]])


def _harmonic_rotation(rotation: Rotation, degree: int) -> Float[Tensor, "coefficients coefficients"]:
    """Solves for the coefficients that give, in each turned direction, the colour that the old direction had.

    A turned harmonic is a sum of those of its degree, so the fit is exact.
    """
    before = Rotation.random(_DIRECTIONS, 0).apply([0, 0, 1])
    old, new = (_eval_sh_bases_fast((degree + 1) ** 2, torch.tensor(d)) for d in (before, rotation.apply(before)))
    return torch.linalg.lstsq(new, old).solution[1:, 1:]
