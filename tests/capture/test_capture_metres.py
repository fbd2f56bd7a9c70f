"""Scale, level and the place on Earth, from GPS in EXIF or a known distance."""

import math
from dataclasses import replace

import capture_scenes as scenes
import numpy as np
import pytest
from capture_checks import assert_refused, load
from PIL import ExifTags, Image
from scipy.spatial.transform import Rotation

from lpm_nerfstudio.capture.layout import open_capture
from lpm_nerfstudio.capture.poses.metres import in_metres, read_gps

LATITUDE, LONGITUDE, ALTITUDE = -33.45, -70.66, 520.0
METRES_PER_DEGREE = np.array([92_975.0, 110_912.0])
"""East and north at that latitude, on WGS84."""
METRES = 20
"""In one unit of the room, whose x is east and z up."""
ASKEW = np.eye(4)
ASKEW[:3, :3], ASKEW[:3, 3] = Rotation.from_rotvec([0.7, -1.1, 0.4]).as_matrix(), (5, -3, 2)


def gps_exif(position):
    longitude, latitude = (LONGITUDE, LATITUDE) + position[:2] / METRES_PER_DEGREE
    gps, exif = ExifTags.GPS, Image.Exif()
    exif[ExifTags.IFD.GPSInfo] = {
        gps.GPSLatitudeRef: "S",
        gps.GPSLatitude: (math.floor(-latitude), math.floor(-latitude % 1 * 60), -latitude * 3600 % 60),
        gps.GPSLongitudeRef: "W",
        gps.GPSLongitude: (math.floor(-longitude), math.floor(-longitude % 1 * 60), -longitude * 3600 % 60),
        gps.GPSAltitude: ALTITUDE + position[2],
    }
    return exif.tobytes()


def save_with_gps(folder, taken, positions):
    for shot, position in zip(taken, positions, strict=True):
        scenes.save_images(folder, [shot], exif=gps_exif(position))
    return folder


def centres(taken):
    return np.array([shot.pose[:3, 3] for shot in taken])


def askew_project(folder, positions=None):
    """Its poses are in a frame that says nothing of up or north."""
    taken = scenes.shots(9, degrees=200)
    scenes.save_json(folder / "transforms.json", scenes.camera_list([replace(s, pose=ASKEW @ s.pose) for s in taken]))
    if positions:
        save_with_gps(folder / "images", taken, positions(METRES * centres(taken)))
    else:
        scenes.save_images(folder / "images", taken)
    return taken


def in_georeference(place, points):
    matrix = np.array(place["input_to_metres"])
    return points @ matrix[:3, :3].T + matrix[:3, 3]


def test_photographs_with_gps_come_out_east_north_and_up(tmp_path):
    taken = scenes.shots(6, scenes.pinhole(240, 180, 190), detail=4, degrees=50)
    capture = open_capture(save_with_gps(tmp_path, taken, METRES * centres(taken)))
    latitude, longitude, altitude = capture.georeference.origin
    origin = [*(np.subtract((longitude, latitude), (LONGITUDE, LATITUDE)) * METRES_PER_DEGREE), altitude - ALTITUDE]
    np.testing.assert_allclose([p.centre + origin for p in capture.photographs], METRES * centres(taken), atol=0.3)
    eye, points = taken[0].pose[:3, 3], (capture.points[capture.photographs[0].point_ids] + origin) / METRES
    assert np.median(np.linalg.norm(scenes.trace(eye, points - eye) - points, axis=1)) < 0.15


def test_poses_that_are_brought_keep_their_coordinates_and_one_bad_fix_is_ignored(tmp_path):
    taken = askew_project(tmp_path, lambda true: true + np.outer(np.arange(9) == 4, (300, 0, 0)))
    place = load(tmp_path).metadata["georeference"]
    found = in_georeference(place, centres(taken) @ ASKEW[:3, :3].T + ASKEW[:3, 3])
    np.testing.assert_allclose(found - found[0], METRES * (centres(taken) - centres(taken)[0]), atol=0.1)
    np.testing.assert_allclose(place["origin"][:2], (LATITUDE, LONGITUDE), atol=1e-3)


@pytest.mark.parametrize(
    ("positions", "cause"),
    [
        (lambda true: true / 30, "too close together"),
        (lambda true: true * 0, "too close together"),
        (lambda true: np.random.default_rng(0).normal(0, 50, true.shape), "disagrees with the poses"),
    ],
)
def test_gps_that_cannot_give_a_scale_gives_none(positions, cause, tmp_path):
    askew_project(tmp_path, positions)
    capture = open_capture(tmp_path)
    assert capture.georeference is None
    assert cause in capture.notes[-1]


def test_a_known_distance_gives_metres_and_level(tmp_path):
    taken = askew_project(tmp_path)
    true = 3 * centres(taken)
    distance = "000.png", "images/008.png", float(np.linalg.norm(true[0] - true[8]))
    place = load(tmp_path, known_distance=distance).metadata["georeference"]
    moved = in_metres(replace(open_capture(tmp_path), poses_were_found=True), distance)
    brought = in_georeference(place, centres(taken) @ ASKEW[:3, :3].T + ASKEW[:3, 3])
    for found in brought, np.array([each.centre for each in moved.photographs]):
        np.testing.assert_allclose(*(np.linalg.norm(x - x[3], axis=1) for x in (found, true)), atol=1e-4)
        np.testing.assert_allclose(*(x[:, 2] - x[0, 2] for x in (found, true)), atol=0.02)
    assert place["origin"] is None


@pytest.mark.parametrize(
    ("distance", "phrase"),
    [
        (("000.png", "nine.png", 1.0), "names nine.png"),
        (("000.png", "000.png", 1.0), "almost one place"),
        (("000.png", "008.png", -1.0), "positive"),
        (("000.png", "008.png", math.nan), "positive"),
    ],
)
def test_a_bad_known_distance(distance, phrase, tmp_path):
    askew_project(tmp_path)
    assert_refused(tmp_path, phrase, known_distance=distance)


@pytest.mark.parametrize("latitude", [(0, 0, 0), (95, 0, 0), (55,)])
def test_a_camera_without_a_fix(latitude, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitude: latitude, ExifTags.GPS.GPSLongitude: (0, 0, 0)}
    Image.new("RGB", (8, 8)).save(tmp_path / "a.jpg", exif=exif)
    assert np.isnan(read_gps(tmp_path / "a.jpg")).all()
