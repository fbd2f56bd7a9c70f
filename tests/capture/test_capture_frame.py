"""Training's coordinates are level, and their unit follows what the cameras see."""

from dataclasses import replace
from pathlib import Path

import capture_scenes as scenes
import numpy as np
import pytest
from capture_checks import load
from scipy.spatial.transform import Rotation

from lpm_nerfstudio.capture.frame import normalisation
from lpm_nerfstudio.capture.lens import Lens
from lpm_nerfstudio.capture.outliers import is_isolated
from lpm_nerfstudio.capture.scene import Capture, Photograph

LENS = Lens("PINHOLE", 96, 64, (80, 80, 48, 32))
WORLD = Rotation.from_rotvec((0.9, -2.1, 0.4)).as_matrix()
RANDOM = np.random.default_rng(0)
GROUND = RANDOM.uniform(-30, 30, (5000, 3)) * (1, 1, 0.001)
SLOPE = GROUND + np.outer(GROUND[:, 0], (0, 0, 0.15))
WALL = GROUND[:, [0, 2, 1]] + (0, 4, 30)
NO_POINTS = np.zeros((0, 3))


def pose(centre, heading=0, pitch=0, roll=0):
    """In degrees, in a world with z up. With no turn it looks along y."""
    turn = Rotation.from_euler("ZXZ", (heading, pitch - 90, roll), degrees=True).as_matrix()
    return np.vstack([np.column_stack([turn, centre]), (0, 0, 0, 1)])


def capture_of(poses, points):
    """In a world that is turned at random, as structure from motion leaves it."""
    turned = [np.vstack([WORLD @ each[:3], each[3]]) for each in poses]
    photographs = [Photograph(f"{index:04}", Path(), LENS, each) for index, each in enumerate(turned)]
    return Capture(Path(), "", photographs, points @ WORLD.T)


def orbit(degrees, roll=lambda angle: 0):
    angles = np.linspace(0, degrees, 40)
    return [pose((5 * np.sin(np.radians(a)), -5 * np.cos(np.radians(a)), 3), a, -30, roll(a)) for a in angles]


def survey(heading, pitch=-90):
    return [pose((4 * x - 14, 4 * y - 14, 12), heading(x, y), pitch) for x in range(8) for y in range(8)]


CAPTURES = {
    "half an orbit, looking down": (orbit(150), NO_POINTS),
    "a hand that rolls to one side": (orbit(360, lambda a: 3 * np.sin(np.radians(a)) + 2 * np.cos(a)), GROUND),
    "a few pictures taken sideways": (orbit(360, lambda a: 90 * (a < 40)), NO_POINTS),
    "a survey with cross strips, over a slope": (survey(lambda x, y: 90 * (x % 4)), SLOPE),
    "a survey there and back": (survey(lambda x, y: 180 * (x % 2)), NO_POINTS),
    "a survey with one heading, over a slope": (survey(lambda x, y: 0), SLOPE),
    "an oblique survey": (survey(lambda x, y: 0, -45), NO_POINTS),
    "a walk ahead, looking down": ([pose((0, y, 1.6), 0, -20) for y in range(20)], NO_POINTS),
    "a walk along a wall": ([pose((x, 0, 1.6)) for x in range(20)], WALL),
    "a walk sideways, looking down": ([pose((x, 0, 1.6), 0, -35) for x in range(20)], GROUND),
    "a small grid that faces a wall": ([pose((x / 9, 0, 1 + z / 9)) for x in range(5) for z in range(4)], WALL),
}


@pytest.mark.parametrize("name", CAPTURES)
def test_up_is_up(name):
    transform, _ = normalisation(capture_of(*CAPTURES[name]))
    assert np.degrees(np.arccos(min(1, transform[2, :3] @ WORLD[:, 2]))) < 0.5


def test_a_list_that_knows_gravity_keeps_it(tmp_path):
    taken = scenes.shots(4)
    scenes.save_images(tmp_path / "images", taken)
    content = scenes.camera_list(taken) | {"orientation_override": "none"}  # Its z is not where the cameras have up.
    outputs = load(scenes.save_json(tmp_path / "transforms.json", content))._dataparser_outputs
    np.testing.assert_allclose(outputs.dataparser_transform[:, :3], scenes.APPLIED[:3, :3], atol=1e-9)


def test_an_orbit_fills_the_unit_cube_as_in_nerfstudio():
    capture = capture_of(orbit(360), GROUND / 5)
    transform, scale = normalisation(capture)
    centres = scale * np.array([transform @ (*each.centre, 1) for each in capture.photographs])
    np.testing.assert_allclose([*centres.mean(0), np.abs(centres).max()], [0, 0, 0, 1], atol=1e-9)


def test_the_scale_of_a_street_does_not_depend_on_its_length():
    scales = []
    for count in 100, 3000:
        wall = RANDOM.uniform((0, 2, 0), (0.6 * count, 2, 3), (15 * count, 3))
        street = capture_of([pose((0.6 * x, 0, 1.5)) for x in range(count)], wall)
        assert not is_isolated(np.array([each.centre for each in street.photographs]), 2).any()
        scales.append(normalisation(street)[1])
        in_millimetres = [replace(p, camera_to_world=p.camera_to_world * (1, 1, 1, 1000)) for p in street.photographs]
        scales.append(1000 * normalisation(replace(street, photographs=in_millimetres, points=1000 * street.points))[1])
    assert scales == pytest.approx([1 / (3 * 2.15)] * 4, rel=0.05)
