"""Starts a run with more photographs from an earlier run's Gaussians."""

from typing import TYPE_CHECKING

import torch
from scipy.spatial import KDTree
from torch import Tensor

from lpm_nerfstudio.density.dome import Dome
from lpm_nerfstudio.density.seeding import has_points
from lpm_nerfstudio.plugin.pipeline import LpmPipeline
from lpm_nerfstudio.plugin.runs.checkpoints import GAUSSIANS
from lpm_nerfstudio.views import Views

if TYPE_CHECKING:  # It imports pycolmap, which the GPU check does without.
    from lpm_nerfstudio.plugin.runs.additions import Extension

_BARE_BEYOND = 3  # standard deviations
_SPHERE = "_model.dome.sphere"


def warm_start(pipeline: LpmPipeline, state: dict[str, Tensor], extension: "Extension") -> None:
    """Gives the pipeline the earlier run's state, and keeps those of its own seeds that fill new places.

    If it has found a sky, its dome replaces the earlier one, which was sized and coloured for fewer views.
    """
    views, own = torch.tensor(extension.earlier_views), pipeline.state_dict()
    dome = pipeline.model.dome
    state = _without_sky(state) | {_SPHERE: own[_SPHERE]} if dome.exists else dict(state)
    has_seeds = has_points(pipeline.model.seed_points) or pipeline.model.strategy.lpm is not None
    new_views = pipeline.training_views().to("cpu")[(views < 0) & has_seeds]
    kept = _in_bare_places(own[f"{GAUSSIANS}means"].cpu(), own[f"{GAUSSIANS}scales"].cpu(), state, new_views)
    kept |= dome.contains(own[f"{GAUSSIANS}means"]).cpu()
    for name in own.keys() & state.keys():
        ours, theirs = own[name].cpu(), state[name]
        if name.startswith(GAUSSIANS):
            state[name] = torch.cat([theirs, ours[kept]]) if ours.shape[1:] == theirs.shape[1:] else theirs
        elif name != _SPHERE and (ours.shape[:1], theirs.shape[:1]) == ((len(views),), (extension.earlier_count,)):
            state[name] = ours.index_put((views >= 0,), theirs[views[views >= 0]])
    pipeline.load_pipeline(state, 0)


def _without_sky(state: dict[str, Tensor]) -> dict[str, Tensor]:
    dome = Dome(is_on=False)
    dome.sphere = state.get(_SPHERE, dome.sphere)
    is_near = ~dome.contains(state[f"{GAUSSIANS}means"])
    return {name: values[is_near] if name.startswith(GAUSSIANS) else values for name, values in state.items()}


def _in_bare_places(seeds: Tensor, log_scales: Tensor, trained: dict[str, Tensor], views: Views) -> Tensor:
    """Which seeds lie in one of the views and well away from every trained Gaussian."""
    finite = trained[f"{GAUSSIANS}means"].isfinite().all(1)
    distances, nearest = KDTree(trained[f"{GAUSSIANS}means"][finite].numpy()).query(seeds.numpy())
    sizes = torch.maximum(log_scales.amax(1), trained[f"{GAUSSIANS}scales"][finite].amax(1)[nearest]).exp()
    bare = (torch.from_numpy(distances) > _BARE_BEYOND * sizes).nonzero()[:, 0]
    kept = torch.zeros(len(seeds), dtype=torch.bool)
    for view in (views[index] for index in range(len(views))):
        local = view.to_camera(seeds[bare])
        pixels = view.to_pixels(local[:, :2] / local[:, 2:])
        kept[bare] |= (local[:, 2] > 0) & ((pixels >= 0) & (pixels <= view.sizes)).all(1)
    return kept
