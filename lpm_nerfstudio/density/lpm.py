"""A round of Localized Points Management (Yang et al., CVPR 2025). docs/method.md lists where it departs."""

from collections.abc import Callable
from dataclasses import InitVar, dataclass, field, replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from lpm_nerfstudio.density.config import LpmConfig
from lpm_nerfstudio.density.dome import Dome
from lpm_nerfstudio.density.free_space import floaters
from lpm_nerfstudio.density.operations import Offspring, spheres
from lpm_nerfstudio.density.population import Marked, Population, State, highest, indices
from lpm_nerfstudio.density.seeding import has_points, initial_gaussians, surface_gaussians
from lpm_nerfstudio.density.statistics import contributions, forget_contributions
from lpm_nerfstudio.hosts.host import Host, Rows
from lpm_nerfstudio.matching.dense import SurfacePoints, match_densely
from lpm_nerfstudio.matching.images import ImageReader
from lpm_nerfstudio.matching.instants import groups_to_match
from lpm_nerfstudio.matching.match import merged
from lpm_nerfstudio.matching.points import matched_points
from lpm_nerfstudio.views import Matches, Views
from lpm_nerfstudio.zones.anchors import Anchors
from lpm_nerfstudio.zones.error_maps import ErrorMaps, error_map, latest_of_each_view
from lpm_nerfstudio.zones.membership import Membership, locate
from lpm_nerfstudio.zones.zones import Zones, find_zones

_FEWEST_SEEDS = 200
_SEEDED_SHARE = 0.9  # of the budget; the rest is for growth
_MOST_REDUNDANT = 0.05  # of the Gaussians, in one round: two that hide each other both seem needless
_MOST_REPLACED = 0.1  # As many are pruned as are densified, and far more than this leaves holes.


@dataclass(frozen=True)
class RoundContext:
    """What LPM takes from the growth rule that holds it."""

    threshold: float
    densify: Callable[[Population, Marked], Offspring]
    room: int
    """How many more Gaussians the budget allows."""
    views_between_rounds: int
    """How many all the ranks draw."""
    views_so_far: int
    dome: Dome | None = None
    """Its Gaussians are not pruned, though the training views may show nothing of them."""


@dataclass(frozen=True)
class Round:
    """The zones of one round, and where it changed Gaussians."""

    zones: Zones
    densified: Float[Tensor, "densified 3"]
    inserted: Float[Tensor, "inserted 3"]
    reset: Float[Tensor, "reset 3"]
    pruned: Float[Tensor, "pruned 3"]

    @property
    def counts(self) -> dict[str, int]:
        return {name: len(values) for name, values in vars(self).items()}


