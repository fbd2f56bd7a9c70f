"""The reset of free space, before a wall whose matches are exact."""

from unittest.mock import patch

import pytest
import torch
from wall import DISTANCE, FOCAL, SIDE, Training, blobs, cameras, joined, matches_of, painted_wall, wall_points

from lpm_nerfstudio.density import free_space
from lpm_nerfstudio.density.config import LpmConfig
from lpm_nerfstudio.density.lpm import Lpm
from lpm_nerfstudio.views import Matches

IN_FRONT = torch.tensor([[0.0, 0.1, -1.3]])


@pytest.fixture(autouse=True, params=["short capture", "long capture"])
def length(request, monkeypatch):
    if request.param == "long capture":
        monkeypatch.setattr(free_space, "MANY_VIEWS", 0)


@torch.no_grad()
def opacities_after_reset(training, matches, **settings):
    Lpm(training.views, matches, LpmConfig(free_space_resets=1, **settings)).reset_free_space(training.population)
    return training.population.opacities


def is_faded(place, sizes, matched=(), **settings):
    """The wall must stay as it is."""
    training = Training(joined(painted_wall(), blobs(place, sizes, torch.zeros(1, 3))))
    matches = matches_of(training.views, torch.cat([wall_points(90), *matched]))
    opacities = opacities_after_reset(training, matches, **settings)
    assert (opacities[:-1] > 0.9).all()
    return bool(opacities[-1] < 0.03)


def above_a_frame(clearance):
    """Close to the first camera, where no other looks."""
    view, depth = cameras()[0], 0.1 * DISTANCE
    _, down, ahead = view.rotations
    return (view.centres + depth * ahead - (depth * SIDE / 2 / FOCAL + clearance) * down)[None]


def test_what_the_matches_see_through_is_faded_unless_the_reset_is_off():
    assert is_faded(IN_FRONT, [0.1] * 3)
    assert not is_faded(IN_FRONT, [0.1] * 3, reset=False)


def test_a_floater_outside_every_frame_is_faded_if_it_reaches_into_one():
    assert is_faded(above_a_frame(0.02), [0.02] * 3)
    assert not is_faded(above_a_frame(0.08), [0.02] * 3)


def test_a_wire_and_a_matched_foreground_are_spared():
    assert not is_faded(IN_FRONT, [0.5, 0.002, 0.002])
    assert not is_faded(IN_FRONT, [0.1] * 3, matched=[IN_FRONT])


@pytest.mark.parametrize("radius", [0.12, 0.25])
def test_a_blank_ball_that_hides_the_matches_behind_it_keeps_most_of_itself(radius):
    surface = torch.nn.functional.normalize(torch.randn(500, 3, generator=torch.Generator().manual_seed(0)))
    training = Training(blobs(IN_FRONT + radius * surface, [0.02] * 3, torch.zeros(500, 3)))
    matches = matches_of(training.views, wall_points(90))
    pairs = training.views[matches.views]
    misses = torch.linalg.cross(pairs.directions(matches.points), IN_FRONT - pairs.centres).norm(dim=-1)
    kept = (misses > radius).all(-1)
    opacities = opacities_after_reset(training, Matches(matches.views[kept], matches.points[kept]))
    assert (opacities < 0.9).float().mean() < 0.4  # those on its outline


def steps_with_a_reset(last_at):
    training, steps = Training(painted_wall(), lpm={"free_space_resets": 4}, refine_every=20), []
    with patch.object(Lpm, "reset_free_space", lambda *_: steps.append(step)):
        for step in range(1000):
            training.strategy.reset_free_space(training.population, step, last_at(step))
    return steps


def test_resets_follow_refinements_and_none_is_lost_when_the_run_is_shortened():
    assert steps_with_a_reset(lambda step: 600) == [140, 300, 440, 600]
    assert steps_with_a_reset(lambda step: 800 if step < 190 else 600) == [200, 300, 440, 600]


def test_a_run_too_short_to_recover_has_no_resets():
    assert steps_with_a_reset(lambda step: 240) == []
