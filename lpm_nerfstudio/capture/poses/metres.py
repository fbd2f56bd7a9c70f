"""Makes a capture metric and level, from the GPS positions in EXIF or from one known distance."""

from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np
import pycolmap
from PIL import ExifTags, Image
from scipy.spatial.transform import Rotation

from lpm_nerfstudio.capture.checks import MIN_IMAGES
from lpm_nerfstudio.capture.frame import up_direction
from lpm_nerfstudio.capture.images import opened
from lpm_nerfstudio.capture.scene import Capture, Georeference, Photograph
from lpm_nerfstudio.errors import UserError

KnownDistance = tuple[str, str, float]
"""Two photographs by name, and the metres between the places that they were taken from."""

LEAST_SPREAD = 5.0
"""Metres from their middle, as a root mean square. Positions that lie closer together are mostly noise."""
MOST_MISS = 0.15
"""How far the cameras may be from their GPS positions, as a share of that spread."""
LEAST_AGREEING = 0.6
_UP = np.array([0.0, 0, 1])


def in_metres(capture: Capture, distance: KnownDistance | None = None) -> Capture:
    """With its georeference, if it can have one. Poses that the user brought keep their coordinates."""
    fit, origin, notes = _fit_to_gps(capture)
    if distance:
        level = fit or pycolmap.Sim3d(1, _rotation(_levelling(up_direction(capture))), np.zeros(3))
        fit = _rescaled(level, _scale_of(capture, distance), np.mean([p.centre for p in capture.photographs], axis=0))
        notes += (f"The scale is in metres, from the distance between {distance[0]} and {distance[1]}.",)
    capture = replace(capture, notes=capture.notes + notes)
    if fit is None:
        return capture
    rotation = fit.rotation.matrix()
    if not capture.poses_were_found:
        to_metres = np.vstack([fit.matrix(), (0, 0, 0, 1)]) @ capture.input_to_world
        return replace(capture, up=tuple(rotation[2]), georeference=Georeference(to_metres, origin))

    def moved(photograph: Photograph) -> Photograph:
        pose = np.column_stack([rotation @ photograph.camera_to_world[:3, :3], fit * photograph.centre])
        return replace(photograph, camera_to_world=np.vstack([pose, (0, 0, 0, 1)]))

    return replace(
        capture,
        photographs=[moved(photograph) for photograph in capture.photographs],
        points=fit * capture.points,
        input_to_world=np.eye(4),
        up=tuple(_UP),
        georeference=Georeference(np.eye(4), origin),
    )


def read_gps(path: Path) -> np.ndarray:
    """Latitude and longitude in degrees, and altitude in metres. What the file does not give is NaN."""
    with opened(path) as image:
        # PNG's own getexif decodes the whole file.
        tags = Image.Image.getexif(image).get_ifd(ExifTags.IFD.GPSInfo)
    gps = ExifTags.GPS
    try:
        degrees = np.array([tags[gps.GPSLatitude], tags[gps.GPSLongitude]], float) @ (1, 1 / 60, 1 / 3600)
        altitude = float(tags.get(gps.GPSAltitude, np.nan))
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        return np.full(3, np.nan)
    if not degrees.any() or not (np.abs(degrees) <= (90, 180)).all():  # Cameras without a fix write zeros.
        return np.full(3, np.nan)
    is_negative = [
        str(tags.get(gps.GPSLatitudeRef)).startswith("S"),
        str(tags.get(gps.GPSLongitudeRef)).startswith("W"),
        tags.get(gps.GPSAltitudeRef) in (1, b"\x01"),
    ]
    return np.append(degrees, altitude) * np.where(is_negative, -1, 1)


