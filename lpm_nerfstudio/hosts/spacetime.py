"""SpaceTimeGS (Li et al., CVPR 2024): Gaussians that come, move, turn and go."""

import math
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from lpm_nerfstudio.hosts.host import Host, Params, Rows
from lpm_nerfstudio.matching.points import sighting_times
from lpm_nerfstudio.render.motion import advance
from lpm_nerfstudio.render.types import Gaussians, Rendering
from lpm_nerfstudio.views import Matches, Views

# Durations are shares of the capture's length.
_UNSEEN_DURATION, _SEEN_DURATION, _INSERTED_DURATION, _LONGEST_DURATION = 0.5, 0.3, 0.15, 10.0
_SHORTEST_DURATION = 0.7  # of the interval between instants; shorter ones would flicker between them
_PRESENT = 0.1  # of its full opacity
_FAINTEST_DRAWN = 1 / 255
_LEAST_LOG_PRESENCE = -30.0  # Many processors are very slow on subnormal numbers.


class SpacetimeHost(Host):
    """A Gaussian has the six usual parameters at its own time, and four more.

    They are that time in `times`, the log of how long it lasts in `durations`, and the coefficients of `advance` in
    `motions` and `spins`. Without a time it is drawn at the capture's first instant.
    """

    moves = True

    def with_own_parameters(self, rows: Rows) -> Rows:
        count = len(rows["means"])
        durations = torch.full((count, 1), math.log(_UNSEEN_DURATION))
        at_rest = {"motions": torch.zeros(count, 9), "spins": torch.zeros(count, 4)}
        return rows | at_rest | {"times": torch.rand(count, 1), "durations": durations}

    def from_checkpoint(self, rows: Rows) -> Rows:
        """Splatfacto's Gaussians are there throughout."""
        if "times" in rows:
            return rows
        rows = {name: values.to(rows["means"].device) for name, values in self.with_own_parameters(rows).items()}
        return rows | {"durations": torch.full_like(rows["durations"], math.log(_LONGEST_DURATION))}

    def shapes(self, params: Params, time: Tensor | None = None) -> Rows:
        shapes, ages = super().shapes(params), _ages(params, time)
        means, quats = advance(shapes["means"], shapes["quats"], params["motions"], params["spins"], ages)
        opacities = shapes["opacities"] * _presence(params, ages).squeeze(-1)
        return shapes | {"means": means, "quats": quats, "opacities": opacities}

    def draw(self, gaussians: Gaussians, *camera: Any, **options: Any) -> Rendering:
        """An absent Gaussian gets no radius, or its gradient would be averaged over views that do not show it."""
        rendering = super().draw(gaussians, *camera, **options)
        rendering.info["radii"] = rendering.info["radii"] * (gaussians.opacities >= _FAINTEST_DRAWN)
        return rendering

    def positions(self, params: Params, time: Tensor | None) -> Float[Tensor, "gaussians 3"]:
        """NaN for those that are absent."""
        return self.shapes(params, time)["means"].where(_presence(params, _ages(params, time)) > _PRESENT, torch.nan)

    def appearing_at(self, rows: Rows, times: Tensor | None) -> Rows:
        assert times is not None
        durations = torch.full_like(rows["durations"], math.log(_INSERTED_DURATION))
        return rows | {"times": times[:, None], "durations": durations}

    def use_views(self, views: Views, depth: float = math.inf) -> None:
        super().use_views(views)
        assert views.times is not None
        self._interval = float(views.times.unique().diff().median())

    @torch.no_grad()
    def use_matches(self, params: Params, matches: Matches) -> None:
        """Makes the seeds that have matches last over the times at which they were seen, and well beyond."""
        if len(matches):
            seen, first, last = sighting_times(params["means"].detach(), matches, self.views)
            params["times"][seen, 0] = (first + last) / 2
            params["durations"][seen, 0] = (_SEEN_DURATION + 2 * (last - first)).log()

    def on_step_end(self, params: Params, step: int) -> None:
        """Keeps each Gaussian's own time within the capture, so that it is culled by an opacity that it has."""
        params["times"].clamp_(0, 1)
        params["durations"].clamp_(math.log(_SHORTEST_DURATION * self._interval), math.log(_LONGEST_DURATION))


def _ages(params: Params, time: Tensor | None) -> Float[Tensor, "gaussians 1"]:
    return (0 if time is None else time) - params["times"]


def _presence(params: Params, ages: Tensor) -> Float[Tensor, "gaussians 1"]:
    """exp(-(age / duration)²)."""
    relative = ages / params["durations"].exp()
    return (relative * -relative).clamp(min=_LEAST_LOG_PRESENCE).exp()
