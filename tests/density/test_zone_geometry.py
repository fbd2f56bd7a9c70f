"""Zones against geometry that can be worked out by hand or by sampling."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from wall import DISTANCE, SIDE, cameras, draw, matches_of, painted_wall, wall_points

from lpm_nerfstudio.matching.points import matched_points
from lpm_nerfstudio.zones.anchors import Anchors
from lpm_nerfstudio.zones.balls import enclosing_balls
from lpm_nerfstudio.zones.cones import Cones, intersection_spheres
from lpm_nerfstudio.zones.error_maps import ErrorMaps, error_map
from lpm_nerfstudio.zones.zones import find_zones


def cone(apex, towards, degrees):
    apex, towards = torch.tensor([apex], dtype=torch.float), torch.tensor([towards], dtype=torch.float)
    return Cones(apex, torch.nn.functional.normalize(towards - apex), torch.tensor([math.radians(degrees)]))


def holds(cones, points):
    return torch.cosine_similarity(points - cones.apexes, cones.axes) > cones.angles.cos()


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.floats(20, 120), st.floats(0.5, 4), st.floats(0.5, 4), st.floats(2, 4))
def test_the_sphere_fits_closely_around_what_two_cones_share(between, first_angle, second_angle, distance):
    turn = math.radians(between)
    first = cone([0, 0, -3], [0, 0, 0], first_angle)
    second = cone([distance * math.sin(turn), 0, -distance * math.cos(turn)], [0, 0, 0], second_angle)
    sphere, found = intersection_spheres(first, second)
    points = (
        3 * sphere.radii * (torch.rand(200_000, 3, generator=torch.Generator().manual_seed(0)) - 0.5) + sphere.centres
    )
    reach = (points[holds(first, points) & holds(second, points)] - sphere.centres).norm(dim=-1).max()
    assert found.all()
    assert 0.8 < reach / sphere.radii < 1.1


@pytest.mark.parametrize(
    "other",
    [
        cone([1, 0, 0], [1, 0, 5], 3),
        cone([1, 2, 0], [0, 2, 5], 3),
        cone([1, 0, 0], [2, 0, 5], 3),
        cone([0, 0, 0], [1, 0, 5], 3),
    ],
    ids=["parallel", "missing", "meeting behind the cameras", "one camera"],
)
def test_cones_that_bound_nothing_give_no_zone(other):
    assert not intersection_spheres(cone([0, 0, 0], [0, 0, 5], 3), other)[1].any()


def test_a_circle_around_points_on_a_known_one_is_that_circle():
    turns = torch.tensor([0.3, 0.5, 0.6, 2.4, 4.5])
    circle = enclosing_balls(2 * torch.stack([turns.cos(), turns.sin()], -1) + 7, torch.zeros(5, dtype=torch.long), 1)
    assert 2 <= circle.radii.item() + 1e-5 < 2.2


def errors_in_a_square(mask=None, exposure=1.0, blemish=0.3):
    view = cameras()[2]
    photograph = draw(painted_wall(), view).colour
    rendered = exposure * photograph
    rendered[32:48, 48:64] += blemish * torch.tensor([1.0, -1, 0])
    return ErrorMaps.stack(
        [error_map(2, view.world_to_camera, view.intrinsics, rendered, photograph, mask, quantile=0.96, share=0.85)]
    )


def test_a_wrong_square_becomes_a_zone_on_the_wall_behind_it():
    views = cameras()
    zones = find_zones(errors_in_a_square(exposure=0.5), matches_of(views), views)
    ray = views[2].directions(views[2].to_plane(torch.tensor([56.0, 40.0])))
    on_wall = views.centres[2] - ray * views.centres[2, 2] / ray[2]
    assert len(zones) == 1
    assert (zones.spheres.centres[0] - on_wall).norm() < 0.5 * zones.spheres.radii[0]
    assert zones.spheres.radii[0] < 0.5 * DISTANCE
    assert [abs(int(sight.view_ids) - 2) for sight in zones.sights] == [0, 2]


def test_masked_pixels_make_no_error():
    mask = torch.ones(SIDE, SIDE, 1)
    mask[32:48, 48:64] = 0
    assert not errors_in_a_square(mask).wrong.any()


def test_a_mask_does_not_change_the_size_of_the_errors_that_it_keeps():
    view, photograph = cameras()[0], torch.full((SIDE, SIDE, 3), 0.5)
    rendered, mask = photograph.clone(), torch.zeros(SIDE, SIDE, 1)
    rendered[:4, :4], rendered[:4, 4:8], mask[:32, :32] = 0.52, 0.48, 1
    for each in None, mask:
        found = error_map(0, view.world_to_camera, view.intrinsics, rendered, photograph, each, quantile=0.6, share=0.5)
        assert found["magnitudes"][0, :2].tolist() == pytest.approx([0.04, 0.04], rel=1e-3)


def test_anchors_accept_the_true_depth_and_pull_a_wrong_one_back():
    views = cameras()
    anchors, true = Anchors.of(matches_of(views), views), draw(painted_wall(), views[1], with_depth=True)
    assert anchors.loss(1, true.depth, true.alpha) < 1e-4
    for factor in 0.8, 1.3:
        scale = torch.tensor(factor, requires_grad=True)
        anchors.loss(1, scale * true.depth, true.alpha).backward()
        assert scale.grad * (factor - 1) > 0.01


def test_matches_triangulate_to_seed_points_on_the_wall():
    points, _ = matched_points(matches_of(cameras()), cameras())
    assert 500 < len(points) < len(matches_of(cameras())) / 2
    assert torch.cdist(points, wall_points(45)).amin(1).max() < 0.02
