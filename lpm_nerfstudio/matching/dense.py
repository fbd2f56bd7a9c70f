"""The scene's surface, from the depth maps of some views that are checked against each other."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache

import torch
from jaxtyping import Bool, Float, Int
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn import functional

from lpm_nerfstudio.matching.geometry import LEAST_PARALLAX, triangulated_depths
from lpm_nerfstudio.matching.images import ImageReader
from lpm_nerfstudio.matching.planes import with_planes
from lpm_nerfstudio.matching.stereo import DepthMap, Thumbnail, blurred, depth_map, pixel_rays, thumbnail
from lpm_nerfstudio.render.threads import most_threads
from lpm_nerfstudio.views import Matches, Views

_NEIGHBOURS = 4
_WITNESSES = 10  # other depth maps that each is checked against
_LEAST_SPACING = 2**0.5 * LEAST_PARALLAX  # between places, in depths: both ends of a line of sight move
_MATCHES_READ = 100  # of each view, on average, for its neighbours and its range of depth
_MATCH_STRIDE = 4  # pixels of a depth map
_SEED_DENSITY, _BLANK_SHARE, _USUAL_CONTRAST = 0.1, 0.15, 0.015
_SMALLEST_SIDE = 16


@dataclass(frozen=True)
class SurfacePoints:
    """Closer together where the photographs have more detail."""

    positions: Float[Tensor, "points 3"]
    normals: Float[Tensor, "points 3"]
    colours: Float[Tensor, "points 3"]
    spacings: Float[Tensor, " points"]

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: Tensor) -> "SurfacePoints":
        return SurfacePoints(*(values[index] for values in vars(self).values()))


def match_densely(
    views: Views, photographs: ImageReader, sparse: Matches, most_views: int
) -> tuple[list[Matches], SurfacePoints | None]:
    """The matches of each of up to `most_views` views, spread over the capture, and the surface that they show."""
    if not len(sparse) or int(views.sizes.min()) < _SMALLEST_SIDE:
        return [], None
    every = max(1, len(sparse) // (_MATCHES_READ * len(views)))
    pairs, points = sparse.views[::every], sparse.points[::every]
    by_view, counts = pairs.flatten().argsort(stable=True), pairs.flatten().bincount(minlength=len(views)).tolist()
    others = pairs.flip(1).flatten()[by_view].split(counts)
    nearness = (1 / triangulated_depths(views[pairs], points)).flatten()[by_view].split(counts)

    matched = [view for view, count in enumerate(counts) if count > 2]
    if len(matched) < 2:
        return [], None
    typical = torch.stack([nearness[view].median() for view in matched])
    centres, directions = views.centres[matched], views.rotations[matched, 2]
    places = torch.cat([centres, centres + 2 * directions / typical[:, None]], dim=-1).cpu()
    chosen = _spread_out(places, typical.cpu(), most_views)

    @lru_cache(64)
    def small(view: int) -> Thumbnail:
        return thumbnail(views[view], *photographs(view))

    def map_of(view: int) -> DepthMap:
        neighbours, shared = others[view].unique(return_counts=True)
        best = neighbours[shared.argsort(descending=True, stable=True)[:_NEIGHBOURS]].tolist()
        nearest = torch.maximum(2 * nearness[view].median(), 1.3 * nearness[view].quantile(0.98))
        return with_planes(depth_map(small(view), [small(other) for other in best], float(nearest)))

    view_ids = [matched[index] for index in chosen]
    with ThreadPoolExecutor(most_threads() if typical.is_cpu else 1) as pool:
        maps = dict(zip(view_ids, pool.map(map_of, view_ids), strict=True))
    _, nearest = KDTree(places[chosen]).query(places[chosen], k=list(range(2, min(_WITNESSES + 1, len(chosen)) + 1)))
    parts = [_checked(view, maps, [view_ids[i] for i in row]) for view, row in zip(view_ids, nearest, strict=True)]
    surface = SurfacePoints(*map(torch.cat, zip(*(vars(part).values() for _, part in parts), strict=True)))
    return [matches for matches, _ in parts], _without_duplicates(surface)


def _spread_out(places: Float[Tensor, "views 6"], nearness: Float[Tensor, " views"], count: int) -> list[int]:
    """Farthest-point sampling. The result is in the capture's order, in which neighbours come together.

    It stops short of views that are all but the same, or each map's witnesses would have no parallax to confirm it.
    """
    chosen, distances = set(), torch.full((len(places),), torch.inf)
    for number in range(min(max(count, 2), len(places))):
        if number > _WITNESSES and (distances * nearness).max() < _LEAST_SPACING:
            break
        chosen.add(index := int(distances.argmax()))
        distances = distances.minimum((places - places[index]).norm(dim=-1))
        distances[index] = -1
    return sorted(chosen)


def _checked(view_id: int, maps: dict[int, DepthMap], witnesses: list[int]) -> tuple[Matches, SurfacePoints]:
    """A match needs a second depth map that agrees. A seed needs only that others do not see through it."""
    own = maps[view_id]
    view, (height, width) = own.photograph.view, own.nearness.shape
    rows, columns = torch.meshgrid(*(torch.arange(n, device=view.sizes.device) for n in (height, width)), indexing="ij")
    grey = own.photograph.colours.mean(0)
    density = (_SEED_DENSITY * (_BLANK_SHARE + blurred((grey - blurred(grey, 1)).abs(), 1) / _USUAL_CONTRAST)).clamp(
        max=1
    )
    is_seed = (0.7548777 * columns + 0.5698403 * rows) % 1 < density  # the R2 sequence, which spreads points evenly
    is_match = (rows % _MATCH_STRIDE == 1) & (columns % _MATCH_STRIDE == 1)
    chosen = ((is_seed | is_match) & own.consistent & (own.nearness > own.tolerance)).nonzero(as_tuple=True)

    depths, plane = 1 / own.nearness[chosen], view.to_plane(torch.stack(chosen[::-1], dim=-1) + 0.5)
    positions = view.centres + pixel_rays(view, height, width).permute(1, 2, 0)[chosen] * depths[:, None]
    for_it, against = torch.zeros_like(depths), torch.zeros_like(depths)
    partners, partner_points = torch.full_like(chosen[0], -1), torch.zeros_like(plane)
    for witness in reversed(witnesses):  # so that the nearest one that agrees is kept
        agrees, sees_through, points = _verdict(maps[witness], positions)
        for_it, against = for_it + agrees, against + sees_through
        parallax = functional.cosine_similarity(
            positions - view.centres, positions - maps[witness].photograph.view.centres
        )
        agrees &= parallax.acos() > 2 * LEAST_PARALLAX
        partners, partner_points = partners.masked_fill(agrees, witness), points.where(agrees[:, None], partner_points)
    sound = (2 * against <= for_it) & ((for_it > 0) | own.certain[chosen])

    kept = sound & (is_match & own.certain)[chosen] & (partners >= 0)
    pairs, order = torch.stack([torch.full_like(partners, view_id), partners], dim=-1)[kept].sort(-1)
    ends = torch.stack([plane, partner_points], dim=1)[kept].gather(1, order[..., None].expand(-1, 2, 2))
    spacings = depths / view.focal_lengths.mean() / density[chosen].sqrt()
    surface = SurfacePoints(
        positions, _normals(own, chosen, plane), own.photograph.colours.permute(1, 2, 0)[chosen], spacings
    )
    return Matches(pairs, ends), surface[sound & is_seed[chosen]]


def _verdict(
    witness: DepthMap, positions: Float[Tensor, "points 3"]
) -> tuple[Bool[Tensor, " points"], Bool[Tensor, " points"], Float[Tensor, "points 2"]]:
    """Whether the map has a surface at each point, whether it sees one beyond it, and where on its image plane."""
    view = witness.photograph.view
    local = torch.addmm(view.world_to_camera[:3, 3], positions, view.rotations.T)
    nearness = 1 / local[:, 2]
    points = local[:, :2] * nearness[:, None]
    pixels = view.to_pixels(points)
    in_frame = (nearness > 0) & ((pixels >= 0) & (pixels < view.sizes)).all(-1)
    x, y = pixels.where(in_frame[:, None], 0).long().T
    in_front = (nearness - witness.nearness[y, x]) / (witness.tolerance / 2 + 0.02 * nearness)
    known = in_frame & witness.consistent[y, x]
    return known & (in_front.abs() < 1), known & witness.certain[y, x] & (in_front > 2), points


def _normals(own: DepthMap, chosen: tuple[Int[Tensor, " points"], ...], plane: Tensor) -> Float[Tensor, "points 3"]:
    """On a plane, nearness is a·(x/z, y/z, 1) with a along the normal. So a follows from it and its two slopes."""
    view, nearness = own.photograph.view, blurred(own.nearness, 2)
    slopes = torch.stack(torch.gradient(nearness)[::-1], dim=-1)[chosen] * view.focal_lengths
    along = nearness[chosen] - (slopes * plane).sum(-1)
    return functional.normalize(torch.cat([slopes, along[:, None]], dim=-1) @ view.rotations, dim=-1)


def _without_duplicates(surface: SurfacePoints) -> SurfacePoints:
    """Keeps one point in each cell of a grid as fine as its spacing, however many views see the place."""
    levels = (1.5 * surface.spacings).log2().round()
    x, y, z = (surface.positions / levels.exp2()[:, None]).floor().long().T
    keys, order = (((levels.long() * 1_000_003 + x) * 998_244_353 + y) * 1_000_033 + z).sort(stable=True)
    return surface[order[keys.diff(prepend=keys[:1] - 1) != 0]]
