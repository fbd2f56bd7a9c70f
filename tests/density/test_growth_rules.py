"""The three growth rules, the cap, and the bookkeeping under them."""

import math

import pytest
import torch
from gsplat.strategy import DefaultStrategy
from hypothesis import given, settings
from hypothesis import strategies as st
from wall import Training, blobs, cameras, draw, joined, painted_wall, wall_points

from lpm_nerfstudio.density import population as populations
from lpm_nerfstudio.density.mcmc import McmcStrategy, shared_among
from lpm_nerfstudio.density.operations import split_lengthwise
from lpm_nerfstudio.density.priors import limit_angular_size, penalised_where_drawn
from lpm_nerfstudio.density.sampled import SampledStrategy
from lpm_nerfstudio.density.strategy import ThresholdStrategy


def rough_start():
    points = wall_points(12)
    return blobs(points, [0.15] * 3, torch.full_like(points, 0.5), opacity=0.5)


def test_without_lpm_the_same_gaussians_grow_and_go_as_under_gsplats_strategy():
    start = rough_start()
    start["scales"][::3] -= 1
    start["opacities"][::7] = -3
    rules = {
        "grow_grad2d": 0.002,
        "grow_scale3d": 0.1,
        "prune_opa": 0.1,
        "refine_scale2d_stop_iter": 100,
        "grow_scale2d": 0.27,
    }
    theirs = Training(start, DefaultStrategy, **rules).run(12)
    ours = Training(start, lpm={"enabled": False}, **rules).run(12)
    assert len(ours.population) == len(theirs.population) != len(start["means"])
    for name in "scales", "opacities", "features_dc":  # a split's positions are random
        torch.testing.assert_close(ours.params[name].sort(0).values, theirs.params[name].sort(0).values)


@pytest.mark.parametrize("kind", [ThresholdStrategy, SampledStrategy, McmcStrategy])
@pytest.mark.parametrize("lpm", [{"enabled": False}, {}, {"prune": False}])
def test_every_rule_grows_up_to_the_cap_and_learns(kind, lpm):
    extra = {"relocate_every": 5, "noise_lr": 1e3} if kind is McmcStrategy else {}
    training = Training(rough_start(), kind, lpm, max_gaussians=200, grow_grad2d=1e-4, refine_stop_iter=61, **extra)
    before, counts = training.error(), [len(training.run(1).population) for _ in range(100)]
    assert max(counts) == 200
    assert training.error() < before


def test_mcmc_copies_follow_the_papers_double_sum():
    opacities, copies = torch.tensor([0.01, 0.3, 0.9, 0.999, 0.6]), torch.tensor([1, 2, 5, 3, 40])
    for opacity, count, shared, factor in zip(
        opacities.tolist(), copies.tolist(), *shared_among(opacities, copies), strict=True
    ):
        each = 1 - (1 - opacity) ** (1 / count)
        total = sum(
            math.comb(i, k) * (-1) ** k * each ** (k + 1) / math.sqrt(k + 1) for i in range(count) for k in range(i + 1)
        )
        assert (float(shared), float(factor)) == pytest.approx((each, opacity / total), rel=1e-4)


def test_mcmc_moves_dead_gaussians_onto_live_ones():
    start = rough_start()
    start["opacities"][:20], start["means"][:20, 2] = -9, 50
    training = Training(start, McmcStrategy, {"enabled": False}, max_gaussians=144, relocate_every=3, noise_lr=0).run(3)
    assert len(training.population) == 144
    assert training.params["means"][:, 2].abs().max() < 0.1


def test_a_lengthwise_split_puts_the_children_on_the_longest_axis():
    needle = blobs(torch.zeros(1, 3), [0.05, 0.3, 0.05], torch.ones(1, 3), opacity=0.4)
    needle["quats"] = torch.tensor([[2.0, 0, 0, 2]])  # a quarter turn, from y to x
    first, second = split_lengthwise(Training(needle).population, torch.tensor([True])).rows
    torch.testing.assert_close(first["means"], -second["means"])
    assert 0.15 < first["means"][0, 0].abs() < 0.45
    assert first["means"][0, 1:].abs().max() < 1e-6
    assert (first["scales"] - needle["scales"]).argmin() == 1


def test_limiting_angular_size_clears_the_haze_of_a_gaussian_beside_the_camera():
    view, beside = cameras([0])[0], blobs(torch.tensor([[5.0, 0, -2.9]]), [4.0] * 3, torch.ones(1, 3))
    assert draw(beside, view).alpha.mean() > 0.2
    limit_angular_size(beside, cameras().centres, 0.3)
    assert draw(beside, view).alpha.max() < 0.01


