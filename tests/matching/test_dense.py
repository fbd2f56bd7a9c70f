"""Dense matches and their seeds, against the generated room's true geometry."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from lpm_nerfstudio.density.operations import axes
from lpm_nerfstudio.density.seeding import surface_gaussians
from lpm_nerfstudio.matching.dense import match_densely
from lpm_nerfstudio.matching.depths import typical_depth
from lpm_nerfstudio.matching.geometry import triangulated_depths
from lpm_nerfstudio.matching.match import joined, merged
from lpm_nerfstudio.matching.planes import with_planes
from lpm_nerfstudio.matching.stereo import DepthMap, Thumbnail
from lpm_nerfstudio.views import Views
from reference import room

VIEWS, WIDTH, HEIGHT = 10, 160, 120


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    """Only the ball and the poster have sparse matches, and the exposure varies."""
    folder = room.write_room(tmp_path_factory.mktemp("room"), views=VIEWS, width=WIDTH, height=HEIGHT)
    images = [torch.tensor(np.array(Image.open(path))) for path in sorted(folder.glob("*.png"))]
    poses = [room.pose_of(view, VIEWS) for view in range(VIEWS)]
    intrinsics = torch.tensor([[0.9 * WIDTH, 0, WIDTH / 2], [0, 0.9 * WIDTH, HEIGHT / 2], [0, 0, 1]])
    sizes = torch.tensor([WIDTH, HEIGHT]).expand(VIEWS, 2)
    views = Views(torch.tensor(np.linalg.inv(poses)).float(), intrinsics.expand(VIEWS, 3, 3), sizes)
    points, parts = room.look(poses[0], 40, 30)
    points, pairs = torch.tensor(points.T[parts >= room.POSTER]).float(), {}
    for pair in torch.combinations(torch.arange(VIEWS)):
        if (views.centres[pair[0]] - views.centres[pair[1]]).norm() < 1.5:
            local = views[pair].to_camera(points[:, None])
            pairs[tuple(pair.tolist())] = local[..., :2] / local[..., 2:]
    return views, images, joined(pairs)


@pytest.fixture(scope="module")
def dense(capture):
    views, images, sparse = capture
    matches, surface = match_densely(views, lambda view: (images[view], None), sparse, most_views=8)
    return merged(matches), surface


def test_dense_matches_reach_the_floor_and_lie_on_the_surfaces(capture, dense):
    views, matches = capture[0], dense[0]
    first, rays = views[matches.views[:, 0]], matches.points[:, 0]
    depths = triangulated_depths(views[matches.views], matches.points)[:, :1]
    points = first.centres + first.directions(rays) * depths * (1 + rays.square().sum(-1, keepdim=True)).sqrt()
    assert len(matches.views.unique()) == 8
    assert (points[:, 2].abs() < 0.05).sum() > 1000
    assert (np.abs(room.clearance(points.numpy().T)) > 0.25).mean() < 0.05


def test_seeds_on_the_floor_lie_flat_on_it(dense):
    rows = surface_gaussians(dense[1], None)
    on_floor = (rows["means"][:, 2].abs() < 0.05) & (rows["means"][:, 1] < -0.3)
    thinnest = torch.nn.functional.normalize(axes(rows)[on_floor, :, 2])
    assert on_floor.sum() > 500 and thinnest[:, 2].abs().median() > 0.9


def test_seeds_keep_to_a_budget(dense):
    assert len(surface_gaussians(dense[1], (torch.rand(5000, 3), torch.empty(0, 3)), most=300)["means"]) == 300


def test_masked_pixels_give_no_seeds(capture):
    views, images, sparse = capture
    mask = torch.arange(HEIGHT)[:, None].expand(-1, WIDTH) < HEIGHT // 3
    _, surface = match_densely(views, lambda view: (images[view], mask), sparse, most_views=3)
    assert len(surface) > 20 and surface.positions[:, 2].quantile(0.02) > 0.5


@pytest.mark.parametrize("length", [20, 2000])
def test_the_depth_of_a_street_does_not_grow_with_its_length(length):
    along = torch.linspace(0, length, 10 * length)
    fronts = torch.stack([(-1) ** torch.arange(len(along)) * 2, (7 * along).sin(), along], dim=-1)
    poses = torch.eye(4).repeat(10, 1, 1)
    poses[:, 2, 3] = -torch.linspace(0, length / 2, 10)
    intrinsics = torch.tensor([[32.0, 0, 32], [0, 32, 32], [0, 0, 1]]).expand(10, 3, 3)
    assert 2 < typical_depth(Views(poses, intrinsics, torch.full((10, 2), 64)), fronts) < 6


@pytest.mark.parametrize(("colour", "top", "is_wall"), [(0.5, 10, True), (0.5, 0, True), (0.95, 0, False)])
def test_a_blank_area_takes_the_plane_of_its_edge_unless_it_may_be_sky(capture, colour, top, is_wall):
    rows, columns = torch.meshgrid(torch.arange(HEIGHT), torch.arange(WIDTH), indexing="ij")
    slanted = 0.3 + 0.001 * rows - 0.0005 * columns
    blank = (rows >= top) & (rows < 90) & (columns > 30) & (columns < 130)
    everywhere = torch.ones_like(blank)
    photograph = Thumbnail(capture[0][0], torch.full((3, HEIGHT, WIDTH), colour), everywhere)
    filled = with_planes(DepthMap(photograph, slanted.masked_fill(blank, 1), everywhere, ~blank, tolerance=0.01))
    assert filled.consistent[blank].eq(is_wall).all()
    assert torch.allclose(filled.nearness, slanted, atol=1e-4) == is_wall


@pytest.mark.parametrize("colour", [(0.72, 0.74, 0.77), (0.9, 0.6, 0.4), (0.05, 0.07, 0.15)])
@pytest.mark.parametrize("has_window", [False, True])
def test_a_sky_of_any_colour_does_not_take_the_plane_of_its_roofline(capture, colour, has_window):
    rows, columns = torch.meshgrid(torch.arange(HEIGHT), torch.arange(WIDTH), indexing="ij")
    blank = rows < 30 + 25 * (columns // 40 % 2)
    if has_window:
        blank &= ~((rows > 10) & (rows < 30) & (columns > 45) & (columns < 75))
    level = torch.tensor([[1.0, 0, 0, 0], [0, 0, -1, 0], [0, 1, 0, 0], [0, 0, 0, 1]])
    view, everywhere = replace(capture[0][0], world_to_camera=level), torch.ones_like(blank)
    photograph = Thumbnail(view, torch.tensor(colour)[:, None, None].expand(3, HEIGHT, WIDTH), everywhere)
    filled = with_planes(DepthMap(photograph, 0.3 * ~blank, everywhere, ~blank, tolerance=0.01))
    assert filled.consistent[blank].eq(has_window).all()
    assert torch.allclose(filled.nearness[blank], torch.tensor(0.3 * has_window), atol=1e-4)
