"""Each of Splatfacto's growth flags takes effect or is refused."""

import pytest
import torch
from wall import Training, blobs, joined, painted_wall

from lpm_nerfstudio.density.dome import Dome
from lpm_nerfstudio.density.sampled import SampledStrategy
from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.plugin.model_config import LpmModelConfig


def fitted(**flags):
    config = LpmModelConfig(**flags)
    config.fit_to_run(3000)
    return config


@pytest.mark.parametrize(
    ("strategy", "flag", "owner"),
    [
        *[("sampled", flag, "default") for flag in ("split_screen_size", "stop_screen_size_at")],
        ("sampled", "densify_size_thresh", "default"),
        ("sampled", "noise_lr", "mcmc"),
        ("mcmc", "cull_scale_thresh", "default"),
        ("default", "growth_share", "sampled"),
    ],
)
def test_a_flag_of_another_rule_is_refused_with_that_rules_name(strategy, flag, owner):
    with pytest.raises(UserError, match=f"{flag.replace('_', '-')} .* --pipeline.model.strategy {owner}"):
        fitted(strategy=strategy, **{flag: 1})


def test_the_number_of_splits_is_refused():
    with pytest.raises(UserError, match="n-split-samples"):
        fitted(n_split_samples=3)


@pytest.mark.parametrize("flags", [{}, {"cull_scale_thresh": 0.2}, {"cull_screen_size": 0.3}])
def test_the_size_limits_cull_a_floater_under_the_default_recipe(flags):
    config = fitted(strategy="sampled", warmup_length=0, refine_every=12, growth_share=0.0, **flags)
    floater = blobs(torch.tensor([[0.0, 0, -1]]), [0.5] * 3, torch.ones(1, 3), opacity=0.5)
    training = Training(joined(painted_wall(), floater), config.rule, {"enabled": False}, **config.rule_settings())
    assert (training.run(12).population.sizes.max() > 0.3) == (not flags)


@pytest.mark.parametrize("strategy", ["sampled", "mcmc"])
@pytest.mark.parametrize("every", [None, 2])
def test_opacities_are_reset_if_asked(strategy, every):
    config = fitted(strategy=strategy, warmup_length=0, refine_every=3, reset_alpha_every=every)
    training = Training(painted_wall(), config.rule, {"enabled": False}, **config.rule_settings())
    assert (training.run(6).population.opacities.max() < 0.21) == bool(every)


@pytest.mark.parametrize("strategy", ["sampled", "default"])
def test_the_size_limits_spare_the_sky(strategy):
    flags = {"warmup_length": 0, "refine_every": 3, "cull_scale_thresh": 0.5, "reset_alpha_every": 1}
    config, dome = fitted(strategy=strategy, densify_grad_thresh=1.0, **flags), Dome(is_on=False)
    dome.sphere = torch.tensor([0, 0, 0, 50.0])
    large = blobs(torch.tensor([[0.0, 0, 60], [0, 0, 1]]), [9.0] * 3, torch.ones(2, 3))
    settings = config.rule_settings() | ({"refine_scale2d_stop_iter": 0} if strategy == "default" else {})
    training = Training(joined(painted_wall(), large), config.rule, {"enabled": False}, dome=dome, **settings).run(6)
    assert training.params["means"][training.population.sizes > 1][:, 2].tolist() == pytest.approx([60], abs=0.1)


def test_a_longer_interval_does_not_make_gaussians_seem_idle():
    """A run that is lengthened may refine again after a step or two, having seen few of its views."""
    training = Training(painted_wall(), SampledStrategy, {"enabled": False}, growth_share=0.0)
    training.strategy.use_views(training.views)
    training.strategy.refine_every, training.step = 500, 500
    assert len(training.run(1).population) == len(painted_wall()["means"])
