"""The file formats. gsply packs and unpacks both; what is chosen here is how finely, and in what order."""

import gzip
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import gsply
import numpy as np
import torch
from jaxtyping import Float, Int
from scipy.spatial import KDTree
from torch import Tensor

from lpm_nerfstudio.export.coordinates import Z_UP_TO_Y_DOWN, Z_UP_TO_Y_UP, Similarity
from lpm_nerfstudio.export.splats import Splats
from lpm_nerfstudio.render.cpu.jit import use_threads
from lpm_nerfstudio.views import Views

MAX_DEGREE = 3
POSITION_BITS = 23
"""Besides the sign, in SPZ's fixed point and in a .ply's floats alike."""

_HARMONIC_STEP = 1 / 64
"""SPZ has a byte for each coefficient, and is small only if few of its values are used."""
_SPZ_FLAGS, _SPZ_ANTIALIASED = 14, 0x1  # an offset into the header, and a bit there
_MORTON_BITS = 16
_SAMPLES = 10_000
_POSITIONS_PER_PIXEL = 8


@dataclass(frozen=True)
class Format:
    write: Callable[[Path, Splats, float, bool], None]
    """Takes the spacing of positions that it must keep, and whether the Gaussians were trained with antialiasing."""
    read: Callable[[Path], Splats]
    upright: Similarity
    """From nerfstudio's z up to the up that the format's readers expect."""


@dataclass(frozen=True)
class Codec:
    """Turns Gaussians in training's coordinates into the contents of a file, and back."""

    suffix: str
    to_file: Similarity
    spacing: float
    """How finely positions must be kept, in training's units."""
    antialiased: bool

    def __post_init__(self) -> None:
        use_threads()  # gsply's kernels would otherwise take every core, and make torch do the same from then on.

    def encode(self, splats: Splats) -> bytes:
        with TemporaryDirectory() as folder:
            path, spacing = Path(folder, f"splats{self.suffix}"), self.spacing * self.to_file.scale
            FORMATS[self.suffix].write(path, self.to_file.splats(splats), spacing, self.antialiased)
            return path.read_bytes()

    def decode(self, contents: bytes) -> Splats:
        with TemporaryDirectory() as folder:
            (path := Path(folder, f"splats{self.suffix}")).write_bytes(contents)
            return self.to_file.inverse().splats(FORMATS[self.suffix].read(path))


def finest_spacing(splats: Splats, views: Views) -> float:
    """A fraction of what a pixel covers on the nearer parts of the scene."""
    distances, nearest = KDTree(views.centres.cpu()).query(splats.means[:: len(splats) // _SAMPLES + 1].cpu())
    footprints = torch.from_numpy(distances) / views.focal_lengths.amax(-1).cpu()[nearest]
    return float(footprints.quantile(0.25)) / _POSITIONS_PER_PIXEL


def _write_ply(path: Path, splats: Splats, spacing: float, antialiased: bool) -> None:
    gsply.plywrite(path, _to_gsply(splats))


def _write_spz(path: Path, splats: Splats, spacing: float, antialiased: bool) -> None:
    bits = min(max(math.ceil(-math.log2(spacing)), 1), POSITION_BITS)
    in_range = (splats.means.abs() < 2 ** (POSITION_BITS - bits)).all(-1)  # gsply would pull strays in to the edge
    order = _morton_order(splats.means * 2**bits)
    splats = splats[order[in_range[order]]]
    splats = replace(splats, harmonics=(splats.harmonics / _HARMONIC_STEP).round_().mul_(_HARMONIC_STEP))
    gsply.write_spz(path, _to_gsply(splats), version=3, fractional_bits=bits)
    if antialiased:  # gsply has no setting for it
        contents = bytearray(gzip.decompress(path.read_bytes()))
        contents[_SPZ_FLAGS] |= _SPZ_ANTIALIASED
        path.write_bytes(gzip.compress(contents, compresslevel=6, mtime=0))


def _morton_order(positions: Float[Tensor, "gaussians 3"]) -> Int[Tensor, " gaussians"]:
    """Puts neighbours together, whose high bytes and colours are alike and so compress."""
    cells = positions.round().long()
    codes = sum((cells >> bit & 1) << 3 * bit for bit in range(_MORTON_BITS)) * cells.new_tensor([1, 2, 4])
    return codes.sum(-1).argsort(stable=True)


def _to_gsply(splats: Splats) -> gsply.GSData:
    means, quats, scales, opacities, base, harmonics = (values.cpu().numpy() for values in vars(splats).values())
    return gsply.GSData.from_arrays(
        means, scales, quats, opacities, base, harmonics if harmonics.size else None, format="ply"
    )


def _from_gsply(data: gsply.GSData) -> Splats:
    harmonics = np.empty((len(data), 0, 3), np.float32) if data.shN is None else data.shN
    arrays = data.means, data.quats, data.scales, data.opacities, data.sh0, harmonics
    return Splats(*(torch.from_numpy(values).contiguous() for values in arrays))


FORMATS = {
    ".ply": Format(_write_ply, lambda path: _from_gsply(gsply.plyread(path)), Z_UP_TO_Y_DOWN),
    ".spz": Format(_write_spz, lambda path: _from_gsply(gsply.read_spz(path)), Z_UP_TO_Y_UP),
}
