"""Ways to make new Gaussians, for `Population.replace`."""

import math
from dataclasses import dataclass

import torch
from gsplat.utils import normalized_quat_to_rotmat
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from lpm_nerfstudio.density.population import Chosen, Marked, Population, indices
from lpm_nerfstudio.hosts.host import Params, Rows

_SPLIT_SHRINK = 1.6
_LONG_OFFSET, _LONG_SHRINK, _ACROSS_SHRINK, _CHILD_OPACITY = 1.35, 0.55, 0.893, 0.6
_CONSTANT_HARMONIC = 0.5 / math.sqrt(math.pi)
_INSERTED_OPACITY = 0.5


@dataclass(frozen=True)
class Offspring:
    """What densifying some Gaussians gives."""

    rows: list[Rows]
    parents: Chosen
    """One for each row."""
    replaced: Marked
    """The parents that go."""


def axes(rows: Params) -> Float[Tensor, "gaussians 3 3"]:
    """Columns one standard deviation long."""
    return normalized_quat_to_rotmat(functional.normalize(rows["quats"], dim=-1)) * rows["scales"].exp()[:, None]


def clones_along_gradient(population: Population, parents: Chosen) -> Rows:
    """Copies moved downhill, by the parent's standard deviation in that direction."""
    rows = population.rows(parents)
    downhill = -functional.normalize(population.moments("means")["exp_avg"][parents], dim=-1, eps=1e-30)
    reach = (axes(rows) * downhill[..., None]).sum(-2).norm(dim=-1, keepdim=True)
    return rows | {"means": rows["means"] + reach * downhill}


def cloned_and_split(population: Population, clones: Rows, cloned: Chosen, split: Marked) -> Offspring:
    """The clones, and two smaller Gaussians drawn from each that is split, as in 3DGS."""
    parents = indices(split).repeat(2)
    rows = population.rows(parents)
    offsets = (axes(rows) * torch.randn_like(rows["means"])[:, None]).sum(-1)
    rows |= {"means": rows["means"] + offsets, "scales": rows["scales"] - math.log(_SPLIT_SHRINK)}
    return Offspring([clones, rows], torch.cat([cloned, parents]), split)


def clone_or_split(population: Population, chosen: Marked, largest_cloned: float) -> Offspring:
    """LPM's densification: small Gaussians are cloned and moved downhill, and large ones are split."""
    small = population.sizes <= largest_cloned
    cloned = indices(chosen & small)
    return cloned_and_split(population, clones_along_gradient(population, cloned), cloned, chosen & ~small)


def split_lengthwise(population: Population, split: Marked) -> Offspring:
    """Two Gaussians end to end in place of each, along its longest axis (Deng et al., Improved-GS)."""
    parents = indices(split)
    rows = population.rows(parents)
    is_longest = torch.arange(3, device=split.device) == rows["scales"].argmax(-1, keepdim=True)
    offsets = _LONG_OFFSET * (axes(rows) * is_longest[:, None]).sum(-1)
    rows["scales"] = rows["scales"] + torch.where(is_longest, math.log(_LONG_SHRINK), math.log(_ACROSS_SHRINK))
    rows["opacities"] = (_CHILD_OPACITY * rows["opacities"].sigmoid()).logit(eps=1e-6)
    children = [rows | {"means": rows["means"] + side * offsets} for side in (1, -1)]
    return Offspring(children, parents.repeat(2), split)


def spheres(
    population: Population,
    centres: Float[Tensor, "new 3"],
    radii: Float[Tensor, " new"],
    colours: Float[Tensor, "new 3"],
) -> Rows:
    """Round, half-transparent Gaussians of one colour from every side, with two standard deviations to the radius."""
    rows = {name: values.new_zeros(len(centres), *values.shape[1:]) for name, values in population.params.items()}
    rows["means"] += centres
    rows["scales"] += (radii / 2).log()[:, None]
    rows["quats"][:, 0] = 1
    rows["opacities"] += math.log(_INSERTED_OPACITY / (1 - _INSERTED_OPACITY))
    if "sh0" in rows:  # gsplat's own trainer
        rows["sh0"] += colour_features(colours, has_harmonics=True)[:, None]
    elif "colors" in rows:  # the same, with a model of appearance
        rows["colors"] += colour_features(colours, has_harmonics=False)
    else:
        rows["features_dc"] += colour_features(colours, has_harmonics=rows["features_rest"].shape[1] > 0)
    return rows


def facing(normals: Float[Tensor, "points 3"]) -> Float[Tensor, "points 4"]:
    """Quaternions that turn z to each normal, or to its opposite."""
    x, y, z = normals.T
    x, y = (each.where(z >= 0, -each) for each in (x, y))
    return functional.normalize(torch.stack([1 + z.abs(), -y, x, torch.zeros_like(x)], dim=-1))


def colour_features(colours: Float[Tensor, "points 3"], has_harmonics: bool) -> Float[Tensor, "points 3"]:
    """Splatfacto stores a colour as a harmonic's coefficient, or as a logit when there are no other harmonics."""
    return (colours - 0.5) / _CONSTANT_HARMONIC if has_harmonics else colours.logit(eps=1e-4)
