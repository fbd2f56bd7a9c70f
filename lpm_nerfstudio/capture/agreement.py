"""A folder with both a list of cameras and a COLMAP model, as `ns-process-data` leaves it."""

from dataclasses import replace

import numpy as np
from scipy.spatial.transform import Rotation

from lpm_nerfstudio.capture.checks import MIN_IMAGES
from lpm_nerfstudio.capture.scene import Capture, Photograph
from lpm_nerfstudio.errors import UserError

TOLERANCE = 0.03
"""In radians, as a share of the cameras' spread, and as a share of the focal length."""


def combined(listed: Capture, model: Capture) -> Capture:
    """The list, which people edit, with the model's points and tracks unless it has other points of its own."""
    twins = {photograph.path: photograph for photograph in model.photographs}
    pairs = [(photograph, twins[photograph.path]) for photograph in listed.photographs if photograph.path in twins]
    if len(pairs) < MIN_IMAGES:
        raise _disagreement(listed, model, "they list different images")
    ours, theirs = (np.array([photograph.camera_to_world for photograph in side]) for side in zip(*pairs, strict=True))
    turn, scale, shift, errors = _alignment(theirs, ours)
    errors = np.maximum(errors, [abs(_zoom(first) / _zoom(second) - 1) for first, second in pairs])
    if errors.max() > TOLERANCE:
        raise _disagreement(listed, model, f"they have different cameras for {pairs[errors.argmax()][0].name}")
    if len(listed.points) not in (0, len(model.points)):
        return listed
    photographs = [
        replace(photograph, point_ids=twin.point_ids, rays=twin.rays)
        if (twin := twins.get(photograph.path))
        else photograph
        for photograph in listed.photographs
    ]
    return replace(
        listed, photographs=photographs, points=scale * turn.apply(model.points) + shift, colours=model.colours
    )


def _alignment(poses: np.ndarray, targets: np.ndarray) -> tuple[Rotation, float, np.ndarray, np.ndarray]:
    """The turn, scale and shift between two worlds, and how far each camera stays from its target.

    The turn comes from the orientations, since centres along a straight line would leave it open.
    """
    turns = Rotation.from_matrix(targets[:, :3, :3] @ poses[:, :3, :3].transpose(0, 2, 1))
    turn = turns.mean()
    centres, wanted = turn.apply(poses[:, :3, 3]), targets[:, :3, 3]
    spread = np.linalg.norm(wanted.std(0))
    scale = float(spread / np.linalg.norm(centres.std(0)))
    shift = wanted.mean(0) - scale * centres.mean(0)
    distances = np.linalg.norm(scale * centres + shift - wanted, axis=1) / spread
    return turn, scale, shift, np.maximum(distances, (turns * turn.inv()).magnitude())


def _zoom(photograph: Photograph) -> float:
    return photograph.lens.params[0] / photograph.lens.width


def _disagreement(listed: Capture, model: Capture, cause: str) -> UserError:
    return UserError(f"{listed.source} and {model.source} disagree: {cause}. Give --data the one that is right.")
