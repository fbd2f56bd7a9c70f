"""A replica must cost what a trained scene of its size would."""

import pytest
import torch
from gsplat.cuda._torch_impl import _quat_scale_to_covar_preci

from lpm_nerfstudio.bench.speed.replicas import subdivided


def gaussians(count):
    random = torch.Generator().manual_seed(1)
    shapes = {"means": (3,), "scales": (3,), "quats": (4,), "opacities": (1,), "features_rest": (3, 3)}
    return {name: 0.5 * torch.randn(count, *shape, generator=random) for name, shape in shapes.items()}


def covariances(params):
    return _quat_scale_to_covar_preci(params["quats"], params["scales"].exp(), compute_preci=False)[0]


def area(params):
    return float((params["opacities"][:, 0].sigmoid() * covariances(params)[:, :2, :2].det().sqrt()).sum())


@pytest.mark.parametrize("count", [2000, 5000, 17_000, 500_000])
def test_a_replica_covers_as_much_of_the_screen(count):
    parents = gaussians(5000)
    children = subdivided(parents, count)
    assert {len(values) for values in children.values()} == {count}
    assert area(children) == pytest.approx(area(parents), rel=0.05)


def test_children_fill_their_parent():
    parent = gaussians(1)
    children = subdivided(parent, 50_000)
    together = children["means"].T.cov() + covariances(children).mean(0)
    torch.testing.assert_close(together, covariances(parent)[0], atol=0.05, rtol=0.03)
    torch.testing.assert_close(children["means"].mean(0), parent["means"][0], atol=0.03, rtol=0)
