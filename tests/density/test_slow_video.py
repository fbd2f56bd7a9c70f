"""Dense matches between the frames of a camera that hardly moves from one to the next."""

import torch
from wall import blobs, cameras, draw, matches_of, wall_points

from lpm_nerfstudio.matching.dense import match_densely
from lpm_nerfstudio.matching.match import merged
from lpm_nerfstudio.views import Matches


def test_every_depth_map_of_a_slow_video_gives_matches():
    """The ten frames nearest to each lie within two degrees of it, which is too near to confirm a depth."""
    torch.manual_seed(0)
    views, points = cameras((10 + torch.arange(50) / 3).tolist()), wall_points(60)
    wall = blobs(points, [0.03, 0.03, 0.003], torch.rand(len(points), 3))
    parts = [torch.arange(start, 50, 6) for start in range(6)]
    sparse = [matches_of(views[part], wall_points(15)) for part in parts]
    sparse = merged([Matches(part[each.views], each.points) for part, each in zip(parts, sparse, strict=True)])
    matches, _ = match_densely(views, lambda view: ((255 * draw(wall, views[view]).colour).byte(), None), sparse, 50)
    assert len(matches) > 10 and min(map(len, matches)) > 100
