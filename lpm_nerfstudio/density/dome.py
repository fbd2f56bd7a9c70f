"""The sky, as ordinary Gaussians on a distant dome. They are trained, counted and exported with the rest."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Bool, Float
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn import functional

from lpm_nerfstudio.density.operations import colour_features, facing
from lpm_nerfstudio.hosts.host import Params, Rows
from lpm_nerfstudio.photographs.passers_by import kept_pixels
from lpm_nerfstudio.photographs.sky import Sky
from lpm_nerfstudio.render.types import FAR_PLANE, Gaussians, Rendering
from lpm_nerfstudio.views import Views

_NO_SPHERE = (0, 0, 0, 2 * FAR_PLANE)
_DISTANCE = 30  # times the spread of the cameras, so that the sky shifts by two degrees at most
_MOST_GAUSSIANS, _SHARE_OF_BUDGET = 1500, 0.1
_LOWEST = -0.15  # the sine of the rim's elevation
_SIZE, _THICKNESS, _OPACITY = 0.7, 0.01, 0.95
_SAMPLES, _SEEN_COLOURS, _UNSEEN_COLOURS = 50_000, 16, 400
_CLEARING_WEIGHT, _SKYLINE = 0.2, 2  # the second in the sky's pixels
_SEEN, _UNSEEN = 1.1, 1.3  # distances, in radii. What was not seen lies behind, where it spoils nothing.


class Dome(torch.nn.Module):
    """Without it, whatever is near the skyline swells into a haze of the sky's colour.

    Half of the steps leave it out. Those make walls opaque, since no sky shows through them, and clear the air.
    """

    sphere: Float[Tensor, "4"]
    """The centre, and the radius beyond which all is sky."""

    def __init__(self, is_on: bool) -> None:
        super().__init__()
        sphere = torch.tensor(_NO_SPHERE)
        if is_on:
            self.sphere = torch.nn.Parameter(sphere, requires_grad=False)
        else:
            self.register_buffer("sphere", sphere, persistent=False)
        self.exists = False
        self._unseen: Rows = {}

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self.exists = bool(self.radius < FAR_PLANE)

    def state_of_none(self, prefix: str) -> dict[str, Tensor]:
        """For a checkpoint that lacks it: Gaussians that were trained without a dome go on without one."""
        return {name: torch.tensor(_NO_SPHERE) for name in self.state_dict(prefix=prefix)}

    @torch.no_grad()
    def build(self, sky: Sky, views: Views, scene_depth: float, budget: int, sh_degree: int) -> Rows:
        """The dome's first Gaussians. Where no view saw the sky, it is like the nearest that one did."""
        centre = views.centres.mean(0).cpu()
        radius = _DISTANCE * max(float((views.centres.cpu() - centre).norm(dim=-1).max()), scene_depth)
        self.sphere.copy_(functional.pad(centre, (0, 1), value=radius))
        self.exists = True
        pixels = sky.pixels.to(views.sizes.device)
        self._band = _dilated(pixels, _SKYLINE)
        self._inside = pixels

        directions = _spiral(max(1, min(_MOST_GAUSSIANS, int(_SHARE_OF_BUDGET * budget))))
        spacing, every = math.sqrt(2 * math.pi * (1 - _LOWEST) / len(directions)), len(sky.colours) // _SAMPLES + 1
        ranks = range(1, min(_UNSEEN_COLOURS, len(sky.colours[::every])) + 1)
        gaps, nearest = map(torch.from_numpy, KDTree(sky.directions[::every]).query(directions, k=list(ranks)))
        samples, is_seen = sky.colours[::every][nearest], gaps[:, :1] < spacing / 2
        colours = samples[:, :_SEEN_COLOURS].mean(1).where(is_seen, samples.mean(1))
        distances = radius * torch.where(is_seen, _SEEN, _UNSEEN)
        rows = {
            "means": centre + distances * directions,
            "scales": (distances * spacing * torch.tensor([_SIZE, _SIZE, _THICKNESS])).log(),
            "quats": facing(directions),
            "features_dc": colour_features(colours, sh_degree > 0),
            "features_rest": torch.zeros(len(directions), (sh_degree + 1) ** 2 - 1, 3),
            "opacities": torch.full((len(directions), 1), _OPACITY).logit(),
        }
        rows = {name: values.to(views.sizes.device) for name, values in rows.items()}
        self._unseen = {name: values[~is_seen[:, 0]] for name, values in rows.items()}
        return rows

    @property
    def radius(self) -> Float[Tensor, ""]:
        return self.sphere[3]

    @property
    def is_trained(self) -> bool:
        """Whether it was built for these photographs, and not only loaded."""
        return self.exists and bool(self._unseen)

    def contains(self, means: Float[Tensor, "gaussians 3"], radii: float = 1.0) -> Bool[Tensor, " gaussians"]:
        return (means.detach() - self.sphere[:3]).norm(dim=-1) > radii * self.radius

    def is_unseen(self, means: Float[Tensor, "gaussians 3"]) -> Bool[Tensor, " gaussians"]:
        return self.contains(means, (_SEEN + _UNSEEN) / 2)

    def left_out_of(self, gaussians: Gaussians) -> Gaussians:
        if not self.exists:
            return gaussians
        return replace(gaussians, opacities=gaussians.opacities.masked_fill(self.contains(gaussians.means), 0))

    def in_layers(self, gaussians: Gaussians, draw: Callable[..., Rendering], background: Tensor) -> Rendering:
        """The same picture, with the depth of the scene alone: a hundredth of the sky's would double it."""
        if not (is_sky := self.contains(gaussians.means)).any():
            return draw(gaussians)
        scene = draw(self.left_out_of(gaussians), background=torch.zeros_like(background))
        sky = draw(gaussians[is_sky], background=background, with_depth=False)
        assert scene.depth is not None
        return replace(
            scene,
            colour=scene.colour.addcmul(1 - scene.alpha, sky.colour).clamp(0, 1),
            alpha=scene.alpha.addcmul(1 - scene.alpha, sky.alpha),
            depth=scene.depth.where(scene.alpha >= (1 - scene.alpha) * sky.alpha, self.radius),
        )

    def below_skyline(self, view: int, height: int, width: int) -> Float[Tensor, "height width 1"]:
        """The pixels that can be compared without the dome."""
        return kept_pixels(self._band[view], height, width)

    def haze(self, view: int, alpha: Float[Tensor, "height width 1"]) -> Float[Tensor, ""]:
        """A loss on what covers the sky in a rendering without the dome."""
        return _CLEARING_WEIGHT * (alpha * kept_pixels(~self._inside[view], *alpha.shape[:2])).mean()

    @torch.no_grad()
    def restore_unseen(self, params: Params) -> None:
        """These show only through walls, from which they would learn the walls' colours, or fade."""
        if self.is_trained and len(self._unseen["means"]):
            chosen = self.is_unseen(params["means"]).nonzero()[:, 0]
            nearest = torch.cdist(params["means"][chosen], self._unseen["means"]).argmin(1)
            for name in self._unseen.keys() - {"means"}:
                params[name][chosen] = self._unseen[name][nearest]


def _spiral(count: int) -> Float[Tensor, "count 3"]:
    """Directions spread evenly from the rim to the zenith, by the golden angle."""
    numbers = torch.arange(count) + 0.5
    heights = _LOWEST + (1 - _LOWEST) * numbers / count
    around = torch.polar((1 - heights.square()).sqrt(), numbers * math.pi * (3 - math.sqrt(5)))
    return torch.stack([around.real, around.imag, heights], dim=-1)


def _dilated(pixels: Bool[Tensor, "views side side"], reach: int) -> Tensor:
    return functional.max_pool2d(pixels.float(), 2 * reach + 1, 1, reach) > 0
