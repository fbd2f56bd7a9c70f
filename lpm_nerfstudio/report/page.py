"""Lays the runs out as one page."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined

from lpm_nerfstudio.plugin.pictures import embedded
from lpm_nerfstudio.report import coverage, pictures, places
from lpm_nerfstudio.report.chapter import Chapter
from lpm_nerfstudio.report.curves import History, plot_curves, run_colour
from lpm_nerfstudio.report.survey import Comparison

_LONGEST_SIDE = 1280
_FULL_SIZE_SLIDES = 24
"""With more held-out views than this their pictures shrink, so that the file stops growing."""


@dataclass(frozen=True)
class Slide:
    """One held-out view of one run."""

    name: str
    scores: dict[str, float]
    photograph: str
    rendered: str
    errors: str

    @staticmethod
    def of(name: str, scores: dict[str, float], view: Comparison, among: int) -> "Slide":
        side = round(_LONGEST_SIDE * min(1, math.sqrt(_FULL_SIZE_SLIDES / among)))
        images = view.photograph, view.rendered, pictures.heat_map(view.errors)
        return Slide(name, scores, *(embedded(image, side) for image in images))


@dataclass(frozen=True)
class Entry:
    """One run."""

    label: str
    steps: int
    gaussians: int
    scores: dict[str, float]
    is_held_out: bool
    """Whether the scored views were kept from training."""
    history: History
    slides: list[Slide]
    chapter: Chapter


def render_page(entries: list[Entry]) -> bytes:
    environment = Environment(
        loader=PackageLoader("lpm_nerfstudio.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("report.html").render(
        runs=entries,
        colour=run_colour,
        curves=plot_curves([entry.history for entry in entries]),
        rows=_side_by_side(entries),
        heat_scale=pictures.heat_scale(),
        full_error=pictures.FULL_ERROR,
        enough_cameras=coverage.ENOUGH_CAMERAS,
        same_side=coverage.SAME_SIDE,
        wrong_above=places.WRONG_ABOVE,
    )
    return page.encode(errors="replace")  # A file's name need not be Unicode.


def _side_by_side(entries: list[Entry]) -> list[dict[int, Slide]]:
    """For each photograph, its slide in each run that has one. The faces of a panorama share a name."""
    rows: dict[tuple[str, int], dict[int, Slide]] = defaultdict(dict)
    for run, entry in enumerate(entries):
        faces: Counter[str] = Counter()
        for slide in entry.slides:
            rows[slide.name, faces[slide.name]][run] = slide
            faces[slide.name] += 1
    return list(rows.values())
