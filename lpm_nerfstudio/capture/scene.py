"""What every kind of capture is read into. Cameras follow OpenCV, and coordinates stay in double precision."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from lpm_nerfstudio.capture.lens import Lens

OPENCV_TO_OPENGL = np.diag([1.0, -1, -1, 1])
"""Turns the axes of a camera-to-world matrix, on its right, either way."""
_NAMES_SHOWN = 30
Item = TypeVar("Item")


@dataclass(frozen=True)
class Photograph:
    name: str
    """As the capture lists it, with forward slashes."""
    path: Path
    lens: Lens
    camera_to_world: np.ndarray
    """4 × 4."""
    upright: bool = True
    """Whether the lens is that of the picture as EXIF turns it, rather than of the stored pixels."""
    reduced_by: int = 1
    """If `path` is a ready-made reduced copy, by how much."""
    mask: Path | None = None
    mask_turns: int = 0
    """Quarter turns clockwise that bring the mask in line with the upright photograph."""
    splits: frozenset[str] = frozenset()
    """Which of "train", "val" and "test" the capture itself puts it in."""
    time: float | None = None
    """In the capture's own units as it is read, and from 0 to 1 once it is open."""
    point_ids: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """The rows of `Capture.points` that were seen in it."""
    rays: np.ndarray = field(default_factory=lambda: np.zeros((0, 3)))
    """The directions they were seen in, in the camera's frame."""
    video: Path | None = None
    """The video that it was taken from, if `path` is a frame in the cache."""

    @property
    def centre(self) -> np.ndarray:
        return self.camera_to_world[:3, 3]

    def without_tracks(self) -> "Photograph":
        return replace(self, point_ids=self.point_ids[:0], rays=self.rays[:0])

    def also_seeing(self, point_ids: np.ndarray, rays: np.ndarray) -> "Photograph":
        return replace(self, point_ids=np.append(self.point_ids, point_ids), rays=np.vstack([self.rays, rays]))


@dataclass(frozen=True)
class Georeference:
    input_to_metres: np.ndarray
    """A 4 × 4 similarity from the input's coordinates to metres with z up. With an origin, x is east and y north."""
    origin: tuple[float, float, float] | None = None
    """WGS84 latitude and longitude in degrees, and altitude in metres, of the point (0, 0, 0) of that frame."""


@dataclass(frozen=True)
class Capture:
    source: Path
    """The file or folder that the cameras came from."""
    kind: str
    """What it is, in words."""
    photographs: list[Photograph]
    points: np.ndarray = field(default_factory=lambda: np.zeros((0, 3)))
    colours: np.ndarray = field(default_factory=lambda: np.zeros((0, 3), np.uint8))
    input_to_world: np.ndarray = field(default_factory=lambda: np.eye(4))
    """From the coordinates that the user knows to those of the cameras and points here."""
    up: tuple[float, float, float] | None = None
    """The direction opposite to gravity among the cameras and points here, if it was measured."""
    georeference: Georeference | None = None
    poses_were_found: bool = False
    """Whether the poses were computed here, rather than brought by the user."""
    misplaced: tuple[Path, ...] = ()
    """The photographs whose poses, as they were brought, are folded against the rest."""
    notes: tuple[str, ...] = ()
    """What was left out or put right, for the user to read."""
    rejected: tuple[str, ...] = ()
    """The names of photographs that were left out for a fault. They still count when every eighth is held out."""
    points_source: Path | None = None
    """The file that the points came from, if that is not `source`."""
    rig_settings: tuple[int, int | None] | None = None
    """If `source` is a folder of videos, what `rig_frames` needs to take the same frames again."""


def note(what: str, names: Sequence[str]) -> tuple[str, ...]:
    """One line that tells the user which images something concerns, or none if there are no names."""
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return (f"{what} ({len(names):,}): {', '.join(names[:_NAMES_SHOWN])}{more}",) if names else ()


def skipped_note(names: Sequence[str]) -> tuple[str, ...]:
    return note("Skipped, because they are listed but not there", names)


def without(capture: Capture, faults: Mapping[str, str]) -> Capture:
    """Leaves out and names some photographs. `faults` says why, by name."""
    names: dict[str, list[str]] = {}
    for name, fault in sorted(faults.items()):
        names.setdefault(fault, []).append(name)
    notes = [line for fault in list(names)[:_NAMES_SHOWN] for line in note(f"Left out, because {fault}", names[fault])]
    notes += note("Left out for other faults", [name for each in list(names.values())[_NAMES_SHOWN:] for name in each])
    return replace(
        capture,
        photographs=[each for each in capture.photographs if each.name not in faults],
        rejected=(*capture.rejected, *faults),
        notes=(*capture.notes, *notes),
    )


def evenly(items: Sequence[Item], count: int) -> list[Item]:
    """At most `count` of them, spread from the first to the last."""
    return [items[index] for index in np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)]
