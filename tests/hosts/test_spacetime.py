"""The spacetime host against the paper's formulas, and what growth and LPM make of its times."""

import math
from dataclasses import replace

import pytest
import torch

from lpm_nerfstudio.density.config import LpmConfig
from lpm_nerfstudio.density.lpm import RoundContext, repair
from lpm_nerfstudio.density.operations import split_lengthwise
from lpm_nerfstudio.density.population import Population
from lpm_nerfstudio.density.rig import Rig
from lpm_nerfstudio.density.strategy import ThresholdStrategy
from lpm_nerfstudio.hosts.spacetime import SpacetimeHost
from lpm_nerfstudio.matching.points import matched_points, sighting_times
from lpm_nerfstudio.render.adam import FusedAdam
from lpm_nerfstudio.render.motion import advance, advance_with_torch
from lpm_nerfstudio.render.types import Gaussians
from lpm_nerfstudio.views import Matches, Views
from lpm_nerfstudio.zones.error_maps import ErrorMaps, error_map
from lpm_nerfstudio.zones.zones import find_zones

HOST, SIDE, TARGET = SpacetimeHost(), 64, torch.tensor([0.0, 0, 3])
EARLY, LATE = 0.25, 0.75


def pair_of_cameras(times=(EARLY, LATE)):
    """One unit apart, at each time. Both have `TARGET` in the middle of their pictures."""
    poses, intrinsics = (
        torch.eye(4).repeat(2, 1, 1),
        torch.tensor([[96.0, 0, 32], [0, 96, 32], [0, 0, 1]]).repeat(2, 1, 1),
    )
    poses[1, 0, 3], intrinsics[1, 0, 2] = -1, 64
    views = Views(poses, intrinsics, torch.full((2, 2), SIDE))[torch.arange(2).repeat(len(times))]
    return replace(views, times=torch.tensor(times).repeat_interleave(2))


def matches_on(points, pairs, views):
    pairs = torch.tensor(pairs)
    local = views[pairs].to_camera(points[:, None])
    return Matches(pairs, local[..., :2] / local[..., 2:])


def one_gaussian(mean, time, duration, velocity=(0, 0, 0)):
    rows = {"means": mean, "quats": [1, 0, 0, 0], "scales": [-2.0, -2, -2], "opacities": [2], "features_dc": [1, 1, 1]}
    rows |= {"features_rest": [[0] * 3] * 3, "times": [time], "durations": [math.log(duration)]}
    rows |= {"motions": [*velocity, *[0] * 6], "spins": [0] * 4}
    return {name: torch.nn.Parameter(torch.as_tensor(values).float()[None].clone()) for name, values in rows.items()}


def drawn(params, view, draw=HOST.draw):
    colours = {"base_colours": params["features_dc"], "harmonics": params["features_rest"]}
    camera = view.world_to_camera, view.intrinsics, SIDE, SIDE
    return draw(
        Gaussians(**HOST.shapes(params, view.times), **colours), *camera, background=torch.zeros(3), sh_degree=0
    )


def test_shapes_are_the_papers():
    torch.manual_seed(0)
    params = {name: torch.randn(50, *values.shape[1:]) for name, values in one_gaussian(TARGET, 0, 1).items()}
    delta, shapes = 0.3 - params["times"], HOST.shapes(params, torch.tensor(0.3))
    path = sum(params["motions"].view(-1, 3, 3)[:, power - 1] * delta**power for power in (1, 2, 3))
    opacities = params["opacities"].sigmoid() * torch.exp(-((delta / params["durations"].exp()) ** 2))
    torch.testing.assert_close(shapes["means"], params["means"] + path)
    torch.testing.assert_close(shapes["quats"], params["quats"] + params["spins"] * delta)
    torch.testing.assert_close(shapes["opacities"], opacities[:, 0])


@pytest.mark.parametrize("count", [0, 1, 37])
def test_the_kernel_and_its_gradients_are_those_of_autograd(count):
    torch.manual_seed(0)
    inputs = [torch.randn(count, width, requires_grad=True) for width in (3, 4, 9, 4, 1)]
    weights = torch.randn(count, 3), torch.randn(count, 4)
    ours, theirs = advance(*inputs), advance_with_torch(*inputs)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, inputs, weights), torch.autograd.grad(theirs, inputs, weights))


def test_growth_averages_a_gradient_over_the_views_that_show_the_gaussian():
    params, views = one_gaussian(TARGET, EARLY, 0.05), pair_of_cameras()
    strategy = ThresholdStrategy()
    state = strategy.initialize_state()
    for view in range(4):
        rendering = drawn(params, views[view])
        rendering.colour.sum().backward()
        strategy.step_post_backward(params, {}, state, 1 + view, rendering.info)
    assert state["count"].tolist() == [2]


