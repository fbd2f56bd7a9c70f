"""Chooses the Gaussians that an export or a film shows: those in a box or of the subject, without floaters."""

import math
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import torch
from gsplat.utils import normalized_quat_to_rotmat
from jaxtyping import Bool
from scipy.spatial import KDTree
from torch import Tensor

from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.matching.images import MaskedImage
from lpm_nerfstudio.plugin.posed_images import PosedImages
from lpm_nerfstudio.plugin.refit import FAINTEST_DRAWN, Objective, Refit
from lpm_nerfstudio.plugin.stored_run import StoredRun
from lpm_nerfstudio.render.rasterise import rasterise
from lpm_nerfstudio.render.types import Gaussians
from lpm_nerfstudio.subject import Box, find_subject, views_framing

_INSTANTS = 5
_FEWEST_VIEWS, _STEPS_PER_VIEW = 32, 50
"""Cleaning looks at a view for every so many steps of the run, which keeps it a small part of the run's time."""
_ENOUGH_VIEWS = 5
_WRONG_COLOUR = 0.15
_NEIGHBOURS = 5
_HAZE_VIEWS, _SOLID = 12, 0.75
_SOLIDIFYING_STEPS = 200
_GROUND, _SHADOW = 0.06, 0.015
"""How far above its level the ground reaches, and the shadow on it, as shares of the subject's size."""
_LITTLE_GROUND = 0.01
"""A share of the Gaussians. More is ground that the cameras saw, as between the objects of a group, and it stays."""
_SH_C0 = 0.28209479177387814


