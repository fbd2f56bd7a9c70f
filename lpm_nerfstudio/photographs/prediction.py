"""Carries what was found for the training views over to held-out ones, whose pixels may not be used."""

import torch
from jaxtyping import Float
from scipy.spatial import KDTree
from torch import Tensor

from lpm_nerfstudio.photographs.cells import viewpoints
from lpm_nerfstudio.views import Views

_NEAREST, _MOST_TURNS = 6, 2
_EVIDENCE = 9
"""A fit is ignored unless it explains this many times what chance would: three standard deviations."""


def predicted(
    values: Float[Tensor, "known channels"],
    views: Views,
    others: Views,
    depth: float,
    hints: tuple[Float[Tensor, " known"], Float[Tensor, " others"]] | None = None,
    turns: tuple[Float[Tensor, " known"], Float[Tensor, " others"]] | None = None,
) -> Float[Tensor, "others channels"]:
    """A regression on the mean of the nearest views' values and on a hint, such as EXIF's, which is NaN if missing.

    Given each view's turn in the capture, it also takes the views before and after: auto-exposure changes slowly.

    It is fitted by predicting each view from the rest. So values that vary smoothly are interpolated, and values
    that vary at random give zero. A view that is among the known ones keeps its values.
    """
    # A camera of a rig counts once, or it would predict itself from its other instants.
    places, numbers = viewpoints(views, depth).unique(dim=0, return_inverse=True)
    if len(places) < len(values):
        values = values.new_zeros(len(places), values.shape[1]).index_add_(0, numbers, values)
        values, hints, turns = values / numbers.bincount()[:, None], None, None
    else:
        places = places[numbers]
    count, wanted = min(_NEAREST, len(values) - 1), viewpoints(others, depth)
    if count < 1 or not len(wanted):
        return values.new_zeros(len(wanted), values.shape[1])
    distances, nearest, weights = _neighbours(places, wanted, count)
    features = [(weights[..., None] * values[nearest]).sum(1)]
    if turns is not None and len(turns[0].unique()) == len(values):  # A panorama's faces would predict each other.
        gaps, adjacent, shares = _neighbours(turns[0][:, None], turns[1][:, None], min(2, count))
        features.append((shares[..., None] * values[adjacent]).sum(1).where(gaps[:, :1] <= _MOST_TURNS, features[0]))
    if hints is not None and hints[0].isfinite().any():
        hint = torch.cat(hints) - hints[0].nanmean()
        for column in hint, hint - (weights * hint[nearest]).sum(1):
            features.append(column.nan_to_num(0.0)[:, None].expand_as(features[0]))
    known, asked = torch.stack(features, dim=-1).transpose(0, 1).split([len(values), len(wanted)], dim=1)
    normal = known.mT @ known
    ridge = (normal.diagonal(dim1=1, dim2=2) / len(values) + 1e-12).diag_embed()
    coefficients = torch.linalg.solve(normal + ridge, known.mT @ values.T[..., None])
    if len(features) == 1:
        coefficients = coefficients.clamp(min=0)
    fitted = (known @ coefficients)[..., 0].T
    chance = _EVIDENCE * (values - fitted).square().mean(0) / (fitted.square().sum(0) + 1e-20)
    guesses = (asked @ coefficients)[..., 0].T * (1 - chance.square()).clamp(min=0)
    return guesses.where(distances[len(values) :, :1] > 0, values[nearest[len(values) :, 0]])


def _neighbours(known: Tensor, wanted: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each known place and then each wanted one: the distances, numbers and weights of the nearest other known."""
    tree = KDTree(known)
    found = tree.query(known, k=list(range(2, count + 2))), tree.query(wanted, k=list(range(1, count + 1)))
    distances, nearest = (torch.cat([torch.from_numpy(part) for part in parts]) for parts in zip(*found, strict=True))
    return distances, nearest, (-2 * distances.clamp(min=1e-9).log()).softmax(-1).float()
