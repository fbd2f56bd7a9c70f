"""Lays the runs out as one page."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined

from lpm_nerfstudio.report import figures, places, survey
from lpm_nerfstudio.report.verdict import Evidence


@dataclass(frozen=True)
class Slide:
    """One held-out view of one run."""

    name: str
    scores: dict[str, float]
    photograph: str
    rendered: str
    errors: str


@dataclass(frozen=True)
class Entry:
    """One run. Its pictures are data URIs."""

    label: str
    scores: dict[str, float]
    is_held_out: bool
    """Whether the scored views were kept from training."""
    history: figures.History
    slides: list[Slide]
    evidence: Evidence
    names: list[str]
    """Of the training views."""
    map: str
    marks: dict[int, str]
    notable: dict[int, str | None]
    """The training views with something to remark on, the worst first and with a picture."""
    places: list[tuple[places.Place, list[str]]]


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
        colour=figures.run_colour,
        curves=figures.plot_curves([entry.history for entry in entries]),
        rows=_side_by_side(entries),
        heat_scale=figures.heat_scale(),
        full_error=figures.FULL_ERROR,
        enough_cameras=survey.ENOUGH_CAMERAS,
        same_side=survey.SAME_SIDE,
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