def test_small_gaussians_beside_the_cameras_are_limited_in_a_large_scene_with_a_large_background():
    torch.manual_seed(0)
    centres = cameras(torch.linspace(-60, 60, 200).tolist()).centres
    beside = blobs(centres + 0.02 * torch.randn(200, 3), [0.05] * 3, torch.ones(200, 3))
    background = blobs(torch.randn(5000, 3) + torch.tensor([0, 0, 100]), [1.0] * 3, torch.ones(5000, 3))
    scene = joined(blobs(0.3 * torch.randn(100_000, 3), [0.01] * 3, torch.ones(100_000, 3)), background, beside)
    for turn in range(3):
        limit_angular_size(scene, centres, 0.3, turn)
    distances = (scene["means"][-200:, None] - centres).norm(dim=-1).amin(1)
    assert (scene["scales"][-200:, 0].exp() < 0.31 * distances + 1e-3).all()
    assert scene["scales"][:-200].unique().exp().tolist() == pytest.approx([0.01, 1])


@pytest.mark.parametrize(("ranks", "prunes"), [(1, False), (2, True)])
def test_rounds_prune_once_the_ranks_have_drawn_every_view_between_them(ranks, prunes):
    training = Training(painted_wall(), SampledStrategy, refine_every=4, lpm={"redundant_share": 0.9})
    training.strategy.use_views(training.views, ranks)
    assert bool(training.run(4).state["last_round"]["pruned"]) == prunes


def numbered(count):
    """Every value that belongs to Gaussian i is i + 1."""
    training = Training({name: values[:count] for name, values in painted_wall().items()}, refine_every=99).run(1)
    numbers = torch.arange(1.0, count + 1)
    for _, values in training.population._tensors():
        values.data.copy_(numbers.view(-1, *[1] * (values.dim() - 1)).expand_as(values))
    return training.population


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.booleans(), min_size=1, max_size=9), st.integers(0, 12))
def test_replacing_keeps_each_gaussian_with_its_moments_and_statistics(removed, added):
    population, removed = numbered(len(removed)), torch.tensor(removed)
    parents = torch.arange(added) % len(removed)
    population.replace(removed, [{name: -values for name, values in population.rows(parents).items()}], parents)
    numbers = population.params["means"][:, 0]
    assert sorted(numbers.tolist()) == sorted([*((~removed).nonzero()[:, 0] + 1).tolist(), *(-parents - 1).tolist()])
    assert torch.equal(population.state["count"], numbers.abs())
    for name, values in population.params.items():
        assert population.optimizers[name].param_groups[0]["params"][0] is values
        assert (values.flatten(1) == numbers[:, None]).all()
        assert all(
            (moment.flatten(1) == numbers.clamp(min=0)[:, None]).all() for moment in population.moments(name).values()
        )


def test_running_out_of_memory_half_way_through_growth_leaves_the_population_whole(monkeypatch):
    population, usual, grown = numbered(5), populations._resized, []

    def failing(values, count, zeroed=False):
        grown.extend([] if zeroed else [count])
        if len(grown) > 7:
            raise MemoryError
        return usual(values, count, zeroed)

    monkeypatch.setattr(populations, "_resized", failing)
    with pytest.raises(MemoryError):
        population.replace(torch.arange(5) == 1, [population.rows(torch.tensor([0, 0, 3]))])
    assert all(values.reshape(len(values), -1)[:, 0].tolist() == [1, 2, 3, 4, 5] for _, values in population._tensors())


@pytest.mark.parametrize("elsewhere", [0, 1000])
def test_the_opacity_penalty_does_not_depend_on_what_is_out_of_view(elsewhere):
    gradient = torch.cat([torch.tensor([1.0, -2, 0.5]), torch.zeros(elsewhere)])
    assert (penalised_where_drawn(gradient, weight=3) - gradient).tolist() == [1] * 3 + [0] * elsewhere


def test_what_no_view_draws_for_two_passes_is_culled():
    behind = blobs(torch.tensor([[0.0, 0, -9]]), [0.1] * 3, torch.ones(1, 3))
    training = Training(joined(painted_wall(), behind), SampledStrategy, {"enabled": False}, refine_every=6)
    training.strategy.use_views(training.views)
    assert [bool(training.run(6).params["means"].min() < -8) for _ in range(3)] == [True, True, False]
