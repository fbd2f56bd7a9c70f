"""A near plane for the cameras of a rig, under any host.

A rig's cameras are often fixed to the walls that the others film. The Gaussians of the wall around a camera, and of the
camera itself, would cover its picture. Training clears them only from the cameras that it sees.
"""

import torch

from lpm_nerfstudio.matching.instants import instants
from lpm_nerfstudio.render.types import NEAR_PLANE
from lpm_nerfstudio.views import Views

_OF_SPACING = 0.5  # Nearer than this, neighbouring cameras hardly share any of their sight.
_OF_RADIUS = 0.2


def near_plane(views: Views) -> float:
    """gsplat's, unless the views are a rig's."""
    numbers = instants(views)
    if not numbers.any():
        return NEAR_PLANE
    centres = views.centres[numbers == numbers.bincount().argmax()].unique(dim=0)
    spacing = torch.cdist(centres, centres).fill_diagonal_(torch.inf).amin(1).median()
    radius = (centres - centres.mean(0)).norm(dim=-1).max()
    return float(torch.minimum(_OF_SPACING * spacing, _OF_RADIUS * radius))
