"""A folder with both a list of cameras and a COLMAP model, as `ns-process-data` leaves it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.spatial.transform import Rotation

from lpm_nerfstudio.capture.checks import MIN_IMAGES
from lpm_nerfstudio.capture.scene import Capture, without
from lpm_nerfstudio.errors import UserError

TOLERANCE = 0.03
"""In radians, as a share of the cameras' spread, and as a share of the focal length."""
MOST_DIFFERING = 0.15
"""Up to this share of the cameras are taken for bad records, and more for another model."""


def combined(listed: Capture, model: Capture) -> Capture:
    """The list, which people edit, with the model's points and tracks unless it has other points of its own."""
    twins = {photograph.path: photograph for photograph in model.photographs}
    pairs = [(photograph, twins[photograph.path]) for photograph in listed.photographs if photograph.path in twins]
    if len(pairs) < MIN_IMAGES:
        raise _disagreement(listed, model, "they list different images")
    ours, theirs = (np.array([photograph.camera_to_world for photograph in side]) for side in zip(*pairs, strict=True))
    # A first fit by medians finds the cameras that agree best, and those give the second.
    errors = _alignment(theirs, ours, np.arange(len(pairs)), np.median)[-1]
    turn, scale, shift, errors = _alignment(theirs, ours, errors.argsort()[: max(3, len(pairs) * 3 // 4)], np.mean)
    errors = np.maximum(errors, [abs(first.lens.zoom / second.lens.zoom - 1) for first, second in pairs])
    differing = [first.name for (first, _), error in zip(pairs, errors, strict=True) if not error <= TOLERANCE]
    if len(differing) > MOST_DIFFERING * len(pairs):
        raise _disagreement(listed, model, f"they have different cameras for {pairs[errors.argmax()][0].name}")
    listed = without(listed, dict.fromkeys(differing, f"{listed.source.name} and the model disagree on the camera"))
    has_tracks = any(len(each.point_ids) for each in model.photographs)
    if len(listed.points) and not (has_tracks and len(listed.points) == len(model.points)):
        return listed
    photographs = [
        replace(photograph, point_ids=twin.point_ids, rays=twin.rays)
        if (twin := twins.get(photograph.path))
        else photograph
        for photograph in listed.photographs
    ]
    points = scale * model.points @ turn.as_matrix().T + shift
    source = model.points_source or model.source
    return replace(listed, photographs=photographs, points=points, colours=model.colours, points_source=source)


def _alignment(
    poses: np.ndarray, targets: np.ndarray, fitted: np.ndarray, average: Callable[..., np.ndarray]
) -> tuple[Rotation, float, np.ndarray, np.ndarray]:
    """The turn, scale and shift between two worlds by some of the cameras, and how far each stays from its target.

    The turn comes from the orientations, since centres along a straight line would leave it open.
    """
    turns = Rotation.from_matrix(targets[:, :3, :3] @ poses[:, :3, :3].transpose(0, 2, 1))
    turn = turns[fitted].mean()
    centres, wanted = turn.apply(poses[:, :3, 3]), targets[:, :3, 3]
    own, spread = (average(np.linalg.norm(x[fitted] - average(x[fitted], 0), axis=1)) for x in (centres, wanted))
    with np.errstate(all="ignore"):
        scale = float(spread / own)
        shift = average((wanted - scale * centres)[fitted], 0)
        distances = np.linalg.norm(scale * centres + shift - wanted, axis=1) / spread
    return turn, scale, shift, np.maximum(distances, (turns * turn.inv()).magnitude())


def _disagreement(listed: Capture, model: Capture, cause: str) -> UserError:
    return UserError(f"{listed.source} and {model.source} disagree: {cause}. Give --data the one that is right.")
