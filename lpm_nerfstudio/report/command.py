"""What `ns-lpm report` does, from runs to a page."""

import math
import os
from pathlib import Path

import torch
from torch import Tensor

from lpm_nerfstudio.photographs.config import PhotographsConfig
from lpm_nerfstudio.photographs.corrections import Corrections
from lpm_nerfstudio.photographs.findings import Finding, most_notable
from lpm_nerfstudio.plugin.cameras import Pinhole
from lpm_nerfstudio.plugin.output_file import output_file
from lpm_nerfstudio.plugin.pictures import embedded
from lpm_nerfstudio.plugin.runs.files import CONFIG, METRICS, read_settings
from lpm_nerfstudio.plugin.scores import image_scores
from lpm_nerfstudio.plugin.stored_run import StoredRun, checked_config, mean_scores
from lpm_nerfstudio.plugin.viewer.tracer import Tracer
from lpm_nerfstudio.report import figures
from lpm_nerfstudio.report.page import Entry, Slide, render_page
from lpm_nerfstudio.report.places import wrong_places
from lpm_nerfstudio.report.survey import Comparison, Survey
from lpm_nerfstudio.report.verdict import Evidence
from lpm_nerfstudio.views import Matches

_PARTS_OF_A_RUNS_NAME = 3  # experiment, method and timestamp
_LONGEST_SIDE = 1280
_FULL_SIZE_SLIDES = 24
"""With more held-out views than this their pictures shrink, so that the file stops growing."""
_MOST_PICTURES = 10
_MOST_TRACED_VIEWS = 48


def write_report(given: list[Path], path: Path) -> None:
    configs = [checked_config(each) for each in given]
    folders = [config.resolve().parent for config in configs]
    histories = [figures.read_history(folder / METRICS) for folder in folders]
    labels = _short_names(folders, _PARTS_OF_A_RUNS_NAME)
    with output_file(path) as file:
        entries = [_entry(*run) for run in zip(configs, labels, histories, strict=True)]
        file.write(render_page(entries))
    print(f"Wrote {path}: {path.stat().st_size / 1e6:.1f} MB.")


@torch.no_grad()
def _entry(config: Path, label: str, history: figures.History) -> Entry:
    print(f"Examining {config.parent}", flush=True)
    run = StoredRun(config)
    names = _short_names(run.training.paths + run.held_out.paths)
    slides = [_slide(run, index, name) for index, name in enumerate(names[len(run.training) :])]
    scores = mean_scores([slide.scores for slide in slides])
    tracer = Tracer(run.pipeline)
    evidence = _evidence(run, tracer.matches, scores.get("gain_fitted_psnr") if run.holds_out else None)
    survey, findings = evidence.survey, evidence.findings
    places = wrong_places(tracer.trace(_MOST_TRACED_VIEWS), survey)

    def picture(view: int, marked: Tensor) -> str:
        return figures.tinted(Comparison.of(run, view).photograph, marked)

    notable = [*evidence.misfits, *(view for view in most_notable(findings) if view not in evidence.misfits)]
    hidden, scene = run.model.corrections.hidden, run.dome.left_out_of(run.gaussians)
    return Entry(
        label,
        scores,
        run.holds_out,
        history,
        slides,
        evidence,
        names,
        map=figures.map_from_above(scene, survey, evidence.marks, evidence.folded + evidence.misfits),
        marks={view: picture(view, survey.thin[survey.view_ids.index(view)]) for view in evidence.marks},
        notable={view: picture(view, hidden[view]) if i < _MOST_PICTURES else None for i, view in enumerate(notable)},
        places=[(place, figures.close_ups(place, run)) for place in places],
    )


def _slide(run: StoredRun, index: int, name: str) -> Slide:
    view = Comparison.of(run, index, held_out=True)
    side = round(_LONGEST_SIDE * min(1, math.sqrt(_FULL_SIZE_SLIDES / len(run.held_out))))
    pictures = (embedded(image, side) for image in (view.photograph, view.rendered, figures.heat_map(view.errors)))
    return Slide(name, image_scores(view.rendered, view.photograph, view.mask), *pictures)


def _evidence(run: StoredRun, matches: Matches, held_out_psnr: float | None) -> Evidence:
    survey, data = Survey.of(run), run.pipeline.datamanager
    is_corrected = bool(run.model.corrections.log_gains.any())
    trained = run.pipeline.findings()
    findings = [trained[view] for view in survey.view_ids] if is_corrected else _find_now(run, survey)
    misplaced = set(map(Path, data.train_dataparser_outputs.metadata.get("misplaced", [])))
    return Evidence(
        survey,
        dict(zip(survey.view_ids, findings, strict=True)),
        is_corrected,
        run.model.config.photographs.exposure,
        matches.views.flatten().bincount(minlength=len(run.training)).cpu(),
        folded=[view for view, path in enumerate(run.training.paths) if path in misplaced],
        held_out_psnr=held_out_psnr,
        steps=run.steps,
        planned_steps=read_settings(run.folder / CONFIG).max_num_iterations,
        gaussians=len(run.gaussians),
        cap=run.model.config.max_gs_num,
    )


def _find_now(run: StoredRun, survey: Survey) -> list[Finding]:
    """For a run that did not examine its photographs as it trained."""
    model, photographs, views = run.model, run.pipeline.datamanager.cached_train, survey.views.to(run.model.device)
    found = Corrections(PhotographsConfig(exposure=True, blur=True), len(views)).to(model.device)
    pinholes = [Pinhole.of_view(views[row], model.device) for row in range(len(views))]
    found.survey(views, lambda row: model.comparison(pinholes[row], photographs[survey.view_ids[row]]))
    return found.findings(views)


def _short_names(paths: list[Path], parts: int = 1) -> list[str]:
    """Without the folders that all share, but of at least so many parts."""
    shared = os.path.commonpath([Path(*path.parts[: max(1, len(path.parts) - parts)]) for path in paths])
    return [str(path.relative_to(shared)) for path in paths]
