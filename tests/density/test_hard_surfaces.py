"""Zones from real matches, on a blank wall and a floor of identical tiles."""

import numpy as np
import pytest
import torch
from PIL import Image

from lpm_nerfstudio.matching.config import MatchingConfig
from lpm_nerfstudio.matching.match import match_views
from lpm_nerfstudio.views import Views
from lpm_nerfstudio.zones.error_maps import ErrorMaps, error_map
from lpm_nerfstudio.zones.zones import find_zones
from reference import room

VIEWS, WIDTH, HEIGHT = 16, 320, 240


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    """Every patch of four views is wrong. Gives the zones, and the part of the room that each patch shows."""
    folder = room.write_room(tmp_path_factory.mktemp("room"), views=VIEWS, width=WIDTH, height=HEIGHT)
    images = [torch.tensor(np.array(Image.open(path))) for path in sorted(folder.glob("*.png"))]
    poses = [room.pose_of(view, VIEWS) for view in range(VIEWS)]
    intrinsics = torch.tensor([[0.9 * WIDTH, 0, WIDTH / 2], [0, 0.9 * WIDTH, HEIGHT / 2], [0, 0, 1]])
    sizes = torch.tensor([WIDTH, HEIGHT]).expand(VIEWS, 2)
    views = Views(torch.tensor(np.linalg.inv(poses)).float(), intrinsics.expand(VIEWS, 3, 3), sizes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LPM_CACHE_DIR", str(folder / "cache"))
        settings = MatchingConfig(matcher="sift")
        matches = match_views(views, lambda i: (images[i], None), settings, tracks=None, seed_points=None, device="cpu")
    shown, noise = range(1, VIEWS, 4), torch.rand(HEIGHT, WIDTH, 3, generator=torch.Generator().manual_seed(0))
    maps = [
        error_map(i, views.world_to_camera[i], intrinsics, noise, images[i] / 255, None, quantile=0, share=0)
        for i in shown
    ]
    zones = find_zones(ErrorMaps.stack(maps), matches, views)
    parts = torch.tensor(np.array([room.look(poses[i], WIDTH // 5, HEIGHT // 5)[1] for i in shown]))
    return zones, zones.labels[:, : HEIGHT // 5, : WIDTH // 5], parts.view(-1, HEIGHT // 5, WIDTH // 5)


def test_a_blank_wall_gives_no_zones(traced):
    _, labels, parts = traced
    is_blank = torch.nn.functional.max_pool2d((parts != room.WALL).float(), 17, stride=1, padding=8) == 0
    assert is_blank.sum() > 1000
    assert (labels[is_blank] == -1).all()


@pytest.mark.parametrize(("part", "least_covered"), [(room.POSTER, 0.8), (room.BALL, 0.6), (room.FLOOR, 0.02)])
def test_zones_lie_on_the_surface_although_tiles_can_be_mistaken_for_each_other(traced, part, least_covered):
    zones, labels, parts = traced
    found = labels[(parts == part) & (labels >= 0)]
    surfaces = zones.surfaces[found.unique()]
    misplaced = np.abs(room.clearance(surfaces.centres.numpy().T)) > 2 * surfaces.radii.numpy()
    assert len(found) > least_covered * (parts == part).sum()
    assert misplaced.mean() < 0.03
