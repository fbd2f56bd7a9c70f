"""Leaves out seed points and cameras that do not belong with the rest."""

from dataclasses import replace
from functools import lru_cache

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from lpm_nerfstudio.capture.checks import LARGEST_COORDINATE
from lpm_nerfstudio.capture.lens import Lens
from lpm_nerfstudio.capture.scene import Capture, Photograph, evenly, note, without
from lpm_nerfstudio.capture.splits import split
from lpm_nerfstudio.capture.visibility import (
    colour_correlation,
    colour_votes,
    front_points,
    thinned,
    track_error,
    typical_depth,
)

WORST_TRACK_ERROR = np.radians(8)
"""Poses that are merely inexact stay well within it."""
LEAST_AGREEMENT = 0.63
"""Of the colour votes. Chance gives 0.5, and real scenes 0.7 to 0.9."""
_NEUTRAL_CORRELATION = 0.4
_FEWEST_VOTES = 100
_ODD_LENS = (np.log(1.8), np.log(1.2), 0.2)
_RARE = 0.1
"""A group of cameras is suspect only if it is no more than this share of them."""


def without_outliers(capture: Capture) -> Capture:
    capture = _with_fitting_points(_with_finite_points(capture))
    errors = {each.name: track_error(each, capture.points) for each in capture.photographs}
    wrong = [name for name, error in errors.items() if error > WORST_TRACK_ERROR]
    return _without_strays(without(capture, dict.fromkeys(wrong, "the camera contradicts the points that it observed")))


def _with_finite_points(capture: Capture) -> Capture:
    finite = (np.abs(capture.points) < LARGEST_COORDINATE).all(1)
    if finite.all():
        return capture
    rows, photographs = finite.cumsum() - 1, []
    for each in capture.photographs:
        kept = finite[each.point_ids]
        photographs.append(replace(each, point_ids=rows[each.point_ids[kept]], rays=each.rays[kept]))
    return replace(
        capture,
        photographs=photographs,
        points=capture.points[finite],
        colours=capture.colours[finite],
        notes=(*capture.notes, f"Left out, because they are NaN or infinite: {(~finite).sum():,} points"),
    )


