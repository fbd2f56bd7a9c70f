"""The real trainer on the pretend GPU, through all of gsplat's Python."""

import copy
import math
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from nerfstudio.configs.method_configs import all_methods

from gpu_check.agreement import compare
from gpu_check.kit import entry_points
from gpu_check.scene import packed
from gpu_check.splatfacto import splatfacto_steps
from lpm_nerfstudio.density.population import Population
from lpm_nerfstudio.photographs.corrections import survey_steps
from lpm_nerfstudio.photographs.sky import SIDE, Sky
from lpm_nerfstudio.plugin import photographs
from lpm_nerfstudio.render import cuda, loss

RUN, ROUND = 2400, 1000
"""A round falls on that step under every growth rule, and by then the resolution is full and every loss is on."""


@pytest.fixture
def trainer_of(packed_scene, gpu, tmp_path):
    def make(method, **settings):
        config = copy.deepcopy(all_methods[method])
        config.data, config.output_dir, config.vis = packed_scene, tmp_path, "tensorboard"
        config.max_num_iterations = RUN
        vars(config.pipeline.model).update(settings)
        torch.manual_seed(0)
        stack.enter_context(patch("lpm_nerfstudio.schedule._SMALLEST_SUBSAMPLED", 0))
        stack.enter_context(packed(packed_scene, with_times=method.endswith("spacetime")))
        trainer = config.setup()
        trainer.setup()
        trainer._progress = SimpleNamespace(is_due=lambda step: False)  # The log's steps do read their figures.
        return trainer

    with ExitStack() as stack:
        yield make


def waits_in(trainer, step, gpu):
    """A view's camera is copied to the device once, so that is left out."""
    trainer.pipeline.datamanager.next_train(step)
    gpu.reset()
    trainer.step = step
    trainer._take_step()
    return Counter(gpu.waits)


def test_the_pretend_gpu_notices_what_a_real_one_would(gpu):
    values = torch.tensor([1.0, -2, 3], device="cuda")
    for mistake in lambda: values + torch.ones(3), lambda: torch.ones(3)[values > 0], values.numpy:
        with pytest.raises((RuntimeError, TypeError)):
            mistake()
    for waiting in values.sum().item, values.nonzero, values.cpu, lambda: values[values > 0], lambda: values[[0, 1]]:
        gpu.reset()
        waiting()
        assert gpu.waits.total() == 1
    gpu.reset()
    result = values.where(values > 0, 0) * torch.tensor(2)
    assert not gpu.waits and result.tolist() == [2, 0, 6]


@pytest.mark.parametrize("method", entry_points("method"))
def test_a_method_trains_without_waits_of_its_own_and_agrees_with_the_cpu(method, trainer_of, gpu):
    trainer = trainer_of(method)
    for step in ROUND - 1, ROUND:
        waits_in(trainer, step, gpu)
    model = trainer.pipeline.model
    assert model.means.is_cuda and model.strategy_state["last_round"]["zones"] > 0
    for step in ROUND + 20, ROUND + 37:  # with depth and the priors; with an error map
        waits = waits_in(trainer, step, gpu)
        assert [name for name in waits if not name.startswith("gsplat.")] == [] and 1 <= waits.total() <= 3
        assert sum(count for name, count in gpu.operations.items() if name.startswith("rasterize_to_pixels")) == 2

    result = compare(trainer.config, trainer.pipeline.state_dict(), "cuda")
    assert not result["beyond_tolerance"]
    assert max(result["differences"]["gradients"].values()) < 2e-3, result