@dataclass(frozen=True)
class Selection:
    box: Box | None = None
    is_subject: bool = False
    """Whether the box was found around the subject. The subject is then cut out of its surroundings."""
    clean: bool = False

    @staticmethod
    def of_subject(run: StoredRun) -> "Selection":
        if (box := subject_of(run)) is None:
            raise UserError(
                f"The cameras of {run.folder} do not look at one subject. Leave out --subject, or draw a box in the "
                "viewer and give it with --obb-center, --obb-rotation and --obb-scale."
            )
        return Selection(box, is_subject=True, clean=True)

    def cropped(self, gaussians: Gaussians) -> Gaussians:
        """Without cleaning, which is too slow for every frame of a film."""
        return gaussians[self._inside(gaussians)]

    def _inside(self, gaussians: Gaussians) -> Bool[Tensor, " gaussians"]:
        kept = gaussians.opacities >= FAINTEST_DRAWN
        if self.box is not None:
            kept &= self.box.contains(gaussians.means)
            if self.is_subject:
                kept[kept.clone()] = ~_sticking_out(gaussians[kept], self.box) & ~_ground(gaussians[kept], self.box)
        return kept

    def gaussians(self, run: StoredRun) -> Gaussians:
        everything = run.gaussians
        if not (everything.opacities >= FAINTEST_DRAWN).any():
            raise UserError(f"{run.folder} has no Gaussian that is opaque enough to draw. Train it for longer.")
        kept = self._inside(everything)
        if self.clean and kept.any():
            views = _FEWEST_VIEWS if self.is_subject else max(_FEWEST_VIEWS, run.steps // _STEPS_PER_VIEW)
            sky = kept & run.dome.contains(everything.means)  # Most of it is in no photograph.
            kept &= ~_unsupported(run, views)
            kept[kept.clone()] = ~_isolated(everything[kept], run.training.views.centres)
            kept |= sky
        if not kept.any():
            middle = " ".join(f"{value:.2f}" for value in everything.means.median(0).values)
            raise UserError(
                f"The box holds none of the Gaussians, whose middle is at {middle}. Give --obb-center and --obb-scale "
                "in the coordinates that the viewer shows, or use --subject."
            )
        if not self.is_subject or self.box is None:
            return everything[kept]
        subject = _made_solid(_without_haze(everything[kept], run.training), run, max(self.box.size))
        return _without_crumbs(subject, self.box)


def subject_of(run: StoredRun) -> Box | None:
    """Of a scene that moves, everywhere that the subject goes."""
    instants = [run] if run.time is None else [run.at(time) for time in np.linspace(0, 1, _INSTANTS).tolist()]
    parts = zip(*(vars(instant.gaussians.up_to_degree(0)).values() for instant in instants), strict=True)
    return find_subject(run.dome.left_out_of(Gaussians(*map(torch.cat, parts))), run.training.views)


def _unsupported(run: StoredRun, most_views: int) -> Bool[Tensor, " gaussians"]:
    """Those that no view shows, that the photographs contradict, or that hang before one or two cameras."""
    objective = Objective.photographs(run)
    draw = partial(rasterise, near_plane=run.model.near_plane, with_coverage=True)
    images, colours = replace(objective.images, rasterise=draw), run.gaussians.base_colours.clone().requires_grad_()
    gaussians, chosen = (
        replace(run.gaussians, base_colours=colours),
        range(0, len(images), math.ceil(len(images) / most_views)),
    )
    total, errors = torch.zeros_like(gaussians.opacities), torch.zeros_like(colours)
    best, is_near = total.new_zeros(3, len(total)), total.bool()
    for index in chosen:
        drawn = images.draw(gaussians, index, with_depth=True)
        assert drawn.depth is not None
        with torch.no_grad():
            residuals = torch.sub(*objective.compared(drawn.colour, index))
            nearest_surfaces = drawn.depth[::4, ::4].where(drawn.alpha[::4, ::4] > 0.5, torch.nan).nanquantile(0.1)
        errors += torch.autograd.grad(drawn.colour, colours, residuals)[0] / _SH_C0
        coverage = drawn.info["coverage"][0]
        total += coverage
        best = torch.cat([best, coverage[None]]).T.topk(3).values.T
        in_frame = views_framing(gaussians.means, images.views[index : index + 1]) > 0
        is_near |= in_frame & (drawn.info["depths"][0] < nearest_surfaces / 2)
    unseen = total == 0
    # Views that were skipped may show what the others have out of frame.
    framing = (views_framing(gaussians.means[unseen], views) for views in (images.views[:: chosen.step], images.views))
    unseen[unseen.clone()] = next(framing) >= next(framing).clamp(max=_ENOUGH_VIEWS)
    in_three_views = best[2] > best[0] / 50
    is_wrong = in_three_views & (errors.square().mean(1).sqrt() > _WRONG_COLOUR * total)
    return unseen | is_wrong | (is_near & ~in_three_views)


def _isolated(gaussians: Gaussians, cameras: Tensor) -> Bool[Tensor, " gaussians"]:
    """Specks in the air: far from their neighbours for their size, and in the picture. A sky's Gaussians overlap."""
    points = gaussians.means.cpu()
    gaps = KDTree(points).query(points, [min(1 + _NEIGHBOURS, len(points))], eps=0.2)[0][:, 0]
    distances = KDTree(cameras.cpu()).query(points, eps=0.2)[0]
    is_isolated = (gaps > 5 * gaussians.scales.amax(1).cpu().numpy()) & (gaps > 0.03 * distances)
    return torch.from_numpy(is_isolated).to(gaussians.means.device)


def _sticking_out(gaussians: Gaussians, box: Box) -> Bool[Tensor, " gaussians"]:
    """Large Gaussians of the surroundings may be centred in the box. They would show as smudges around the subject."""
    axes, centre, size = (gaussians.means.new_tensor(values) for values in (box.axes, box.centre, box.size))
    rotations = normalized_quat_to_rotmat(torch.nn.functional.normalize(gaussians.quats, dim=1))
    deviations = (axes.T @ rotations * gaussians.scales[:, None]).norm(dim=-1)
    return (((gaussians.means - centre) @ axes).abs() + 2 * deviations > size / 2 + 0.03 * size.max()).any(1)


def _ground(gaussians: Gaussians, box: Box) -> Bool[Tensor, " gaussians"]:
    """What the subject stands on, except right under its base."""
    if box.ground is None:
        return torch.zeros_like(gaussians.opacities, dtype=torch.bool)
    points = gaussians.means.cpu() / max(box.size)
    heights = points[:, 2] - box.ground / max(box.size)
    base = points[(heights > _GROUND) & (heights < 0.15) & (gaussians.opacities.cpu() > 0.2)]
    is_ground = heights < _GROUND
    if len(base):
        # Under the base is where no direction reaches further than the base does, strays aside.
        angles = torch.arange(32) * math.tau / 32
        directions = torch.stack([angles.cos(), angles.sin()])
        reach = (base[:, :2] @ directions).quantile(0.995, dim=0)
        is_ground &= (points[:, :2] @ directions > reach).any(1)
    return is_ground.to(gaussians.means.device)


def _without_crumbs(gaussians: Gaussians, box: Box) -> Gaussians:
    """What little is left of the ground under the base would seem to hang in the air.

    It goes last: without the shadow behind it, a dark base would be taken for haze.
    """
    if box.ground is None or len(gaussians) < 100 * _NEIGHBOURS:
        return gaussians
    points, size = gaussians.means.cpu(), max(box.size)
    is_low = points[:, 2] < box.ground + _GROUND * size
    gaps = torch.from_numpy(KDTree(points).query(points[is_low], [2 * _NEIGHBOURS])[0][:, 0])
    is_low[is_low.clone()] = gaps > 3 * gaussians.scales.cpu()[is_low].amax(1).clamp(min=size / 100)
    on_ground = points[:, 2] < box.ground + _SHADOW * size
    if on_ground.float().mean() < _LITTLE_GROUND:
        is_low |= on_ground
    return gaussians[~is_low.to(gaussians.means.device)]


def _without_haze(gaussians: Gaussians, images: PosedImages) -> Gaussians:
    """Drops those that mostly show where the picture of the subject alone is translucent."""
    images = replace(images.sample(_HAZE_VIEWS), background=torch.zeros_like(images.background))
    for _ in range(2):
        # The gradient of a grey Gaussian's colour is the sum of the pixels' values, each by its blend weight.
        grey, sums = torch.zeros_like(gaussians.base_colours, requires_grad=True), torch.zeros_like(gaussians.means)
        for index in range(len(images)):
            drawn = images.draw(replace(gaussians.up_to_degree(0), base_colours=grey), index)
            sums += torch.autograd.grad(drawn.colour, grey, drawn.alpha.detach() ** grey.new_tensor([0, 1, 0]))[0]
        is_solid = sums[:, 1] >= _SOLID * sums[:, 0]
        if is_solid.float().mean() < 0.5:  # The subject itself is translucent.
            break
        gaussians = gaussians[is_solid]
    return gaussians


def _made_solid(gaussians: Gaussians, run: StoredRun, size: float) -> Gaussians:
    """A subject takes some of its colour from what is behind it. A brief refit to the whole scene gives that back."""
    cameras = run.training.sample(_FEWEST_VIEWS)

    @cache
    def cut_out(index: int) -> MaskedImage:
        alone, whole = (cameras.draw(shown, index, with_depth=True) for shown in (gaussians, run.gaussians))
        assert alone.depth is not None and whole.depth is not None
        pixels = torch.cat([whole.colour, ((alone.alpha - 0.3) / 0.4).clamp(0, 1)], dim=-1)
        is_hidden = (alone.alpha > 0.3) & (whole.depth < alone.depth - size / 10)
        return (255 * pixels).round().byte().cpu(), ~is_hidden[..., 0].cpu()

    refit = Refit(gaussians, Objective(run, replace(cameras, read=cut_out)))
    steps = min(_SOLIDIFYING_STEPS, run.steps // 10)
    for step in range(steps):
        refit.step(step / steps)
    return refit.gaussians
