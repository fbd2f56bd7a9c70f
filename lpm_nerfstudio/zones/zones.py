"""From regions of error to the zones of a round."""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lpm_nerfstudio.views import Matches, Views
from lpm_nerfstudio.zones.balls import Balls, per_group
from lpm_nerfstudio.zones.clearance import clearances
from lpm_nerfstudio.zones.cones import cast_cones, intersection_spheres
from lpm_nerfstudio.zones.error_maps import ErrorMaps
from lpm_nerfstudio.zones.regions import find_counterparts, find_regions, match_ends_in


@dataclass(frozen=True)
class ViewCircles:
    """For each zone, a training view and the circle there that its cone passes through."""

    view_ids: Int[Tensor, " zones"]
    circles: Balls


@dataclass(frozen=True)
class Zones:
    """Places in the world that render wrongly: at most one for each region of error."""

    spheres: Balls
    surfaces: Balls
    """The region itself, at the depth of its matches. The cones' intersection is long, so its centre can be far off."""
    colours: Float[Tensor, "zones 3"]
    """What the photograph shows in the region."""
    areas: Int[Tensor, " zones"]
    """In patches."""
    errors: Float[Tensor, " zones"]
    """The mean in the region, as a share of its image's mean brightness."""
    sights: tuple[ViewCircles, ViewCircles]
    """The region in the view where it was found, and its counterpart."""
    times: Float[Tensor, " zones"] | None
    """That of the view where each was found, if views have times."""
    views: Views
    labels: Int[Tensor, "maps grid grid"]
    """For each of `views` and each of its patches, the zone that it led to, or -1."""
    clearances: Float[Tensor, "maps levels grid grid"]
    """The depth of the nearest match within 1, 2, 4… patches of each patch. Space in front of it is empty."""

    def __len__(self) -> int:
        return len(self.areas)


def find_zones(errors: ErrorMaps, matches: Matches, training_views: Views) -> Zones:
    """Traces each region of error into space, through the neighbouring view that shares the most matches with it."""
    regions = find_regions(errors)
    ends = match_ends_in(errors, matches, training_views)
    counterparts = find_counterparts(regions, ends)
    own = cast_cones(errors.views[regions.maps[counterparts.regions]], regions.circles[counterparts.regions])
    spheres, found = intersection_spheres(own, cast_cones(training_views[counterparts.view_ids], counterparts.circles))

    chosen = _best_of_each(counterparts.regions, counterparts.support * found, len(regions.maps))
    zone_regions, spheres = counterparts.regions[chosen], spheres[chosen]
    zone_of_region = regions.maps.new_full((len(regions.maps) + 1,), -1)  # the spare entry is for label -1
    zone_of_region[zone_regions] = torch.arange(len(chosen), device=chosen.device)
    circles, depths = regions.circles[zone_regions], counterparts.depths[chosen]
    distances = depths * (1 + circles.centres.square().sum(-1)).sqrt()
    surfaces = Balls(own.apexes[chosen] + own.axes[chosen] * distances[:, None], circles.radii * depths)
    colours, areas, magnitudes = (each[zone_regions] for each in (regions.colours, regions.areas, regions.errors))
    labels = zone_of_region[regions.labels]
    sights = (
        ViewCircles(errors.view_ids[regions.maps[zone_regions]], circles),
        ViewCircles(counterparts.view_ids[chosen], counterparts.circles[chosen]),
    )
    clear = clearances(labels >= 0, ends)
    views = replace(errors.views, times=training_views[errors.view_ids].times)
    times = None if views.times is None else views.times[regions.maps[zone_regions]]
    return Zones(spheres, surfaces, colours, areas, magnitudes, sights, times, views, labels, clear)


def _best_of_each(groups: Tensor, scores: Tensor, count: int) -> Tensor:
    """The index of the highest score in each group that has a positive one."""
    best = per_group(scores << 32 | torch.arange(len(scores), device=scores.device), groups, count, "amax")
    return best[best >> 32 > 0] & 0xFFFFFFFF
