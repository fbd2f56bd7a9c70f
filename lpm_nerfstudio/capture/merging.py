"""Joins two captures of one scene, each of which has coordinates of its own."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial.transform import Rotation

from lpm_nerfstudio.capture.checks import MIN_IMAGES
from lpm_nerfstudio.capture.scene import Capture, Photograph, without
from lpm_nerfstudio.errors import UserError

TOLERANCE = 0.03
"""In radians, as a share of the cameras' spread, and as a share of the focal length."""
MOST_DIFFERING = 0.15
"""Up to this share of the cameras are taken for bad records, and more for another model."""

Pair = tuple[Photograph, Photograph]


@dataclass(frozen=True)
class _Similarity:
    rotation: np.ndarray
    scale: float
    shift: np.ndarray

    def of_points(self, points: np.ndarray) -> np.ndarray:
        return self.scale * points @ self.rotation.T + self.shift

    def of_camera(self, photograph: Photograph) -> Photograph:
        pose = np.eye(4)
        pose[:3, :3], pose[:3, 3] = (
            self.rotation @ photograph.camera_to_world[:3, :3],
            self.of_points(photograph.centre),
        )
        return replace(photograph, camera_to_world=pose)


def combined(listed: Capture, model: Capture) -> Capture:
    """A list of cameras and a COLMAP model in one folder, as `ns-process-data` leaves them.

    Gives the list, which people edit, with the model's points and tracks unless it has other points of its own.
    """
    pairs = _pairs(model.photographs, listed.photographs, lambda each: each.path)
    if len(pairs) < MIN_IMAGES:
        raise _disagreement(listed, model, "they list different images")
    similarity, errors = _align(pairs)
    errors = np.maximum(errors, [abs(second.lens.zoom / first.lens.zoom - 1) for first, second in pairs])
    differing = [second.name for (_, second), error in zip(pairs, errors, strict=True) if not error <= TOLERANCE]
    if len(differing) > MOST_DIFFERING * len(pairs):
        raise _disagreement(listed, model, f"they have different cameras for {pairs[errors.argmax()][1].name}")
    listed = without(listed, dict.fromkeys(differing, f"{listed.source.name} and the model disagree on the camera"))
    has_tracks = any(len(each.point_ids) for each in model.photographs)
    if len(listed.points) and not (has_tracks and len(listed.points) == len(model.points)):
        return listed
    tracked = {second.name: replace(second, point_ids=first.point_ids, rays=first.rays) for first, second in pairs}
    return replace(
        listed,
        photographs=[tracked.get(each.name, each) for each in listed.photographs],
        points=similarity.of_points(model.points),
        colours=model.colours,
        points_source=model.points_source or model.source,
    )


def aligned(capture: Capture, anchors: Sequence[Photograph], key: Callable[[Photograph], Hashable]) -> Capture | None:
    """The capture in the coordinates of the `anchors`. None unless it has some of them, by `key`, and most agree."""
    pairs = _pairs(capture.photographs, anchors, key)
    if len(pairs) < MIN_IMAGES:
        return None
    similarity, errors = _align(pairs)
    if not np.median(errors) <= TOLERANCE:
        return None
    photographs = [similarity.of_camera(each) for each in capture.photographs]
    return replace(capture, photographs=photographs, points=similarity.of_points(capture.points))


def merged(first: Capture, second: Capture) -> Capture:
    """Both are in the same coordinates. A photograph that both have keeps its side, and takes the second's camera."""
    photographs = {each.path: each for each in first.photographs}
    for each in second.photographs:
        each = replace(each, point_ids=each.point_ids + len(first.points))
        if old := photographs.get(each.path):
            each = replace(each, splits=old.splits, video=each.video or old.video).also_seeing(old.point_ids, old.rays)
        photographs[each.path] = each
    return replace(
        second,
        photographs=list(photographs.values()),
        points=np.vstack([first.points, second.points]),
        colours=np.vstack([first.colours, second.colours]),
        notes=first.notes + second.notes,
    )


def _pairs(
    photographs: Sequence[Photograph], targets: Sequence[Photograph], key: Callable[[Photograph], Hashable]
) -> list[Pair]:
    by_key = {key(each): each for each in photographs}
    return [(by_key[key(each)], each) for each in targets if key(each) in by_key]


def _align(pairs: list[Pair]) -> tuple[_Similarity, np.ndarray]:
    """What takes the first camera of each pair to the second, and how far each stays from it."""
    poses, targets = (np.array([each.camera_to_world for each in side]) for side in zip(*pairs, strict=True))
    # A first fit by medians finds the cameras that agree best, and those give the second.
    _, errors = _fit(poses, targets, np.arange(len(pairs)), np.median)
    return _fit(poses, targets, errors.argsort()[: max(3, len(pairs) * 3 // 4)], np.mean)


def _fit(
    poses: np.ndarray, targets: np.ndarray, fitted: np.ndarray, average: Callable[..., np.ndarray]
) -> tuple[_Similarity, np.ndarray]:
    """The rotation comes from the orientations, since centres along a straight line would leave it open."""
    turns = Rotation.from_matrix(targets[:, :3, :3] @ poses[:, :3, :3].transpose(0, 2, 1))
    turn = turns[fitted].mean()
    centres, wanted = turn.apply(poses[:, :3, 3]), targets[:, :3, 3]
    own, spread = (average(np.linalg.norm(x[fitted] - average(x[fitted], 0), axis=1)) for x in (centres, wanted))
    with np.errstate(all="ignore"):
        scale = float(spread / own)
        shift = average((wanted - scale * centres)[fitted], 0)
        distances = np.linalg.norm(scale * centres + shift - wanted, axis=1) / spread
    return _Similarity(turn.as_matrix(), scale, shift), np.maximum(distances, (turns * turn.inv()).magnitude())


def _disagreement(listed: Capture, model: Capture, cause: str) -> UserError:
    return UserError(f"{listed.source} and {model.source} disagree: {cause}. Give --data the one that is right.")
