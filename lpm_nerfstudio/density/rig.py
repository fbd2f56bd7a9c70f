"""Keeps the view of a rig's cameras clear.

A rig's cameras are often fixed to the walls that the others film. The Gaussians of the wall around a camera, and of the
camera itself, would cover its picture.
"""

import math
from dataclasses import dataclass

import torch

from lpm_nerfstudio.hosts.host import Params
from lpm_nerfstudio.matching.instants import instants
from lpm_nerfstudio.views import Views

_OF_SPACING = 0.5  # Nearer than this, neighbouring cameras hardly share any of their view.
_OF_RADIUS = 0.2
_DEVIATIONS = 5  # Projection stretches a Gaussian beside the frame, so three would not keep it out.
_CLEARED_LOGIT = math.log(1e-4)


@dataclass(frozen=True)
class Rig:
    cameras: Views
    """One view for each position, held-out ones included."""
    near_plane: float

    @staticmethod
    def of(training: Views, held_out: Views | None = None) -> "Rig | None":
        """None unless the views are a rig's."""
        numbers = instants(training)
        if not numbers.any():
            return None
        centres = training.centres[numbers == numbers.bincount().argmax()].unique(dim=0)
        spacing = torch.cdist(centres, centres).fill_diagonal_(torch.inf).amin(1).median()
        radius = (centres - centres.mean(0)).norm(dim=-1).max()
        views = training if held_out is None else training + held_out
        firsts = {tuple(pose): index for index, pose in enumerate(views.world_to_camera.flatten(1).tolist())}
        cameras = views[torch.tensor(list(firsts.values()))]
        return Rig(cameras, float(torch.minimum(_OF_SPACING * spacing, _OF_RADIUS * radius)))

    @torch.no_grad()
    def clear_near_plane(self, params: Params) -> None:
        """Leaves nothing for the near plane to hide, since other viewers do not have it.

        A Gaussian nearer than the plane is faded if it is in a camera's frame, and else shrunk until it stays outside.
        """
        means = params["means"]
        clearances = torch.full_like(means[:, 0], torch.inf)
        for index in range(len(self.cameras)):
            camera = self.cameras[index]
            x, y, depths = torch.addmm(camera.world_to_camera[:3, 3:], camera.rotations, means.T)
            across, down = camera.sizes / camera.focal_lengths / 2
            outside = (x.abs() - across * depths).maximum(y.abs() - down * depths)
            clearances = clearances.minimum(outside.masked_fill_((depths <= 0) | (depths > self.near_plane), torch.inf))
        largest = (clearances / _DEVIATIONS).clamp(min=1e-6).log()
        params["scales"].copy_(params["scales"].minimum(largest[:, None]))
        params["opacities"].masked_fill_(clearances[:, None] <= 0, _CLEARED_LOGIT)