def _with_fitting_points(capture: Capture) -> Capture:
    """Tracks prove that the points lie where the cameras look. Without them the training photographs must."""
    if not len(capture.points):
        return capture
    errors = np.array([track_error(each, capture.points) for each in evenly(capture.photographs, 100)])
    if (errors <= WORST_TRACK_ERROR).sum() > (errors > WORST_TRACK_ERROR).sum():
        return capture
    untracked = [each.without_tracks() for each in capture.photographs]
    notes = (f"The tracks of {capture.source} contradict its cameras, and are not used.",) * bool((errors > 0).any())
    capture = replace(capture, photographs=untracked, notes=capture.notes + notes)
    training, points = split(capture)[0], thinned(capture.points)
    # A cloud may cover only a part of the scene, so the views that see the most of it judge.
    cover = {each.name: len(front_points(each, points, 32)) for each in evenly(training, 32)}
    enough = max(max(cover.values()) / 4, min(16, len(points) // 4), 1)
    judges = evenly([each for each in training if cover.get(each.name, 0) >= enough], 8)
    votes = [found for each in judges if (found := colour_votes(each, training, points)) is not None]
    if votes and (len(points) < _FEWEST_VOTES or _fits(_agreement(np.concatenate(votes)), judges, capture)):
        return capture
    message = (
        f"The points of {capture.points_source or capture.source} do not lie where the cameras look, and are not "
        "used. They may have other axes, units or origin: export them in the cameras' coordinates."
    )
    return replace(capture, points=capture.points[:0], colours=capture.colours[:0], notes=(*capture.notes, message))


def _agreement(votes: np.ndarray | None) -> float:
    """NaN if there are too few votes to tell."""
    return float(votes.mean()) if votes is not None and len(votes) >= _FEWEST_VOTES else np.nan


def _fits(agreement: float, judges: list[Photograph], capture: Capture) -> bool:
    """The points' own colours tip the balance either way, since a flat scene still fits when it is turned."""
    correlation = colour_correlation(judges, thinned(capture.points), thinned(capture.colours))
    support = 0 if np.isnan(correlation) else (correlation - _NEUTRAL_CORRELATION) / 4
    return (LEAST_AGREEMENT if np.isnan(agreement) else agreement) + support >= LEAST_AGREEMENT


def _without_strays(capture: Capture) -> Capture:
    """A camera far from the others, or with a very different lens, must show that it sees the same scene."""
    photographs, depth = capture.photographs, typical_depth(capture)
    centres = np.array([each.centre for each in photographs])
    lenses = np.array([_lens_shape(each.lens) for each in photographs], float)
    lenses -= np.median(lenses, axis=0)
    lenses[[each.lens.is_panorama for each in photographs]] = 0
    zooms = np.exp(lenses[:, 0])
    is_far, is_odd = is_isolated(centres, depth), (np.abs(lenses) > _ODD_LENS).any(1)
    is_odd &= is_odd.sum() <= max(1, _RARE * len(photographs))
    if not (is_far | is_odd).any():
        return capture
    usual, points = KDTree(centres[~is_far]), thinned(capture.points)
    reach = 2 * max(np.linalg.norm(usual.maxes - usual.mins), depth or 0)
    suspects = {photographs[index].name for index in np.flatnonzero(is_far | is_odd)}
    others = [each for each in split(capture)[0] if each.name not in suspects]
    faults, unproven = {}, []
    for index in np.flatnonzero(is_far | is_odd):
        photograph, gap = photographs[index], usual.query(centres[index])[0]
        if _observes_the_scene(photograph, capture.points, gap if is_far[index] else np.inf):
            continue
        agreement = _agreement(colour_votes(photograph, others, points) if others else None)
        if abs(lenses[index, 1]) > _ODD_LENS[1] and is_odd[index]:  # With one axis right it wins many votes.
            agreement = 0
        is_plausible = gap < reach * max(1, zooms[index]) and 0.125 < zooms[index] < 8
        if np.isnan(agreement) and is_plausible and not (depth and is_far[index]):  # There is no way to tell.
            unproven.append(photograph.name)
        elif not agreement >= LEAST_AGREEMENT:
            cause = (
                "is far from the others"
                if is_far[index]
                else "has a focal length or principal point unlike the others'"
            )
            faults[photograph.name] = f"the camera {cause}, and nothing shows that it sees the same scene"
    notes = note("Worth checking, because the camera is far from the others or has a very different lens", unproven)
    return without(replace(capture, notes=capture.notes + notes), faults)


@lru_cache(maxsize=64)
def _lens_shape(lens: Lens) -> tuple[float, float, float]:
    """The logarithms of its zoom and of its pixels' aspect, and how far the principal point is off centre."""
    if lens.is_panorama:
        return 0, 0, 0
    fx, fy, cx, cy = (lens.values[name] for name in ("fx", "fy", "cx", "cy"))
    return np.log(lens.zoom), np.log(fx / fy), np.hypot(cx / lens.width - 0.5, cy / lens.height - 0.5)


def is_isolated(centres: np.ndarray, depth: float | None) -> np.ndarray:
    """Which cameras are in a small group that a wide gap parts from the rest. A long walk has no such gap."""
    places = np.unique(centres, axis=0)
    if len(places) < 4:
        return np.zeros(len(centres), bool)
    spread = np.median(np.linalg.norm(places - np.median(places, axis=0), axis=1))
    gap = max(depth or spread, 4 * np.median(KDTree(places).query(places, 2)[0][:, 1]))
    # Cameras are joined through the cells that they are in, so that the number of pairs stays linear.
    cells, cell_of = np.unique(np.floor(centres / (gap / 4)), axis=0, return_inverse=True)
    tree = KDTree(cells)
    _, groups = connected_components(tree.sparse_distance_matrix(tree, 4, output_type="coo_matrix"))
    groups = groups[cell_of.ravel()]
    isolated = np.bincount(groups)[groups] <= max(1, _RARE * len(centres))
    return isolated & (isolated.mean() < 0.5)


def _observes_the_scene(photograph: Photograph, points: np.ndarray, gap: float) -> bool:
    """Points on the horizon fit a camera on either side of the gap, and points in one spot of its picture any lens."""
    is_near = np.linalg.norm(points[photograph.point_ids] - photograph.centre, axis=1) < 10 * gap
    return is_near.sum() >= 15 and np.nanstd(photograph.rays[is_near], axis=0).max() * photograph.lens.zoom > 0.03
