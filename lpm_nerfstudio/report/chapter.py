"""All that the page says about one run's capture: its faults, and the zones that stayed wrong."""

import os
from dataclasses import dataclass
from pathlib import Path

from lpm_nerfstudio.plugin.pictures import embedded
from lpm_nerfstudio.report import pictures
from lpm_nerfstudio.report.faults import Diagnosis, Fault, diagnose
from lpm_nerfstudio.report.features import link_views
from lpm_nerfstudio.report.places import Place, wrong_places
from lpm_nerfstudio.report.survey import Scene, Survey, take_survey

_MOST_PICTURES = 8
"""For each fault. The other photographs are only named."""
_SIDE = 400


@dataclass(frozen=True)
class Suspect:
    """A photograph that has a fault."""

    view: int
    picture: str | None


@dataclass(frozen=True)
class ShownPlace:
    place: Place
    cause: Fault | None
    exposure: float
    overview: str
    photograph: str
    rendered: str


@dataclass(frozen=True)
class Chapter:
    names: list[str]
    trained: int
    diagnosis: Diagnosis
    suspects: dict[Fault, list[Suspect]]
    """Of the faults that were found."""
    places: list[ShownPlace]
    has_matches: bool


def examine(scene: Scene) -> Chapter:
    survey = take_survey(scene)
    links = link_views(survey, scene.shots.read)
    diagnosis, matches = diagnose(survey, links, scene.trained), links.verified(survey.views[: scene.trained])
    suspects = {fault: _suspects(scene, diagnosis, fault) for fault, views in diagnosis.faults.items() if views}
    places = [_shown(place, scene, survey, diagnosis) for place in wrong_places(scene, survey, matches)]
    return Chapter(short_names(scene.shots.paths), scene.trained, diagnosis, suspects, places, len(matches) > 0)


def short_names(paths: list[Path], parts: int = 1) -> list[str]:
    """Without the folders that all share, but of at least so many parts."""
    shared = os.path.commonpath([Path(*path.parts[: max(1, len(path.parts) - parts)]) for path in paths])
    return [str(path.relative_to(shared)) for path in paths]


def _suspects(scene: Scene, diagnosis: Diagnosis, fault: Fault) -> list[Suspect]:
    def picture(index: int) -> str:
        view = scene.compare(index)
        images = {
            "pose": view.photograph.lerp(view.rendered, 0.5),
            "blur": view.photograph,
            "coverage": pictures.tinted(view.photograph, diagnosis.thin[index]),
        }
        return embedded(images[fault], _SIDE)

    views = diagnosis.faults[fault]
    return [Suspect(view, picture(view) if rank < _MOST_PICTURES else None) for rank, view in enumerate(views)]


def _shown(place: Place, scene: Scene, survey: Survey, diagnosis: Diagnosis) -> ShownPlace:
    camera, view = survey.views[place.worst_view], scene.compare(place.worst_view)
    local = camera.to_camera(place.centre)
    window = pictures.window(view.photograph, camera.to_pixels(local[:2] / local[2]))
    images = pictures.spotlit(view.photograph, window), view.photograph[window], view.rendered[window]
    shown = (embedded(image, _SIDE) for image in images)
    return ShownPlace(place, _cause(place, diagnosis), view.exposure, *shown)


def _cause(place: Place, diagnosis: Diagnosis) -> Fault | None:
    """One bad photograph does not explain a place that is wrong in most of the others too."""
    fault = next((fault for fault, views in diagnosis.faults.items() if place.worst_view in views), None)
    return fault if 2 * (place.wrong_in - 1) < place.seen_by else None