def test_a_floater_below_a_frame_is_faded_by_the_end_of_the_priors(trainer_of, gpu):
    trainer = trainer_of("splatfacto-lpm")
    model, view = trainer.pipeline.model, trainer.pipeline.training_views()[0]
    model.strategy_state.update(is_sorted=True, free_space_resets=3)
    params = {name: values.data for name, values in model.gauss_params.items()}
    (_, down, ahead), depth = view.rotations, 0.1 * model.scene_depth
    params["means"][0] = view.centres + depth * (ahead + 0.55 * view.sizes[1] / view.focal_lengths[1] * down)
    params["scales"][0], params["opacities"][0] = math.log(0.1 * depth), 0
    before = params["opacities"].sigmoid()[:, 0]
    waits_in(trainer, model.config.stop_priors_at, gpu)
    is_faded = model.population.opacities.detach() < before / 2
    true_points = before < 0.2
    assert is_faded[0] and true_points.sum() > 100 and not (is_faded & true_points).any()


def test_the_comparison_notices_a_back_end_that_differs(trainer_of, monkeypatch):
    trainer = trainer_of("splatfacto-lpm-paper")
    monkeypatch.setattr(cuda, "_over_background", lambda channels, *_: channels[0, ..., :3])
    assert {"rgb", "opacities"} <= set(
        compare(trainer.config, trainer.pipeline.state_dict(), "cuda")["beyond_tolerance"]
    )


def test_a_step_launches_less_and_moves_fewer_bytes_than_splatfactos(trainer_of, gpu):
    """Ours with everything that falls on some steps only: depth, the priors and the PSNR."""
    pytest.importorskip("triton")
    trainer = trainer_of("splatfacto-lpm")
    waits_in(trainer, ROUND + 1, gpu)
    splatfacto_step = splatfacto_steps(trainer.pipeline)
    splatfacto_step(), gpu.reset(), splatfacto_step()
    launches, moved = gpu.operations.total(), gpu.bytes.total()
    waits_in(trainer, ROUND + 20, gpu)
    assert gpu.operations["_triton_loss"] == 1
    assert gpu.operations.total() < launches and gpu.bytes.total() < moved


def test_photographs_that_do_not_fit_are_copied_ahead_without_a_wait(trainer_of, gpu, monkeypatch):
    monkeypatch.setattr(photographs, "GPU_MEMORY_SHARE", 0)
    trainer = trainer_of("splatfacto-lpm-paper")
    data = trainer.pipeline.datamanager
    for step in 1, 2:  # at a quarter of the resolution
        waits = waits_in(trainer, step, gpu)
    assert all(name.startswith("gsplat.") for name in waits) and not trainer.pipeline.model._pyramid._reduced
    ((following, copy),) = data._batches._ahead.items()
    image, stored = data.next_train(3)[1]["image"], data.cached_train[following]["image"]
    assert image is copy.result()[0]["image"] and image.is_cuda and stored.is_cpu
    assert image.dtype == torch.uint8 and image.cpu().equal(stored)


def test_a_step_on_those_in_view_changes_no_others(trainer_of, gpu, monkeypatch):
    monkeypatch.setattr("lpm_nerfstudio.plugin.model._RARELY_SEEN", 2)
    trainer = trainer_of("splatfacto-lpm")
    model = trainer.pipeline.model
    model.gauss_params["means"].data[::2] *= 100
    waits_in(trainer, ROUND + 1, gpu)
    before = model.gauss_params["opacities"].detach().clone()
    waits_in(trainer, ROUND + 3, gpu)
    changed = (model.gauss_params["opacities"] != before).nonzero()[:, 0].tolist()
    assert set() < set(changed) <= set(model.info["rows"].tolist()) < set(range(model.num_points))


@pytest.mark.parametrize("kernel", [lambda *_: 1 / 0, lambda image, *_: image.sum()])
def test_a_triton_that_fails_or_is_wrong_is_not_used(kernel, gpu, monkeypatch, capsys):
    monkeypatch.setattr(pytest.importorskip("lpm_nerfstudio.render.triton_loss").TritonLoss, "apply", kernel)
    rendered, photograph = torch.rand(2, 20, 30, 3)
    result = loss.photometric_loss(rendered.to("cuda"), photograph.to("cuda"), 0.2)
    assert result.item() == pytest.approx(loss.photometric_loss(rendered, photograph, 0.2).item(), rel=1e-4)
    assert "Triton failed" in capsys.readouterr().out