@dataclass
class Lpm:
    """Give one to any growth rule. `views` are the training cameras."""

    views: Views
    matches: Matches
    config: LpmConfig = field(default_factory=LpmConfig)
    host: Host = field(default_factory=Host)
    photographs: InitVar[ImageReader | None] = None
    """Needed for dense matches."""
    is_paused: bool = False
    last_round: Round | None = None

    def __post_init__(self, photographs: ImageReader | None) -> None:
        self._surface: SurfacePoints | None = None
        if self.config.dense_views and photographs is not None and self.views.times is None:
            dense, self._surface = match_densely(self.views, photographs, self.matches, self.config.dense_views)
            self.matches = merged([self.matches, *dense])
        # Both read from the device, which a training step must not wait for.
        self._matched = set(torch.cat(groups_to_match(self.views.to("cpu"))).tolist())
        needs_anchors = self.config.anchor_weight or self.config.free_space_resets
        self._anchors = Anchors.of(self.matches, self.views) if needs_anchors else None

    def seed_gaussians(
        self, points: tuple[Tensor, Tensor] | None = None, sh_degree: int = 3, max_gaussians: int | None = None
    ) -> Rows | None:
        """Gaussians to start from, given the capture's own points and colours. None if the matches add nothing."""
        surface = self._surface if self._surface is not None and len(self._surface) >= _FEWEST_SEEDS else None
        if surface is not None:
            points = points if has_points(points) else matched_points(self.matches, self.views)
            return surface_gaussians(surface, points, sh_degree, max_gaussians and int(_SEEDED_SHARE * max_gaussians))
        if has_points(points) or (points := matched_points(self.matches, self.views)) is None:
            return None
        return initial_gaussians(*points, sh_degree, max_gaussians)

    def anchor_loss(self, view_id: int, depth: Tensor, alpha: Tensor) -> Float[Tensor, ""]:
        """Holds a view's rendered depth to its matches."""
        if self._anchors is None:
            return depth.new_zeros(())
        return self.config.anchor_weight * self._anchors.loss(view_id, depth, alpha)

    def reset_free_space(self, population: Population) -> None:
        """Fades floaters. What many views need soon earns its opacity back, and what few need does not."""
        if self._anchors is not None and self.config.reset and not self.is_paused and self.views.times is None:
            population.fade(floaters(population, self._anchors, self.views), self.config.reset_opacity)

    def observe(self, state: State, steps_to_round: int, view_id: int, *picture: Any) -> None:
        """Keeps a view's error map if the next round will want it."""
        if self._is_wanted(view_id, steps_to_round):
            latest = error_map(view_id, *picture, **self.config.error_limits)
            state["error_maps"] = latest_of_each_view([*state["error_maps"], latest], self.config.views_per_round)

    def run_round(self, population: Population, rule: RoundContext) -> None:
        """Finds the zones of the errors seen since the last round, and repairs them."""
        state = population.state
        maps, state["error_maps"] = state["error_maps"], []
        if maps and not self.is_paused:
            zones = find_zones(ErrorMaps.stack(maps), self.matches, self.views)
            # Until every view has been drawn, nobody knows which Gaussians are needed.
            config = self.config if rule.views_so_far >= len(self.views) else replace(self.config, prune=False)
            self.last_round = repair(population, zones, config, rule, self.host)
            state["last_round"] = self.last_round.counts
            forget_contributions(state, passes=rule.views_between_rounds / len(self.views))

    def _is_wanted(self, view_id: int, steps_to_round: int) -> bool:
        """Only some views of a long recording are matched, so a round has to look further back for them."""
        steps_wanted = self.config.views_per_round * len(self.views) / len(self._matched)
        return view_id in self._matched and steps_to_round < steps_wanted


def repair(population: Population, zones: Zones, config: LpmConfig, rule: RoundContext, host: Host) -> Round:
    """Applies the paper's four operations in the zones."""
    means = population.params["means"]
    members = locate(partial(host.positions, population.params), population.widths, zones, config.reset_margin)
    faded = occluders(members, config) & config.reset
    grown = growing(population, members, config, rule) & config.densify
    empty = indices((members.populations == 0) & config.insert)
    protected = grown if rule.dome is None else grown | rule.dome.contains(means)
    pruned = least_needed(population, ~protected & config.prune, int(grown.sum()) + len(empty), config.redundant_share)
    room = rule.room + int(pruned.sum())
    empty = empty[:room]
    grown = highest(population.gradients, grown, room - len(empty))

    done = Round(zones, means[grown], zones.surfaces.centres[empty], means[faded], means[pruned])
    children = rule.densify(population, grown)
    inserted = spheres(population, done.inserted, zones.surfaces.radii[empty], zones.colours[empty])
    inserted = host.appearing_at(inserted, None if zones.times is None else zones.times[empty])
    population.fade(faded, config.reset_opacity)
    population.replace(children.replaced | pruned, [*children.rows, inserted], children.parents)
    return done


def occluders(members: Membership, config: LpmConfig) -> Marked:
    """Gaussians that several views find in front of a zone, and none finds in one."""
    return (members.occlusions >= config.reset_views) & ~members.inside


def growing(population: Population, members: Membership, config: LpmConfig, rule: RoundContext) -> Marked:
    """Gaussians in a zone that pass the lowered threshold."""
    passing = (members.inside | config.everywhere) & (population.gradients > config.threshold_factor * rule.threshold)
    share = min(config.most_densified, _MOST_REPLACED if config.prune else 1)
    return highest(population.gradients, passing, int(share * len(population)))


def least_needed(population: Population, among: Marked, count: int, redundant_share: float) -> Marked:
    """At least `count` Gaussians that add least to the pictures, from the whole scene.

    Taken only from the zones, or only from outside them, they would leave holes.
    """
    worth = contributions(population.state)
    redundant = int((among & (worth < redundant_share * worth.median())).sum())
    return highest(-worth, among, max(count, min(redundant, int(_MOST_REDUNDANT * len(population)))))
