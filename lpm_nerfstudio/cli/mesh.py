"""`ns-lpm mesh`."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lpm_nerfstudio.errors import UserError


@dataclass
class Mesh:
    """Fuse a run's depth into a coloured triangle mesh. splatfacto-lpm-2dgs gives the best."""

    load_config: Path
    """The run's config.yml, or its folder."""
    output_path: Path
    """The file to write. Its suffix chooses the format: .ply, .obj or .glb."""
    coordinates: Literal["upright", "capture", "nerfstudio"] = "upright"
    """upright: centred with y up. capture: those that the capture came in. nerfstudio: centred with z up."""
    origin: tuple[float, float, float] = (0, 0, 0)
    """The point, in those coordinates, that becomes zero in the file. Georeferenced captures need one."""
    voxel_size: float | None = None
    """In the units of those coordinates. By default two pixels at the median depth, if --max-voxels allows."""
    max_depth: float | None = None
    """Surfaces further than this from a camera are left out. By default 2.5 times the median depth."""
    max_voxels: int = 30_000_000
    """Bounds the memory. Only voxels near the surface count."""

    def main(self) -> None:
        if self.output_path.suffix.lower() not in (".ply", ".obj", ".glb"):
            raise UserError(f"The suffix of {self.output_path} names no format. End it in .ply, .obj or .glb.")
        limits = {"--voxel-size": self.voxel_size, "--max-depth": self.max_depth, "--max-voxels": self.max_voxels}
        for flag, value in limits.items():
            if value is not None and not 0 < value < math.inf:
                raise UserError(f"{flag} is {value}. Ask for a finite number above 0, or leave it out.")
        if not all(map(math.isfinite, self.origin)):
            raise UserError(f"--origin is {self.origin}. Give three finite numbers.")
        from lpm_nerfstudio.export.mesh import write_mesh
        from lpm_nerfstudio.plugin.stored_run import StoredRun

        write_mesh(
            StoredRun(self.load_config.expanduser()),
            self.output_path.expanduser(),
            coordinates=self.coordinates,
            origin=self.origin,
            voxel_size=self.voxel_size,
            max_depth=self.max_depth,
            max_voxels=self.max_voxels,
        )
