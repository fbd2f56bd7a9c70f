"""Connects `photographs` to a pipeline: its cameras, its photographs and its training loop."""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from nerfstudio.cameras.cameras import Cameras

from lpm_nerfstudio.photographs.corrections import survey_steps
from lpm_nerfstudio.plugin.cameras import Pinhole, to_views
from lpm_nerfstudio.plugin.photographs import photograph_of
from lpm_nerfstudio.plugin.runs.cameras import StoredParser
from lpm_nerfstudio.render.threads import on_free_cores
from lpm_nerfstudio.views import Views

if TYPE_CHECKING:
    from lpm_nerfstudio.plugin.datamanager import LpmDatamanager
    from lpm_nerfstudio.plugin.pipeline import LpmPipeline

_ROUGH_SHARE = 1 / 3  # of the run, in which the scene is too coarse for a survey to need every pixel


def prepare(pipeline: "LpmPipeline") -> None:
    """Adjusts inexact cameras, unless they are a stored run's, and tells the model which views are held out."""
    data, config = pipeline.datamanager, pipeline.model.config
    if config.photographs.poses and config.lpm.enabled and not isinstance(data.dataparser, StoredParser):
        with on_free_cores():
            _adjust_cameras(data)
    datasets = data.train_dataset, data.eval_dataset
    training, held_out = (to_views(each.cameras) for each in datasets)
    first, second = (torch.tensor(each.metadata.get("exposures", [torch.nan] * len(each))) for each in datasets)
    turn_of = {
        name: turn for turn, name in enumerate(sorted({*datasets[0].image_filenames, *datasets[1].image_filenames}))
    }
    own, theirs = (torch.tensor([float(turn_of[name]) for name in each.image_filenames]) for each in datasets)
    pipeline.model.corrections.use_held_out(training, held_out, (first, second), (own, theirs))


def planned_surveys(pipeline: "LpmPipeline", run_length: int) -> set[int]:
    model = pipeline.model
    if not model.corrections.needs_surveys:
        return set()
    capture = model.num_train_data, model.share_in_view, model.corrections.is_troubled
    return survey_steps(run_length, *capture, model.strategy.views_per_step)


@torch.no_grad()
def survey_if_due(pipeline: "LpmPipeline", step: int, run_length: int, last_length: int) -> None:
    """Every rank surveys for itself. A timed run may have had another length at the last step, which moves them."""
    model, photographs = pipeline.model, pipeline.datamanager.cached_train
    due = sum(each <= step for each in planned_surveys(pipeline, run_length))
    if due <= sum(each < step for each in planned_surveys(pipeline, last_length)):
        return
    views, is_rough = pipeline.training_views(), step < _ROUGH_SHARE * run_length
    with model.drawing_every_view():
        model.corrections.survey(
            views, lambda i: model.comparison(Pinhole.of_view(views[i], model.device), photographs[i], is_rough)
        )


def _adjust_cameras(data: "LpmDatamanager") -> None:
    from lpm_nerfstudio.photographs.poses import adjust
    from lpm_nerfstudio.photographs.tracks import find_tracks

    views, metadata = to_views(data.train_dataset.cameras), data.train_dataparser_outputs.metadata
    if views.times is not None or len(views) < 3:  # What moves is at no one place.
        return
    tracks = given = metadata.get("tracks")
    if given is None:
        tracks = find_tracks(views, lambda i: photograph_of(data.cached_train[i]), metadata.get("points3D_xyz"))
    if tracks is None or (adjustment := adjust(views, tracks)) is None:
        return
    before, after = adjustment.errors
    print(f"Adjusted the cameras, which were inexact: features were {before:.1f} px off, and are now {after:.1f}.")
    held_out = to_views(data.eval_dataset.cameras)
    for dataset, old, new in (
        (data.train_dataset, views, adjustment.after),
        (data.eval_dataset, held_out, adjustment.carried(held_out)),
    ):
        for cameras in dataset.cameras, dataset._dataparser_outputs.cameras:  # The run stores the second.
            _move(cameras, old, new)
    found: dict = {"poses_moved": adjustment.moved.tolist()}
    if given is not None:
        zooms = adjustment.after.focal_lengths / views.focal_lengths
        found["tracks"] = replace(given, points=given.points / zooms[given.views])
    for each in metadata, data.train_dataset.metadata, data.train_dataset._dataparser_outputs.metadata:
        each.update(found)


def _move(cameras: Cameras, old: Views, new: Views) -> None:
    right, down, forward = new.rotations.unbind(-2)
    cameras.camera_to_worlds = torch.stack([right, -down, -forward, new.centres], dim=-1)
    across, downward = (new.focal_lengths / old.focal_lengths).split(1, dim=-1)
    cameras.fx, cameras.fy = cameras.fx * across, cameras.fy * downward
