"""Which view, which pixels and which Gaussians a step takes."""

from itertools import chain, islice

import pytest
import torch
from wall import cameras, painted_wall

from lpm_nerfstudio.density.priors import with_dropout
from lpm_nerfstudio.hosts.config import HostConfig, MipConfig
from lpm_nerfstudio.plugin.cameras import Pinhole
from lpm_nerfstudio.render.types import Gaussians
from lpm_nerfstudio.schedule import default_length, dropout_share
from lpm_nerfstudio.view_order import spread_passes
from lpm_nerfstudio.views import Views


@pytest.mark.parametrize("config", [HostConfig(), MipConfig()])
def test_four_subsampled_renderings_make_up_the_whole_one(config):
    """The specks are smaller than a pixel, so they show a lattice that is shifted or blurred differently."""
    torch.manual_seed(0)
    host, rows, view = config.setup(), painted_wall(), cameras([10])[0]
    rows["scales"] -= 3 * torch.rand(len(rows["scales"]), 1)
    shapes = host.shapes(host.with_own_parameters(rows))
    gaussians = Gaussians(**shapes, base_colours=rows["features_dc"], harmonics=rows["features_rest"])

    def draw(pinhole):
        camera = pinhole.world_to_camera, pinhole.intrinsics, pinhole.width, pinhole.height
        return host.draw(gaussians, *camera, background=torch.zeros(3), sh_degree=0, stride=pinhole.stride).colour

    whole, assembled = Pinhole(view.world_to_camera, view.intrinsics, 91, 70), torch.full((70, 91, 3), torch.nan)
    for turn in range(7, 11):
        assembled[whole.subsampled(turn).pixels] = draw(whole.subsampled(turn))
    torch.testing.assert_close(assembled[:, :90], draw(whole)[:, :90], rtol=0, atol=0.01)


def test_any_few_views_in_a_row_surround_the_scene_whatever_the_order_of_the_files():
    degrees = torch.arange(0, 360, 3)[torch.randperm(120, generator=torch.Generator().manual_seed(0))]
    passes = list(islice(spread_passes(cameras(degrees.tolist()), seed=3), 3))
    assert all(sorted(each) == list(range(120)) for each in passes)
    quarters = degrees[torch.tensor(passes)] // 90
    windows = quarters.unfold(1, 10, 1).flatten(0, 1)
    assert all(len(window.unique()) == 4 for window in windows)  # A shuffle misses one in a fifth.
    assert passes[0] != passes[1] and passes[0] != next(spread_passes(cameras(degrees.tolist()), seed=4))


@pytest.mark.parametrize(("count", "interval"), [(93, 233), (122, 305), (187, 466), (100, 377)])
def test_the_views_before_rounds_cover_the_capture_at_any_interval(count, interval):
    """Strides of the golden ratio come back to nearly the same place after each of these intervals."""
    views = cameras(torch.linspace(0, 90, count).tolist())
    order = torch.tensor(list(islice(chain.from_iterable(spread_passes(views, seed=42)), 30 * interval)))
    seen = order.view(30, interval)[:, -4:].unique()
    assert torch.cat([torch.tensor([0]), seen, torch.tensor([count])]).diff().max() < count / 10


def test_the_views_of_one_still_camera_are_spread_in_time():
    still = cameras([0] * 50)
    views = Views(still.world_to_camera, still.intrinsics, still.sizes, torch.linspace(0, 1, 50))
    assert views.times[next(spread_passes(views, seed=0))].diff().abs().min() > 0.3
    assert next(spread_passes(still[:1], seed=0)) == [0]


def test_dropout_keeps_the_mean_opacity():
    torch.manual_seed(0)
    dropped = with_dropout(torch.tensor([0.4, 0.9]).repeat(5000), 0.2).view(-1, 2)
    assert (dropped == 0).float().mean() == pytest.approx(0.2, abs=0.02)
    assert dropped[:, 0].mean() == pytest.approx(0.4, abs=0.01) and dropped.max() == 1


def test_dropout_is_for_few_views_and_more_steps_than_suit_them():
    visits = default_length(views=50, pixels=10**6) / 50
    assert dropout_share(visits, 10**6, views_of_a_place=5, most=0.3) == 0
    assert dropout_share(2 * visits, 10**6, views_of_a_place=5, most=0.3) == 0.3
    assert dropout_share(2 * visits, 10**6, views_of_a_place=200, most=0.3) == 0
