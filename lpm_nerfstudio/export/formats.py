"""The file formats, and how finely each must keep a run's Gaussians. gsply packs .ply and .spz."""

import gzip
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import gsply
import numpy as np
import torch
from jaxtyping import Float, Int
from scipy.spatial import KDTree
from torch import Tensor

from lpm_nerfstudio.export.coordinates import Similarity
from lpm_nerfstudio.export.glb import read_glb, write_glb
from lpm_nerfstudio.export.sog import read_sog, write_sog
from lpm_nerfstudio.render.cpu.jit import use_threads
from lpm_nerfstudio.render.types import Gaussians
from lpm_nerfstudio.views import Views

Y_DOWN = (".ply", ".sog")
"""The formats whose readers expect y to point down. The others' expect it to point up."""
_POSITION_BITS = 23
"""Besides the sign, in SPZ's fixed point and in floats alike."""

_HARMONIC_STEP = 1 / 64
"""SPZ has a byte for each coefficient, and is small only if few of its values are used."""
_SPZ_FLAGS, _SPZ_ANTIALIASED = 14, 0x1  # an offset into the header, and a bit there
_SPZ_SCALES = math.exp(-10), math.exp(255 / 16 - 10)
_MORTON_BITS = 16
_SAMPLES = 10_000
_POSITIONS_PER_PIXEL = 8


@dataclass(frozen=True)
class Codec:
    """Turns Gaussians in training's coordinates into the contents of a file, and back."""

    suffix: str
    to_file: Similarity
    views: Views
    """The training cameras, which say how large each Gaussian looks."""
    spacing: float
    """How finely positions must be kept, in training's units."""
    antialiased: bool = False
    """Only an .spz can say so."""

    def __post_init__(self) -> None:
        use_threads()  # gsply's kernels would otherwise take every core, and make torch do the same from then on.

    @cached_property
    def scale_range(self) -> tuple[float, float]:
        """The smallest and largest scale that the format can hold, in training's units."""
        low, high = _SPZ_SCALES if self.suffix == ".spz" else (0, math.inf)
        return low / self.to_file.scale, high / self.to_file.scale

    @property
    def reach(self) -> float:
        """How far from zero, in the file's units, positions keep their spacing."""
        return 2 ** (_POSITION_BITS - 1) * self.spacing * self.to_file.scale

    def encode(self, gaussians: Gaussians) -> bytes:
        gaussians = gaussians.to("cpu")
        if self.suffix in (".spz", ".sog"):
            gaussians = gaussians[_morton_order(gaussians.means / self.spacing)]
        moved = self.to_file.gaussians(gaussians)
        if self.suffix == ".sog":
            # A disc's thickness would take up half of the codebook.
            thickened = replace(moved, scales=moved.scales.clamp(min=self.spacing * self.to_file.scale / 10))
            return write_sog(thickened, _importance(gaussians, self.views))
        if self.suffix == ".spz":
            return _write_spz(moved, self.spacing * self.to_file.scale, self.antialiased)
        return write_glb(moved) if self.suffix == ".glb" else _through_file(gsply.plywrite, moved)

    def decode(self, contents: bytes) -> Gaussians:
        if self.suffix in (".sog", ".glb"):
            moved = read_sog(contents) if self.suffix == ".sog" else read_glb(contents)
        else:
            with TemporaryDirectory() as folder:
                (path := Path(folder, "gaussians")).write_bytes(contents)
                moved = _from_gsply(gsply.read_spz(path) if self.suffix == ".spz" else gsply.plyread(path))
        return self.to_file.inverse().gaussians(moved).to(self.views.sizes.device)


def finest_spacing(gaussians: Gaussians, views: Views) -> float:
    """A fraction of what a pixel covers on the nearer parts of the scene."""
    sample = gaussians.means[:: len(gaussians) // _SAMPLES + 1]
    return float(_pixel_widths(sample, views).quantile(0.25)) / _POSITIONS_PER_PIXEL


def _pixel_widths(points: Float[Tensor, "points 3"], views: Views) -> Float[Tensor, " points"]:
    """Of the nearest camera's pixels, at each point."""
    distances, nearest = KDTree(views.centres.cpu()).query(points.cpu(), eps=0.2)
    return torch.from_numpy(distances).float() / views.focal_lengths.amax(-1).cpu()[nearest]


def _importance(gaussians: Gaussians, views: Views) -> Float[Tensor, " gaussians"]:
    """Roughly, the squared change in a picture for a unit change in a Gaussian's colour."""
    sizes = gaussians.scales / _pixel_widths(gaussians.means, views)[:, None].clamp(min=1e-12)
    return gaussians.opacities.square() * (sizes.topk(2).values + 0.5).prod(1)


def _morton_order(positions: Float[Tensor, "gaussians 3"]) -> Int[Tensor, " gaussians"]:
    """Puts neighbours together, whose high bytes and colours are alike and so compress."""
    cells = positions.round().long()
    codes = sum((cells >> bit & 1) << 3 * bit for bit in range(_MORTON_BITS)) * cells.new_tensor([1, 2, 4])
    return codes.sum(-1).argsort(stable=True)


def _write_spz(gaussians: Gaussians, spacing: float, antialiased: bool) -> bytes:
    bits = min(max(math.ceil(-math.log2(spacing)), 1), _POSITION_BITS)
    gaussians = gaussians[(gaussians.means.abs() < 2 ** (_POSITION_BITS - bits)).all(-1)]  # gsply would pull strays in
    gaussians = replace(gaussians, harmonics=(gaussians.harmonics / _HARMONIC_STEP).round_().mul_(_HARMONIC_STEP))
    contents = _through_file(lambda path, data: gsply.write_spz(path, data, version=3, fractional_bits=bits), gaussians)
    if not antialiased:
        return contents
    unzipped = bytearray(gzip.decompress(contents))  # gsply has no setting for it
    unzipped[_SPZ_FLAGS] |= _SPZ_ANTIALIASED
    return gzip.compress(unzipped, compresslevel=6, mtime=0)


def _through_file(write: Callable[[Path, gsply.GSData], None], gaussians: Gaussians) -> bytes:
    """gsply writes only to a path."""
    raw = gaussians.means, gaussians.log_scales, gaussians.quats, gaussians.opacity_logits, gaussians.base_colours
    harmonics = gaussians.harmonics.numpy() if gaussians.sh_degree else None
    with TemporaryDirectory() as folder:
        path = Path(folder, "gaussians")
        means, scales, quats, opacities, colours = (values.numpy() for values in raw)
        write(path, gsply.GSData.from_arrays(means, scales, quats, opacities, colours, harmonics, format="ply"))
        return path.read_bytes()


def _from_gsply(data: gsply.GSData) -> Gaussians:
    harmonics = np.empty((len(data), 0, 3), np.float32) if data.shN is None else data.shN
    arrays = data.means, data.quats, data.scales, data.opacities, data.sh0, harmonics
    raw = Gaussians(*(torch.from_numpy(values).clone() for values in arrays))
    return replace(raw, scales=raw.scales.exp(), opacities=raw.opacities.sigmoid())