def test_mcmc_waits_only_when_it_moves_gaussians(trainer_of, gpu):
    trainer = trainer_of("splatfacto-lpm-paper", strategy="mcmc")
    before = trainer.pipeline.model.num_points
    waits_in(trainer, ROUND, gpu)
    assert trainer.pipeline.model.num_points > before
    assert all(name.startswith("gsplat.") for name in waits_in(trainer, ROUND + 1, gpu))


def test_a_round_takes_no_more_operations_or_waits_with_more_zones_and_gaussians(trainer_of, gpu):
    trainer = trainer_of("splatfacto-lpm")
    waits_in(trainer, ROUND + 1, gpu)
    model = trainer.pipeline.model
    strategy, population = model.strategy, Population(model.gauss_params, model.optimizers, model.strategy_state)
    strategy.max_gaussians = None

    def a_round(zoom, copies):
        parents = torch.arange(len(population), device="cuda").repeat(copies)
        population.replace(torch.zeros_like(population.opacities).bool(), [population.rows(parents)], parents)
        for view in range(4):
            camera, photograph = strategy.lpm.views[view], torch.rand(24 * zoom, 32 * zoom, 3, device="cuda")
            rendered = torch.cat([1 - photograph[:, : 16 * zoom], photograph[:, 16 * zoom :]], dim=1)
            intrinsics = torch.cat([camera.intrinsics[:2] * zoom, camera.intrinsics[2:]])
            strategy.observe(population.state, ROUND, view, camera.world_to_camera, intrinsics, rendered, photograph)
        gpu.reset()
        strategy.run_lpm(population, ROUND)
        return len(strategy.last_round.zones), gpu.operations.total(), gpu.waits.total()

    with torch.no_grad():
        (few, operations, waits), (many, more_operations, more_waits) = a_round(1, 0), a_round(6, 100)
    assert 0 < 8 * few < many
    assert more_operations <= operations + 30 and more_waits <= waits + 2  # Some selections are skipped if all fit.
    assert waits < 100


def test_corrected_photographs_add_no_waits(trainer_of, gpu):
    trainer = trainer_of("splatfacto-lpm")
    model, survey = trainer.pipeline.model, max(survey_steps(RUN, trainer.pipeline.model.num_train_data))
    model.gauss_params["opacities"].data.fill_(3)
    model.corrections.blurs.fill_(0.01)
    model.corrections.hidden[:, :5] = True
    model.corrections.log_gains.fill_(0.1)
    waits_in(trainer, survey - 2, gpu)
    assert all(name.startswith("gsplat.") for name in waits_in(trainer, survey - 1, gpu))
    waits_in(trainer, survey, gpu)
    assert abs(sum(each.stops for each in trainer.pipeline.findings())) < 1e-3
    assert trainer.pipeline.get_average_eval_image_metrics()["psnr"] > 0


@pytest.mark.parametrize("method", ["splatfacto-lpm-mip", "splatfacto-lpm-2dgs", "splatfacto-lpm-spacetime"])
def test_a_sky_adds_no_waits(method, trainer_of, gpu, monkeypatch):
    def find_sky(views, *_):
        pixels = (torch.arange(SIDE) < 20)[:, None].expand(len(views), SIDE, SIDE)
        return Sky(pixels, torch.eye(3), torch.full((3, 3), 0.8))

    monkeypatch.setattr("lpm_nerfstudio.plugin.model.find_sky", find_sky)
    trainer = trainer_of(method, max_gs_num=300)
    waits_in(trainer, 0, gpu)
    assert all(name.startswith("gsplat.") for name in waits_in(trainer, 2, gpu))
    model = trainer.pipeline.model
    assert model.dome.contains(model.means).sum() == 30
    assert trainer.pipeline.render_training_view(0)["depth"].isfinite().all()
