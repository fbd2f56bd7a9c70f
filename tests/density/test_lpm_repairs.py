"""LPM on a scene with a known fault."""

import pytest
import torch
from wall import Training, blobs, joined, matches_of, painted_wall, wall_points, without

HOLE, HOLE_RADIUS = torch.tensor([0.2, -0.1, 0.0]), 0.4
FLOATER = torch.tensor([[0.0, 0.1, -1.3]])


def holed_wall():
    wall = painted_wall()
    return without(wall, (wall["means"] - HOLE).norm(dim=-1) < HOLE_RADIUS)


def wall_with_floater():
    return joined(painted_wall(), blobs(FLOATER, [0.1] * 3, torch.tensor([[0.1, 0.1, 0.1]]), opacity=0.9999))


def test_a_zone_holds_the_hole_and_gaussians_are_inserted_there():
    done = Training(holed_wall()).run(12).strategy.last_round
    spheres = done.zones.spheres
    assert ((spheres.centres - HOLE).norm(dim=-1) < spheres.radii).any()
    assert len(done.inserted) > 0
    assert ((done.inserted - HOLE).norm(dim=-1) < HOLE_RADIUS).float().mean() > 0.8


def test_a_hole_closes_sooner_with_lpm():
    assert Training(holed_wall()).run(35).error() < 0.5 * Training(holed_wall(), lpm={"enabled": False}).run(35).error()


def test_a_floater_is_reset_and_the_wall_is_not():
    reset = Training(wall_with_floater()).run(12).strategy.last_round.reset
    assert len(reset) > 0
    assert ((reset - FLOATER).norm(dim=-1) < 0.4).all()


def test_a_floater_goes_sooner_with_the_reset():
    errors = [Training(wall_with_floater(), lpm={"reset": reset}).run(35).error() for reset in (True, False)]
    assert errors[0] < 0.5 * errors[1]


def test_a_true_foreground_is_protected_by_its_own_matches():
    plate = 0.1 * wall_points(9) + FLOATER
    truth = joined(painted_wall(), blobs(plate, [0.03] * 3, torch.full((len(plate), 3), 0.9)))
    discoloured = truth | {"features_dc": truth["features_dc"].roll(1, dims=1) * 0.5}
    matched, unmatched = (Training(discoloured, truth=truth) for _ in range(2))
    matched.strategy.lpm.matches = matches_of(matched.views, torch.cat([wall_points(45), plate]))
    assert len(matched.run(12).strategy.last_round.reset) == 0
    assert len(unmatched.run(12).strategy.last_round.reset) > 0


@pytest.mark.parametrize("operation", ["densify", "insert", "reset", "prune"])
def test_each_operation_can_be_switched_off_alone(operation):
    names = {"densify": "densified", "insert": "inserted", "reset": "reset", "prune": "pruned"}
    start = joined(holed_wall(), blobs(FLOATER - 0.3 * torch.eye(3)[0], [0.08] * 3, torch.zeros(1, 3), opacity=0.9999))
    counts = Training(start, lpm={operation: False, "threshold_factor": 0.2}).run(12).state["last_round"]
    assert {name for name in names.values() if counts[name] == 0} == {names[operation]}


def test_as_many_are_pruned_as_added_and_the_hidden_go_first():
    wall = holed_wall()
    wall = without(wall, wall["means"].abs().amax(-1) > 0.8)  # What no view draws would go first.
    hidden = wall | {"means": wall["means"] + torch.tensor([0, 0, 0.05]), "opacities": wall["opacities"] - 4}
    done = Training(joined(wall, hidden), lpm={"most_densified": 0.005}).run(12).strategy.last_round
    assert len(done.pruned) == len(done.densified) + len(done.inserted) > 0
    assert (done.pruned[:, 2] > 0.025).float().mean() > 0.8


def test_needless_gaussians_are_spared_and_the_picture_stays():
    wall = painted_wall()
    hidden = wall | {"means": wall["means"] + torch.tensor([0, 0, 0.05]), "opacities": wall["opacities"] - 4}
    spared, kept = (Training(joined(wall, hidden), lpm={"redundant_share": share}).run(50) for share in (0.9, 0))
    assert len(spared.population) < 0.9 * len(kept.population)
    assert spared.error() < 1e-3


def test_a_scene_that_is_right_has_no_zones_and_a_hole_has_some():
    wall = painted_wall()
    nearly_right = wall | {"features_dc": wall["features_dc"] + 0.05 * wall["means"][:, :1].sin()}
    zones = [
        Training(start, lpm={"min_error": least}).run(12).state["last_round"]["zones"]
        for start, least in [(nearly_right, 0), (nearly_right, 0.08), (holed_wall(), 0.08)]
    ]
    assert zones[1] == 0 < min(zones[0], zones[2])


def test_without_zones_ordinary_growth_goes_on_unchanged():
    with_lpm, plain = Training(holed_wall()), Training(holed_wall(), lpm={"enabled": False})
    matches = with_lpm.strategy.lpm.matches
    with_lpm.strategy.lpm.matches = type(matches)(matches.views[:0], matches.points[:0])
    for training in with_lpm, plain:
        torch.manual_seed(0)
        training.run(24)
    assert with_lpm.state["last_round"]["zones"] == 0
    assert len(plain.population) > len(holed_wall()["means"])
    assert torch.equal(with_lpm.params["means"], plain.params["means"])


def test_the_control_densifies_where_there_is_no_zone():
    no_zones = {"min_error": 10.0, "threshold_factor": 0.01}
    for everywhere in False, True:
        counts = Training(holed_wall(), lpm=no_zones | {"everywhere": everywhere}).run(12).state["last_round"]
        assert counts["zones"] == 0 and (counts["densified"] > 0) == everywhere


def test_a_paused_lpm_changes_nothing():
    training = Training(holed_wall())
    training.strategy.lpm.is_paused = True
    assert training.run(12).strategy.last_round is None
