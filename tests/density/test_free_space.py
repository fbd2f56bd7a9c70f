"""The reset of free space, before a wall whose matches are exact."""

import pytest
import torch
from wall import DISTANCE, FOCAL, SIDE, Training, blobs, cameras, joined, matches_of, painted_wall, wall_points

from lpm_nerfstudio.density import free_space
from lpm_nerfstudio.density.config import LpmConfig
from lpm_nerfstudio.density.lpm import Lpm
from lpm_nerfstudio.schedule import free_space_steps

IN_FRONT = torch.tensor([[0.0, 0.1, -1.3]])


@pytest.fixture(autouse=True, params=["short capture", "long capture"])
def length(request, monkeypatch):
    if request.param == "long capture":
        monkeypatch.setattr(free_space, "_FEW_VIEWS", 0)


def is_faded(place, sizes, matched=(), **settings):
    """The wall must stay as it is."""
    training = Training(joined(painted_wall(), blobs(place, sizes, torch.zeros(1, 3))))
    matches = matches_of(training.views, torch.cat([wall_points(90), *matched]))
    Lpm(training.views, matches, LpmConfig(free_space_resets=1, **settings)).reset_free_space(training.population)
    opacities = training.population.opacities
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


def test_a_run_too_short_to_recover_has_no_resets():
    assert free_space_steps(4, 2400) == [600, 1200, 1800, 2400]
    assert free_space_steps(4, 240) == free_space_steps(0, 2400) == []