def repaired(params):
    """After a round in which a late view is wrong around `TARGET`."""
    views, photograph = pair_of_cameras(), torch.full((SIDE, SIDE, 3), 0.5)
    wrong = photograph.clone()
    wrong[32:36, 32:36] = 1
    errors = error_map(
        2, views.world_to_camera[2], views.intrinsics[2], wrong, photograph, None, quantile=0.9, share=0.8
    )
    zones = find_zones(ErrorMaps.stack([errors]), matches_on(TARGET[None] + 0.06, [(2, 3)], views), views)
    assert zones.times.tolist() == [LATE]
    state = {"grad2d": torch.ones(1), "count": torch.ones(1), "saliency": torch.ones(1), "visits": torch.ones(1)}
    population = Population(params, {name: FusedAdam([values], 0, 1) for name, values in params.items()}, state)
    with torch.no_grad():
        return repair(
            population,
            zones,
            LpmConfig(prune=False, reset_views=1),
            RoundContext(0.1, split_lengthwise, 10, 100, 100),
            HOST,
        )


def test_a_zone_holds_a_gaussian_that_arrives_at_its_time():
    params = one_gaussian(TARGET + 0.06 - torch.tensor([1.0, 0, 0]), EARLY, 1, velocity=(2, 0, 0))
    done = repaired(params)
    assert (len(done.densified), len(done.inserted)) == (1, 0)
    assert params["times"].flatten().tolist() == [EARLY, EARLY]
    assert params["motions"][:, 0].tolist() == [2, 2]


@pytest.mark.parametrize(("duration", "velocity"), [(0.05, (0, 0, 0)), (1, (2, 0, 0))], ids=["faded", "left"])
def test_a_zone_whose_gaussian_has_gone_gets_a_new_one_at_its_time(duration, velocity):
    params = one_gaussian(TARGET + 0.06, EARLY, duration, velocity)
    done = repaired(params)
    assert (len(done.densified), len(done.inserted)) == (0, 1)
    early, late = (HOST.shapes(params, torch.tensor(time))["opacities"][1] for time in (EARLY, LATE))
    assert early < 0.01 < 0.4 < late


@pytest.mark.parametrize(("time", "resets"), [(LATE, 1), (EARLY, 0)])
def test_only_what_is_in_front_at_the_zones_time_is_reset(time, resets):
    assert len(repaired(one_gaussian((TARGET + 0.06) / 2, time, 0.05)).reset) == resets


def test_seeds_have_the_times_of_their_matches():
    torch.manual_seed(0)
    views, still, fleeting = pair_of_cameras(), TARGET + torch.rand(100, 3), TARGET - torch.rand(100, 3) - 0.1
    matches = matches_on(torch.cat([still, still, fleeting]), [(0, 1)] * 100 + [(2, 3)] * 200, views)
    seeds = torch.cat([matched_points(matches, views)[0], torch.zeros(1, 3)])
    found, first, last = sighting_times(seeds, matches, views)
    assert found.tolist() == [True] * (len(seeds) - 1) + [False]
    assert first.equal(torch.where(seeds[found, 2] > 2.95, EARLY, LATE))
    assert (last == LATE).all()


@pytest.mark.parametrize(("mean", "is_seen"), [((0.01, 0, 0.05), False), ((0.3, 0, 0.05), False), (TARGET, True)])
def test_a_rigs_camera_sees_past_the_wall_that_it_is_fixed_to_in_any_viewer(mean, is_seen):
    views, params = pair_of_cameras(), one_gaussian(mean, EARLY, 1)
    assert Rig.of(replace(views, times=None)) is Rig.of(replace(views, times=torch.linspace(0, 1, 4))) is None
    assert drawn(params, views[0]).alpha.max() > 0.05
    Rig.of(views).clear_near_plane(params)
    assert bool(drawn(params, views[0]).alpha.any()) == is_seen


def test_gaussians_without_times_are_adopted_as_still_and_lasting():
    own = one_gaussian([0, 0, 3], EARLY, 0.1)
    assert HOST.from_checkpoint(own) is own
    rows = HOST.from_checkpoint({name: own[name] for name in ("means", "quats", "scales", "opacities")})
    for time in 0.0, 1.0:
        shapes = HOST.shapes(rows, torch.tensor(time))
        assert shapes["means"].equal(own["means"]) and shapes["opacities"] > 0.98 * own["opacities"].sigmoid()
