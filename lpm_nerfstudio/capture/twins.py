"""One picture saved twice, as HEIC and JPEG for instance, must not be both trained on and held out."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

from lpm_nerfstudio.capture.images import HEIF_SUFFIXES, read_header, same_shape, thumbnail
from lpm_nerfstudio.capture.scene import Capture, Photograph, note
from lpm_nerfstudio.capture.visibility import typical_depth

_SAME_POSE = 0.004
"""In radians, and as a share of the distance to the scene."""
_SAME_PIXELS = 3
"""The mean difference between thumbnails, in levels of 255."""


def twins_note(names: list[str]) -> tuple[str, ...]:
    return note("Left out, because they are copies of others", names)


def twins_by_name(paths: list[Path]) -> set[Path]:
    """The lesser of each two files that have one name, different suffixes and the same picture."""
    namesakes: dict[str, dict[str, Path]] = defaultdict(dict)
    twins = set()
    for path in paths:
        formats = namesakes[path.stem.casefold()]
        twin = next((each for key, each in formats.items() if key != path.suffix and _same_picture(each, path)), None)
        formats[path.suffix] = path
        if twin:
            twins.add(lesser := min(path, twin, key=_merit))
            del formats[lesser.suffix]
    return twins


def without_twins(capture: Capture) -> Capture:
    """Under any names: twins have the same pose and time, so only those photographs need be compared."""
    photographs = capture.photographs
    poses = np.array([each.camera_to_world for each in photographs])
    unit = typical_depth(capture) or np.ptp(poses[:, :3, 3], axis=0).max()
    times = np.unique([each.time or 0 for each in photographs], return_inverse=True)[1]
    keys = np.column_stack([poses[:, :3, 3] / unit, poses[:, :3, 2], times])
    _, neighbours = KDTree(keys).query(keys, 4, distance_upper_bound=_SAME_POSE)
    twins: set[str] = set()
    for index, other in zip(*np.nonzero(neighbours < np.arange(len(keys))[:, None]), strict=True):
        pair = photographs[index], photographs[neighbours[index, other]]
        if not {each.name for each in pair} & twins and _may_be_twins(*pair) and _same_picture(*(p.path for p in pair)):
            twins.add(min(pair, key=lambda each: ("test" in each.splits, _merit(each.path))).name)
    kept = [each for each in photographs if each.name not in twins]
    return replace(capture, photographs=kept, notes=capture.notes + twins_note(sorted(twins)))


def _may_be_twins(first: Photograph, second: Photograph) -> bool:
    """A camera that pauses takes pictures that are much alike, but it saves them all in one way."""
    ways = {(each.path.parent, each.path.suffix, each.lens.size) for each in (first, second)}
    return len(ways) > 1 or first.path.stat().st_size == second.path.stat().st_size


def _same_picture(first: Path, second: Path) -> bool:
    one, other = read_header(first), read_header(second)
    if not same_shape(one.size, other.size):
        return False
    if first.stem == second.stem and one.taken and (one.taken, one.device) == (other.taken, other.device):
        return first.suffix != second.suffix  # HEIC is slow to decode. A rig's cameras fire together, in one format.
    return np.abs((thumbnail(first, (64, 64)) - thumbnail(second, (64, 64))).mean(-1)).mean() < _SAME_PIXELS


def _merit(path: Path) -> tuple[int, bool, int]:
    """The larger picture, else the one that is quicker to read, else the shorter name, which is the original's."""
    return max(read_header(path).size), path.suffix.lower() not in HEIF_SUFFIXES, -len(path.name)
