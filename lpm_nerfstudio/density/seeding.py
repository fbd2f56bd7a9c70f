"""The Gaussians that training starts from."""

import math

import torch
from jaxtyping import Float
from scipy.spatial import KDTree
from torch import Tensor

from lpm_nerfstudio.density.operations import colour_features, facing
from lpm_nerfstudio.hosts.host import Rows
from lpm_nerfstudio.matching.dense import SurfacePoints

_NEIGHBOURS = 3
_OPACITY = 0.1
_SURFACE_OPACITY, _SURFACE_SIZE, _SURFACE_THICKNESS = 0.7, 0.5, 0.2


def has_points(seed_points: tuple[Tensor, Tensor] | None) -> bool:
    return seed_points is not None and len(seed_points[0]) > _NEIGHBOURS


def initial_gaussians(
    points: Float[Tensor, "points 3"], colours: Tensor | None = None, sh_degree: int = 3, most: int | None = None
) -> Rows:
    """Splatfacto's parameters for one Gaussian on each point, on the CPU. Colours are from 0 to 255, or else random."""
    means = points.float().cpu().contiguous().clone()
    colours = colours.cpu() / 255 if colours is not None and len(colours) else None
    if most is not None and len(means) > most:
        kept = torch.randperm(len(means))[:most]
        means, colours = means[kept], None if colours is None else colours[kept]
    count = len(means)
    return {
        "means": means,
        "scales": _spacing(means).log()[:, None].repeat(1, 3),
        "quats": _random_rotations(count),
        "features_dc": torch.rand(count, 3)
        if colours is None
        else colour_features(colours, sh_degree > 0).contiguous(),
        "features_rest": torch.zeros(count, (sh_degree + 1) ** 2 - 1, 3),
        "opacities": torch.full((count, 1), _OPACITY).logit(),
    }


def surface_gaussians(
    surface: SurfacePoints, sparse: tuple[Tensor, Tensor] | None, sh_degree: int = 3, most: int | None = None
) -> Rows:
    """Flat Gaussians that lie in the surface, and round ones on the sparse points, of which there are no more."""
    points, colours = sparse or (torch.empty(0, 3), torch.empty(0, 3))
    if len(colours) != len(points):
        colours = torch.full_like(points, 128)
    kept = torch.randperm(len(points))[: len(surface)]
    if most is not None and (total := len(surface) + len(kept)) > most:
        kept = kept[: len(kept) * most // total]
        surface = surface[torch.randperm(len(surface))[: most - len(kept)].sort().values.to(surface.positions.device)]
    points = torch.cat([surface.positions.cpu(), points.cpu()[kept]])
    rows, count = (
        initial_gaussians(points, torch.cat([255 * surface.colours.cpu(), colours.cpu()[kept]]), sh_degree),
        len(surface),
    )
    rows["scales"] += math.log(_SURFACE_SIZE)
    rows["scales"][:count].clamp_(max=(3 * surface.spacings.cpu()).log()[:, None])  # A stray point must not be a cloud.
    rows["scales"][:count, 2] += math.log(_SURFACE_THICKNESS)
    rows["quats"][:count] = facing(surface.normals.cpu())
    rows["opacities"][:count] = math.log(_SURFACE_OPACITY / (1 - _SURFACE_OPACITY))
    return rows


def _random_rotations(count: int) -> Float[Tensor, "count 4"]:
    """Uniform, by Shoemake's method."""
    share, first, second = torch.rand(count), 2 * math.pi * torch.rand(count), 2 * math.pi * torch.rand(count)
    pairs = ((1 - share).sqrt(), first), (share.sqrt(), second)
    return torch.stack([radius * part for radius, angle in pairs for part in (angle.sin(), angle.cos())], dim=-1)


def _spacing(points: Float[Tensor, "points 3"]) -> Float[Tensor, " points"]:
    distances, _ = KDTree(points.numpy()).query(points.numpy(), k=_NEIGHBOURS + 1)
    return torch.from_numpy(distances[:, 1:].mean(1)).float().clamp(min=1e-7)  # points can coincide
