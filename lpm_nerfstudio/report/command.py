"""What `ns-lpm report` does, from runs to a page."""

from pathlib import Path

import torch

from lpm_nerfstudio.matching.instants import groups_to_match
from lpm_nerfstudio.plugin.output_file import output_file
from lpm_nerfstudio.plugin.runs.files import METRICS
from lpm_nerfstudio.plugin.scores import image_scores
from lpm_nerfstudio.plugin.stored_run import StoredRun, checked_config, mean_scores
from lpm_nerfstudio.report.chapter import examine, short_names
from lpm_nerfstudio.report.curves import History, read_history
from lpm_nerfstudio.report.page import Entry, Slide, render_page
from lpm_nerfstudio.report.survey import Scene

_PARTS_OF_A_RUNS_NAME = 3  # experiment, method and timestamp


def write_report(given: list[Path], path: Path) -> None:
    configs = [checked_config(each) for each in given]
    folders = [config.resolve().parent for config in configs]
    histories = [read_history(folder / METRICS) for folder in folders]
    labels = short_names(folders, _PARTS_OF_A_RUNS_NAME)
    with output_file(path) as file:
        entries = [_entry(*run) for run in zip(configs, labels, histories, strict=True)]
        file.write(render_page(entries))
    print(f"Wrote {path}: {path.stat().st_size / 1e6:.1f} MB.")


def _sampled(scene: Scene) -> Scene:
    """Of a long recording, only as many views are examined as matching would take."""
    chosen = torch.cat(groups_to_match(scene.shots.views.to("cpu"))).sort().values.tolist()
    trained = sum(index < scene.trained for index in chosen)
    return Scene(
        scene.gaussians, scene.shots.only(chosen), trained, lambda image, index: scene.expose(image, chosen[index])
    )


@torch.no_grad()
def _entry(config: Path, label: str, history: History) -> Entry:
    print(f"Examining {config.parent}", flush=True)
    run = StoredRun(config)
    gaussians, training, scored = run.gaussians_in, run.training, run.held_out
    chapter = examine(
        _sampled(Scene(gaussians, training + scored if run.holds_out else training, len(training), run.expose))
    )
    names = dict(zip(training.paths + scored.paths, short_names(training.paths + scored.paths), strict=True))
    as_scored, slides = Scene(gaussians, scored, 0, run.expose), []
    for index, file in enumerate(scored.paths):
        view = as_scored.compare(index)
        slides.append(Slide.of(names[file], image_scores(view.rendered, view.photograph, view.mask), view, len(scored)))
    scores = mean_scores([slide.scores for slide in slides])
    return Entry(label, run.steps, len(run.gaussians.means), scores, run.holds_out, history, slides, chapter)
