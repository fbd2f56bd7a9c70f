"""The coordinates of a file, and how Gaussians move into them."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
from gsplat.cuda._torch_impl import _eval_sh_bases_fast
from jaxtyping import Float
from scipy.spatial.transform import Rotation
from torch import Tensor

from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.plugin.output_file import output_file
from lpm_nerfstudio.render.types import Gaussians

if TYPE_CHECKING:
    from lpm_nerfstudio.plugin.stored_run import StoredRun

_GENERATOR = "lpm-nerfstudio"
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

    def then(self, other: "Similarity") -> "Similarity":
        shift = other.scale * other.rotation.apply(self.shift) + other.shift
        return Similarity(other.rotation * self.rotation, other.scale * self.scale, shift)

    def inverse(self) -> "Similarity":
        back = self.rotation.inv()
        return Similarity(back, 1 / self.scale, -back.apply(self.shift) / self.scale)

    def points(self, points: Float[Tensor, "points 3"]) -> Float[Tensor, "points 3"]:
        """In double precision, which georeferenced coordinates need."""
        points = points.double()
        return points @ points.new_tensor(self.scale * self.rotation.as_matrix().T) + points.new_tensor(self.shift)

    def gaussians(self, gaussians: Gaussians) -> Gaussians:
        """They look the same from a camera that has moved with them."""
        return replace(
            gaussians,
            means=self.points(gaussians.means).float(),
            quats=gaussians.quats @ _quaternion_product(self.rotation).to(gaussians.quats).T,
            scales=gaussians.scales * self.scale,
            harmonics=_harmonic_rotation(self.rotation, gaussians.sh_degree).to(gaussians.harmonics)
            @ gaussians.harmonics,
        )


Z_UP_TO_Y_UP = Similarity(Rotation.from_euler("x", -90, degrees=True))
Z_UP_TO_Y_DOWN = Similarity(Rotation.from_euler("x", 90, degrees=True))


@dataclass(frozen=True)
class Placement:
    """Where a scene lies in a file."""

    coordinates: Literal["upright", "capture", "nerfstudio"] = "upright"
    origin: tuple[float, float, float] = (0, 0, 0)
    scale: float = 1.0

    def to_file(self, run: "StoredRun", upright: Similarity = Z_UP_TO_Y_UP) -> Similarity:
        """From training's coordinates. `upright` turns z up to the up that the format's readers expect."""
        chosen = Similarity()
        if self.coordinates == "capture":
            chosen = to_capture(run)
        elif self.coordinates == "upright":
            chosen = replace(_to_metres(run) or chosen, shift=np.zeros(3)).then(upright)
        return chosen.then(Similarity(scale=self.scale, shift=-self.scale * np.array(self.origin)))

    def require_detail(self, middle: np.ndarray, reach: float) -> None:
        """Far from zero, as georeferenced scenes are, no format has the digits for detail. Both are in file units."""
        if np.abs(middle).max() > reach:
            nearer = " ".join(f"{value:.0f}" for value in middle / self.scale + self.origin)
            raise UserError(
                f"The scene would lie too far from zero to keep its detail. Export with --origin {nearer}, and place "
                "the file at that point."
            )


def write_place(run: "StoredRun", to_file: Similarity, path: Path) -> None:
    """If the run's place on Earth is known, puts a GeoJSON point beside the file: where its zero is, and its axes."""
    beside, to_metres = path.with_name(path.name + ".geojson"), _to_metres(run)
    if to_metres is None or (origin := _georeference(run)["origin"]) is None:
        if beside.is_file() and _GENERATOR.encode() in beside.read_bytes():
            beside.unlink()  # It told where an earlier export was.
        return
    import pycolmap

    to_earth = to_file.inverse().then(to_metres)
    ((latitude, longitude, altitude),) = pycolmap.GPSTransform().enu_to_ellipsoid([to_earth.shift], *origin)
    axes = dict(zip(("east", "north", "up"), to_earth.rotation.as_matrix().round(9).tolist(), strict=True))
    feature = {
        "type": "Feature",
        "geometry": {"type": "Point", "coordinates": [longitude, latitude, altitude]},
        "properties": {
            "file": path.name,
            "metres_per_unit": round(to_earth.scale, 12),
            **axes,
            "generator": _GENERATOR,
        },
    }
    with output_file(beside) as file:
        file.write(json.dumps(feature).encode())
    print(f"Wrote {beside}: the file's zero is at latitude {latitude:.6f}, longitude {longitude:.6f}.")


def _georeference(run: "StoredRun") -> dict:
    """Empty unless the capture's scale is known."""
    return run.pipeline.datamanager.train_dataparser_outputs.metadata.get("georeference", {})


def _to_metres(run: "StoredRun") -> Similarity | None:
    """From training's coordinates to metres with z up. With a place on Earth, x is east and y north."""
    if not _georeference(run):
        return None
    from_capture = Similarity.of_matrix(np.array(_georeference(run)["input_to_metres"])[:3])
    return from_capture and to_capture(run).then(from_capture)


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
