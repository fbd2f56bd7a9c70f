"""The zones that stayed wrong: LPM's own search, run on the finished scene, and checked in every training view."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from lpm_nerfstudio.matching.instants import instants
from lpm_nerfstudio.report.survey import Survey
from lpm_nerfstudio.zones.zones import Zones

WRONG_ABOVE = 2
"""As a multiple of the mean error over all training views."""

_MOST_PLACES = 6
_APART = 0.12
"""As a share of the distance from the camera. Nearer zones would show the same piece of a photograph."""


@dataclass(frozen=True)
class Place:
    centre: Float[Tensor, "3"]
    radius: float
    error: float
    """The mean over the training views that see it, as a multiple of the mean everywhere."""
    seen_by: int
    wrong_in: int
    worst_view: int


def wrong_places(zones: Zones, survey: Survey) -> list[Place]:
    """The worst first."""
    if not len(zones):
        return []
    centres, views = zones.surfaces.centres.cpu(), survey.views
    seen, errors = map(torch.stack, zip(*(survey.look(view, centres) for view in range(len(views))), strict=True))
    if zones.times is not None and views.times is not None and instants(views).any():
        seen &= views.times[:, None] == zones.times.cpu()  # On a rig, a zone is judged at its own instant.
    errors = seen * errors / survey.errors.mean()
    means = errors.sum(0) / seen.sum(0).clamp(min=1)
    places: list[Place] = []
    while len(places) < _MOST_PLACES and (means > WRONG_ABOVE).any():
        zone = int(means.argmax())
        view, radius = int(errors[:, zone].argmax()), float(zones.surfaces.radii[zone])
        counts = int(seen[:, zone].sum()), int((errors[:, zone] > WRONG_ABOVE).sum())
        places.append(Place(centres[zone], radius, float(means[zone]), *counts, survey.view_ids[view]))
        reach = _APART * (centres[zone] - views.centres[view]).norm()
        means[(centres - centres[zone]).norm(dim=-1) <= reach] = 0
    return places
