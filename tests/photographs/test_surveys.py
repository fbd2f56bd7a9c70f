"""Faults planted in photographs of a wall, which the survey must find and must not invent."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from wall_scene import HEIGHT, WIDTH, surveyed, wall_pictures, wall_views

from lpm_nerfstudio.photographs.config import PhotographsConfig
from lpm_nerfstudio.photographs.corrections import Corrections, survey_steps
from lpm_nerfstudio.photographs.findings import Finding, describe
from lpm_nerfstudio.plugin.scores import image_scores

VIEWS = wall_views()
CLEAN = wall_pictures(VIEWS)


def random_gains(spread):
    logs = spread * torch.randn(len(VIEWS), 3, generator=torch.Generator().manual_seed(0))
    return (logs - logs.mean(0)).exp()


def filtered(image, kernel):
    return torch.from_numpy(cv2.filter2D(image.numpy(), -1, kernel / kernel.sum()))


def test_nothing_is_found_where_only_the_scene_is_poor():
    soft = torch.stack([filtered(image, np.ones((7, 7))) for image in CLEAN])
    findings = surveyed(VIEWS, CLEAN, 0.8 * soft).findings(VIEWS)
    assert max(abs(each.stops) for each in findings) < 0.05
    assert not any(each.left_out or each.blur for each in findings)


def test_fog_in_the_scene_is_not_explained_away_as_the_flare_of_a_few_views():
    foggy = CLEAN.clone()
    foggy[:2] = 0.6 * foggy[:2] + 0.3
    assert surveyed(VIEWS, CLEAN, foggy).offsets.abs().max() < 0.05


def test_exposure_vignetting_and_clipping_are_undone():
    y, x = torch.meshgrid(torch.arange(HEIGHT) - 59.5, torch.arange(WIDTH) - 79.5, indexing="ij")
    shade = (1 - 0.3 * (x**2 + y**2) / 100**2)[..., None]
    photographs = (CLEAN * random_gains(0.3)[:, None, None] * shade / shade.mean()).clamp(max=1)
    assert (photographs == 1).any()
    corrections = surveyed(VIEWS, photographs, CLEAN)
    for view, (photograph, truth) in enumerate(zip(photographs, CLEAN, strict=True)):
        _, undone, mask = corrections.correct(view, truth, photograph, None)
        assert mask is None and (undone - truth).abs().mean() < 0.005 and (undone - truth).abs().max() < 0.04
        assert (corrections.as_photographed(view, truth) - photograph).abs().mean() < 0.005


def test_alpha_and_background_keep_their_values():
    corrections = surveyed(VIEWS, CLEAN * random_gains(0.2)[:, None, None], CLEAN)
    alpha, white = (CLEAN[0, ..., :1] > 0.4).float(), torch.ones(3)
    assert corrections.correct(0, CLEAN[0], torch.cat([CLEAN[0], alpha], -1), None)[1][..., 3:].equal(alpha)
    exposed = corrections.exposure(0).apply(white.lerp(CLEAN[0], alpha), alpha, white)
    assert torch.allclose(exposed, white.lerp(CLEAN[0] * random_gains(0.2)[0], alpha), atol=0.01)


@pytest.mark.parametrize("look", [lambda wall: 0.6 * wall, lambda wall: 0 * wall + torch.tensor([0.8, 0.1, 0.2])])
def test_a_shadow_or_a_figure_is_left_out_and_a_highlight_is_not(look):
    photographs = CLEAN.clone()
    photographs[9, 30:100, 50:90] = look(CLEAN[9, 30:100, 50:90])
    photographs[4, 60:64, 80:84] = 1
    corrections, given = surveyed(VIEWS, photographs, CLEAN), torch.ones(HEIGHT, WIDTH, 1)
    given[:5] = 0
    mask = corrections.correct(9, CLEAN[9], photographs[9], given)[2]
    assert not mask[30:100, 50:90].any() and not mask[:5].any() and mask.mean() > 0.7
    assert [view for view, each in enumerate(corrections.findings(VIEWS)) if each.left_out] == [9]
    assert corrections.log_gains.abs().max() < 0.01
    assert not surveyed(replace(VIEWS, times=torch.linspace(0, 1, 20)), photographs, CLEAN).hidden.any()


@pytest.mark.parametrize(("showing", "is_left_out"), [([9], True), ([8, 9], False)])
def test_a_broad_highlight_is_kept_if_the_next_view_shows_it_too(showing, is_left_out):
    photographs = CLEAN.clone()
    for view in showing:
        x, y = (-40 * VIEWS.centres[view, :2]).round().int().tolist()
        photographs[view, y + 40 : y + 80, x + 60 : x + 100] += 0.3
    assert surveyed(VIEWS, photographs, CLEAN).hidden.any() == is_left_out


def test_an_object_that_every_view_shows_is_no_passer_by():
    lacking = CLEAN.clone()
    for image, (x, y) in zip(lacking, (-40 * VIEWS.centres[:, :2]).round().int().tolist(), strict=True):
        image[max(0, y + 45) : y + 75, max(0, x + 65) : x + 95] += 0.3
    assert not surveyed(VIEWS, CLEAN, lacking).hidden.any()


def test_masked_pixels_play_no_part():
    usable, photographs = torch.ones(20, HEIGHT, WIDTH, 1), CLEAN * random_gains(0.2)[:, None, None]
    usable[::2, 11:70, 21:90] = 0
    first, second = (surveyed(VIEWS, photographs.where(usable > 0, fill), CLEAN, usable) for fill in (0.0, 1.0))
    assert first.findings(VIEWS) == second.findings(VIEWS)
    assert surveyed(VIEWS, photographs, CLEAN, 0 * usable).findings(VIEWS) == [Finding()] * 20


def test_shake_and_defocus_are_reproduced():
    kernels = {
        3: np.ones((1, 7)),
        8: np.eye(5),
        12: np.eye(5)[::-1],
        15: cv2.circle(np.zeros((5, 5)), (2, 2), 2, 1, -1),
    }
    photographs = CLEAN.clone()
    for view, kernel in kernels.items():
        photographs[view] = filtered(CLEAN[view], kernel)
    corrections = surveyed(VIEWS, photographs, CLEAN)
    findings = corrections.findings(VIEWS)
    assert [view for view, each in enumerate(findings) if each.blur] == list(kernels)
    assert findings[3].blur == pytest.approx(7, abs=0.7)
    for view in kernels:
        rendered = corrections.correct(view, CLEAN[view], photographs[view], None)[0]
        assert (rendered - photographs[view]).abs().mean() < 0.3 * (CLEAN[view] - photographs[view]).abs().mean()


def predicted_logs(known, exif=None, held_out=None, turns=None):
    corrections = Corrections(PhotographsConfig(exposure=True), len(known))
    corrections.log_gains.copy_(known[:, None])
    views = wall_views(len(known))
    corrections.use_held_out(views, held_out or wall_views(len(known), shift=0.5), exif, turns)
    return torch.stack([corrections.held_out_exposure(view).log_gains[0] for view in range(len(known))])


def test_a_held_out_exposure_is_predicted_as_far_as_it_can_be():
    steps, (noise, unseen) = torch.arange(60.0), 0.3 * torch.randn(2, 60, generator=torch.Generator().manual_seed(0))
    smooth, truth = (0.3 * (each / 9.5).sin() for each in (steps, steps + 0.5))
    assert (predicted_logs(smooth) - truth).abs().mean() < 0.03
    assert predicted_logs(noise).abs().max() < 0.01
    assert predicted_logs(noise, held_out=wall_views(60)).equal(noise)
    exif = 3 * noise - 7, 3 * unseen - 7
    exif[0][5] = exif[1][0] = torch.nan
    assert (predicted_logs(noise - noise.mean(), exif) - unseen + noise.mean())[1:].abs().mean() < 0.02


def test_an_exposure_that_drifts_in_time_is_predicted_from_the_photographs_before_and_after():
    """As on a drone's flight, where neighbours in space were taken far apart."""
    random = torch.Generator().manual_seed(0)
    turns, noise = 2.0 * torch.randperm(60, generator=random), 0.3 * torch.randn(60, generator=random)
    drifting, truth = (0.3 * (each / 19).sin() for each in (turns, turns + 1))
    assert (predicted_logs(drifting, turns=(turns, turns + 1)) - truth).abs().mean() < 0.02
    assert predicted_logs(drifting, turns=(turns, turns + 500)).abs().mean() < 0.1
    assert predicted_logs(noise, turns=(turns, turns + 1)).abs().max() < 0.01
    panoramas = turns // 12  # of six faces each
    assert predicted_logs(noise[panoramas.long()], turns=(panoramas, panoramas + 0.5)).abs().max() < 0.01


