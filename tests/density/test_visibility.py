"""Finding the Gaussians in view, against the rasteriser and against a search of them all."""

import pytest
import torch

from lpm_nerfstudio.density import visibility
from lpm_nerfstudio.density.population import Population, indices
from lpm_nerfstudio.density.statistics import add_saliency, add_screen_statistics
from lpm_nerfstudio.density.visibility import BlockIndex, frustum, in_frustum, share_in_view, sort_by_position
from lpm_nerfstudio.render.adam import FusedAdam
from lpm_nerfstudio.render.rasterise import rasterise
from lpm_nerfstudio.render.types import Gaussians
from lpm_nerfstudio.views import Views

LENS, SIZE = torch.tensor([[40.0, 0, 18], [0, 44, 17], [0, 0, 1]]), (40, 30)


def camera_at(x):
    pose = torch.eye(4)
    pose[0, 3] = -x
    return pose, LENS, *SIZE


def street(length):
    """A hundred Gaussians to the metre, about 2 m from the x axis, in no order."""
    torch.manual_seed(0)
    count = 100 * length
    means = torch.rand(count, 3) * torch.tensor([length, 3, 3]) + torch.tensor([0, -1.5, -0.5])
    rows = {"means": means, "scales": torch.randn(count, 3) * 0.7 - 4, "opacities": torch.randn(count)}
    params = {name: torch.nn.Parameter(values) for name, values in rows.items()}
    return Population(params, {name: FusedAdam([values], 0.1, 1e-15) for name, values in params.items()}, {})


def draw(params, camera):
    count, shapes = len(params["means"]), (params["scales"].exp(), params["opacities"].sigmoid())
    colours = params["means"].detach().sin(), torch.zeros(count, 0, 3)
    gaussians = Gaussians(params["means"], torch.ones(count, 4), *shapes, *colours)
    return rasterise(gaussians, *camera, background=torch.zeros(3), sh_degree=0)


def test_those_in_view_give_the_same_picture_and_statistics_as_all():
    def outcome(rows):
        params = (
            {name: each.select(rows) for name, each in scene.optimizers.items()} if rows is not None else scene.params
        )
        rendering, state = draw(params, camera), {"radii": None}
        rendering.colour.square().sum().backward()
        add_screen_statistics(state, rendering.info | {"rows": rows}, True, len(scene))
        add_saliency(state, {"rows": rows}, params["opacities"], len(scene))
        return state | {"colour": rendering.colour}

    scene, camera = street(40), camera_at(11)
    rows = BlockIndex().in_view(scene.params, frustum(*camera))
    whole = outcome(None)
    assert 20 < (whole["count"] > 0).sum() <= len(rows) < 200
    torch.testing.assert_close(outcome(rows), whole)


def test_the_index_follows_gaussians_that_move_and_grow():
    scene, index = street(40), BlockIndex()
    for turn, x in enumerate([5, 9, 1, 6, 12, 30, 3, 8, 14, 20]):
        if turn % 6 == 1:
            sort_by_position(scene)
        means, scales = (scene.params[name].detach() for name in ("means", "scales"))
        rows = index.in_view(scene.params, planes := frustum(*camera_at(x)))
        assert rows.equal(indices(in_frustum(means, scales, planes)))
        means[rows, 0] += 4 * torch.randn(len(rows))
        scales[rows[:3]] += 2
    assert BlockIndex().in_view(street(2).params, frustum(*camera_at(500))).tolist() == [0]


def test_a_longer_street_has_no_more_gaussians_looked_at(monkeypatch):
    looked_at = []
    monkeypatch.setattr(visibility, "in_frustum", lambda *given: looked_at.append(len(given[0])) or in_frustum(*given))
    for length in 50, 2000:
        sort_by_position(scene := street(length))
        BlockIndex().in_view(scene.params, frustum(*camera_at(25)))
    assert looked_at[1] <= 2 * looked_at[0] < 4000


def test_sorting_keeps_each_gaussian_with_its_moments_and_statistics():
    scene = street(5)
    for name, optimizer in scene.optimizers.items():
        scene.params[name].grad = scene.params[name].detach().clone()
        optimizer.param_groups[0]["lr"] = 0
        optimizer.step()
    scene.state["idle"], before = torch.arange(len(scene)), scene.rows(torch.arange(len(scene)))
    sort_by_position(scene)
    order = scene.state["idle"]
    assert order.sort().values.equal(torch.arange(len(scene))) and (order.diff() < 0).any()
    for name, values in scene.params.items():
        assert values.equal(before[name][order])
        torch.testing.assert_close(scene.moments(name)["exp_avg"], 0.1 * values.detach())


@pytest.mark.parametrize(("stride", "expected"), [(0, 1), (0.45, 5 / 200), (3, 1 / 200)])
def test_the_share_of_the_views_that_see_a_place(stride, expected):
    poses = torch.stack([camera_at(stride * view)[0] for view in range(200)])
    views = Views(poses, LENS.expand(200, 3, 3), torch.tensor(SIZE).expand(200, 2))
    assert share_in_view(views, depth=2.05) == pytest.approx(expected, rel=0.03)
