"""From training views and their photographs to verified matches."""

from collections.abc import Callable, Iterator

import torch
from jaxtyping import Float, Int
from rich.progress import track
from torch import Tensor

from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.matching.config import MatcherName, MatchingConfig
from lpm_nerfstudio.matching.depths import scene_depths
from lpm_nerfstudio.matching.geometry import confirmed
from lpm_nerfstudio.matching.images import ImageReader
from lpm_nerfstudio.matching.instants import groups_to_match
from lpm_nerfstudio.matching.matcher import Matcher, pair_matcher
from lpm_nerfstudio.matching.neighbours import neighbour_pairs
from lpm_nerfstudio.matching.stored import stored_matches
from lpm_nerfstudio.matching.tracks import TrackMatcher
from lpm_nerfstudio.views import Matches, Tracks, Views


def choose_matcher(config: MatchingConfig, *, has_tracks: bool) -> tuple[MatcherName, str]:
    """The matcher to use, and a clause that tells the user why. Raises `UserError` if the settings cannot be met."""
    if config.neighbours < 1:
        raise UserError(f"Matching needs at least 1 neighbour for each view, not {config.neighbours}. Usual is 3.")
    if config.matcher == "tracks" and not has_tracks:
        raise UserError("The matcher 'tracks' needs a COLMAP model with observations. Choose auto, sift or lightglue.")
    if config.matcher == "lightglue":
        _matcher_of_images("lightglue", "cpu")
    if config.matcher != "auto":
        return config.matcher, "the run's settings name it"
    return ("tracks", "the capture has them") if has_tracks else ("sift", "the capture has no COLMAP tracks")


def match_views(
    views: Views,
    photograph: ImageReader,
    config: MatchingConfig,
    *,
    tracks: Tracks | None,
    seed_points: Float[Tensor, "points 3"] | None,
    device: torch.device | str,
    part: tuple[int, int] = (0, 1),
    complete: Callable[[Matches], Matches] = lambda own: own,
) -> Matches:
    """Matches each view with its neighbours. The result is on the CPU, sorted by pair, and may be empty.

    `photograph` may be asked for a view more than once. `tracks` number the views as `views` does. `part` (i, n)
    matches only the ith of n runs of the pairs, and `complete` then adds the other parts.
    """
    name, _ = choose_matcher(config, has_tracks=tracks is not None)
    views = views.to("cpu")
    seed_points = None if seed_points is None else seed_points.detach().to(views.world_to_camera)

    def match_with(matcher: Matcher) -> Matches:
        return _match_neighbours(matcher, views, photograph, seed_points, config.neighbours, part)

    if len(views) < 2:
        return joined({})
    if name == "tracks" and tracks is not None:
        # Quicker than hashing the photographs, so not cached.
        return complete(match_with(TrackMatcher(tracks, views)))
    inputs = _inputs(views, photograph, seed_points)
    settings = f"{name} {config.neighbours} {part}"
    matches = complete(stored_matches(settings, inputs, lambda: match_with(_matcher_of_images(name, device))))
    return confirmed(matches, views) if views.times is None else matches  # What moves is at no one depth.


def _matcher_of_images(name: MatcherName, device: torch.device | str) -> Matcher:
    # Each library takes a while to import, and a run needs one at most.
    if name == "lightglue":
        from lpm_nerfstudio.matching.lightglue import LightGlueMatcher

        return LightGlueMatcher(device)
    from lpm_nerfstudio.matching.sift import SiftMatcher

    return SiftMatcher()


def _inputs(views: Views, photograph: ImageReader, seed_points: Tensor | None) -> Iterator[Tensor | None]:
    yield from (views.world_to_camera, views.intrinsics, views.sizes, seed_points)
    if views.times is not None:
        yield views.times
    for view in torch.cat(groups_to_match(views)).tolist():
        yield from photograph(view)


def _match_neighbours(
    matcher: Matcher,
    views: Views,
    photograph: ImageReader,
    seed_points: Tensor | None,
    neighbours: int,
    part: tuple[int, int],
) -> Matches:
    match_pair = pair_matcher(matcher, views, photograph)

    def depths(group: Int[Tensor, " group"]) -> Float[Tensor, " group"]:
        return scene_depths(views[group], seed_points, lambda *pair: match_pair(*group[list(pair)].tolist()))

    pairs = pairs_to_match(views, depths, neighbours)
    first_pair, end = (len(pairs) * index // part[1] for index in (part[0], part[0] + 1))
    progress = track(pairs[first_pair:end], description="Matching views")
    return joined({(first, second): match_pair(first, second) for first, second in progress})


def pairs_to_match(views: Views, depths: Callable[[Tensor], Tensor], neighbours: int) -> list[list[int]]:
    """`depths` gives the scene's depth from some of the views. It is asked once for cameras that stand still."""
    pairs, poses, within = [], torch.empty(0), torch.empty(0)
    for group in groups_to_match(views):
        if not (len(within) and views.world_to_camera[group].equal(poses)):
            poses, within = views.world_to_camera[group], neighbour_pairs(views[group], depths(group), neighbours)
        pairs += group[within].tolist()
    return pairs


def joined(points_by_pair: dict[tuple[int, int], Float[Tensor, "matches 2 2"]]) -> Matches:
    views, points = [torch.empty(0, 2, dtype=torch.long)], [torch.empty(0, 2, 2)]
    for pair in sorted(points_by_pair):
        points.append(points_by_pair[pair])
        views.append(torch.tensor(pair).expand(len(points[-1]), 2))
    return Matches(torch.cat(views), torch.cat(points))


def merged(parts: list[Matches]) -> Matches:
    views, points = torch.cat([part.views for part in parts]), torch.cat([part.points for part in parts])
    order = (views[:, 0] << 32 | views[:, 1]).argsort(stable=True)
    return Matches(views[order], points[order])