def test_a_checkpoint_of_other_views_or_switches_loads():
    found = surveyed(VIEWS, CLEAN * random_gains(0.2)[:, None, None], CLEAN)
    same, fewer = (Corrections(found.config, count) for count in (20, 10))
    for each in same, fewer:
        each.correct(0, CLEAN[0], CLEAN[0], None)
        each.load_state_dict(found.state_dict())
    assert same.correct(0, CLEAN[0], CLEAN[0], None)[1].equal(found.correct(0, CLEAN[0], CLEAN[0], None)[1])
    assert not fewer.log_gains.any() and not Corrections(PhotographsConfig(), 20).state_dict()


@pytest.mark.parametrize("views", [10, 300, 3000])
@pytest.mark.parametrize("steps", [10, 1200, 30_000])
def test_surveys_never_draw_many_more_views_than_training_does(views, steps):
    assert len(survey_steps(steps, views)) * views <= 0.5 * steps
    assert len(survey_steps(steps, views, is_troubled=True)) * views <= steps
    assert bool(survey_steps(steps, views)) == (steps > 10 and steps > 2 * views)


def test_only_troubled_photographs_get_a_survey_that_the_run_cannot_afford():
    darkened = [picture * (0.7 if view % 2 else 1) for view, picture in enumerate(CLEAN)]
    assert surveyed(VIEWS, darkened, CLEAN).is_troubled and not surveyed(VIEWS, CLEAN, CLEAN).is_troubled
    assert survey_steps(1000, 250) < survey_steps(1000, 250, is_troubled=True)


