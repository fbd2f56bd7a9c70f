"""Carries what was found for the training views over to held-out ones, whose pixels may not be used."""

import torch
from jaxtyping import Float
from scipy.spatial import KDTree
from torch import Tensor

from lpm_nerfstudio.photographs.cells import viewpoints
from lpm_nerfstudio.views import Views

_NEAREST = 6
_EVIDENCE = 9
"""A fit is ignored unless it explains this many times what chance would: three standard deviations."""


def predicted(
    values: Float[Tensor, "known channels"],
    views: Views,
    others: Views,
    depth: float,
    hints: tuple[Float[Tensor, " known"], Float[Tensor, " others"]] | None = None,
) -> Float[Tensor, "others channels"]:
    """A regression on the mean of the nearest views' values and on a hint, such as EXIF's, which is NaN if missing.

    It is fitted by predicting each view from the rest. So values that vary smoothly are interpolated, and values
    that vary at random give zero. A view that is among the known ones keeps its values.
    """
    # A camera of a rig counts once, or it would predict itself from its other instants.
    places, numbers = viewpoints(views, depth).unique(dim=0, return_inverse=True)
    if len(places) < len(values):
        values = values.new_zeros(len(places), values.shape[1]).index_add_(0, numbers, values)
        values, hints = values / numbers.bincount()[:, None], None
    else:
        places = places[numbers]
    count, wanted = min(_NEAREST, len(values) - 1), viewpoints(others, depth)
    if count < 1 or not len(wanted):
        return values.new_zeros(len(wanted), values.shape[1])
    tree = KDTree(places)
    found = tree.query(places, k=list(range(2, count + 2))), tree.query(wanted, k=list(range(1, count + 1)))
    distances, nearest = (torch.cat([torch.from_numpy(part) for part in parts]) for parts in zip(*found, strict=True))
    weights = (-2 * distances.clamp(min=1e-9).log()).softmax(-1).to(values)
    features = [(weights[..., None] * values[nearest]).sum(1)]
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