def _fit_to_gps(capture: Capture) -> tuple[pycolmap.Sim3d | None, tuple[float, float, float] | None, tuple[str, ...]]:
    """From the capture's world to metres east, north and up; that frame's origin; and what to tell the user."""
    places = np.array([read_gps(photograph.path) for photograph in capture.photographs])
    has_gps = np.isfinite(places[:, 0])
    if has_gps.sum() <= MIN_IMAGES:
        return None, None, ()
    places, centres = places[has_gps], np.array([photograph.centre for photograph in capture.photographs])[has_gps]
    has_altitude = np.isfinite(places[:, 2])
    places[~has_altitude, 2] = np.median(places[has_altitude, 2]) if has_altitude.any() else 0
    latitude, longitude, altitude = np.quantile(places, 0.5, axis=0, method="lower").tolist()
    positions = pycolmap.GPSTransform().ellipsoid_to_enu(places, latitude, longitude, altitude)
    unused = "GPS does not give the scale, because {}. For metres, give --known-distance."
    if (reach := np.quantile(np.linalg.norm(positions, axis=1), 0.7)) < LEAST_SPREAD:
        return None, None, (unused.format("the photographs were taken too close together"),)
    options = pycolmap.RANSACOptions(max_error=2 * MOST_MISS * reach, min_num_trials=100, random_seed=0)
    rough = pycolmap.estimate_sim3d_robust(centres, positions, options)
    disagrees = (unused.format("it disagrees with the poses, so one of the two is wrong"),)
    if not rough or rough["num_inliers"] < max(MIN_IMAGES + 1, LEAST_AGREEING * len(places)):
        return None, None, disagrees
    misses = np.linalg.norm(rough["tgt_from_src"] * centres - positions, axis=1)
    kept = rough["inlier_mask"] & (misses <= 4 * np.median(misses) + 1)
    centres, positions = centres[kept], positions[kept]
    up = up_direction(capture)
    if has_altitude.all():
        up = _corrected(up, centres, positions)
    fit = _level_fit(up, centres, positions)
    miss, spread = _rms((fit * centres - positions)[:, :2]), _rms(positions - positions.mean(0))
    if miss > MOST_MISS * spread:
        return None, None, disagrees
    said = f"GPS places it at {latitude:.5f}, {longitude:.5f}, and agrees with {kept.sum():,} cameras to {miss:.1f} m."
    return fit, (latitude, longitude, altitude), (said,)


def _corrected(up: np.ndarray, centres: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """GPS overrules the cameras only beyond its own noise. Along one street it cannot tell the roll at all."""
    fit = pycolmap.estimate_sim3d(centres, positions)
    noise, measured = _rms(fit * centres - positions), fit.rotation.matrix()[2]
    width = np.linalg.svd(fit * centres - positions.mean(0), compute_uv=False)[1] / np.sqrt(len(centres))
    return measured if width > 5 * noise and np.linalg.norm(measured - up) * width > noise else up


def _level_fit(up: np.ndarray, centres: np.ndarray, positions: np.ndarray) -> pycolmap.Sim3d:
    """Heading and scale come from the map alone, since GPS is worst at heights."""
    level = _levelling(up)
    ours, theirs = ((each - each.mean(0)) @ (1, 1j, 0) for each in (level.apply(centres), positions))
    factor = np.vdot(ours, theirs) / np.vdot(ours, ours)
    turn = Rotation.from_rotvec(np.angle(factor) * _UP) * level
    return pycolmap.Sim3d(abs(factor), _rotation(turn), positions.mean(0) - abs(factor) * turn.apply(centres.mean(0)))


def _scale_of(capture: Capture, distance: KnownDistance) -> float:
    *names, metres = distance
    if not 0 < metres < np.inf:
        raise UserError(f"--known-distance is {metres} metres. It must be a positive number.")
    first, second = (_named(capture, name).centre for name in names)
    length = float(np.linalg.norm(first - second))
    if length < 0.02 * np.linalg.norm(np.std([each.centre for each in capture.photographs], axis=0)):
        raise UserError(
            f"{names[0]} and {names[1]} were taken from almost one place. Give --known-distance two that are far apart."
        )
    return metres / length


def _named(capture: Capture, name: str) -> Photograph:
    """By its whole name or, if no other shares it, by its file's."""
    wanted = name.replace("\\", "/")
    found = [each for each in capture.photographs if each.name == wanted]
    found = found or [each for each in capture.photographs if each.path.name == PurePosixPath(wanted).name]
    if len(found) != 1:
        raise UserError(
            f"--known-distance names {name}, but {len(found) or 'none'} of the placed photographs have that name. "
            f"Name them like {capture.photographs[0].name}."
        )
    return found[0]


def _rescaled(fit: pycolmap.Sim3d, scale: float, pivot: np.ndarray) -> pycolmap.Sim3d:
    return pycolmap.Sim3d(scale, fit.rotation, fit * pivot - scale * (fit.rotation * pivot))


def _levelling(up: np.ndarray) -> Rotation:
    return Rotation.align_vectors([_UP], [up])[0]


def _rotation(turn: Rotation) -> pycolmap.Rotation3d:
    return pycolmap.Rotation3d(turn.as_quat())


def _rms(vectors: np.ndarray) -> float:
    return float(np.sqrt(np.square(vectors).sum(1).mean()))