def test_a_street_is_not_surveyed_before_its_places_have_been_trained():
    """Each is seen by 3 of the 3,000 views, and so once in 1,000 steps."""
    assert min(survey_steps(60_000, 3000, share_in_view=0.001)) > 10_000
    assert not survey_steps(9000, 3000, share_in_view=0.001)


def test_a_run_that_is_shared_between_ranks_is_surveyed_as_early_in_its_views():
    alone, shared = (survey_steps(100_000 // ranks, 5000, 0.001, ranks=ranks) for ranks in (1, 16))
    assert 16 * min(shared) == pytest.approx(min(alone), abs=16)


def test_the_terminal_names_the_worst_photographs_first():
    findings = [Finding(), Finding(stops=-0.8), Finding(left_out=0.2, blur=9)]
    assert describe(["a", "b", "c"], findings).splitlines()[1:] == [
        "  c: 20% left out as passing by, blurred over 9 px",
        "  b: 0.8 stops darker",
    ]
    assert describe(["a"], findings[:1]) == ""


def test_only_the_gain_fitted_score_forgives_a_gain():
    scores = image_scores(CLEAN[0] * torch.tensor([0.5, 1, 1.2]), CLEAN[0])
    assert scores["psnr"] < 20 and scores["gain_fitted_psnr"] > 80
