"""The zones to show: those of training's latest round, or those traced on request."""

from functools import cached_property

import torch

from lpm_nerfstudio.density.lpm import Round
from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.matching.instants import groups_to_match
from lpm_nerfstudio.plugin.pipeline import LpmPipeline
from lpm_nerfstudio.plugin.pyramid import as_floats
from lpm_nerfstudio.views import Matches
from lpm_nerfstudio.zones.error_maps import ErrorMaps, error_map
from lpm_nerfstudio.zones.zones import Zones, find_zones


def worst_zones(zones: Zones) -> list[int]:
    """By the error summed over the region, so that one noisy patch does not come first."""
    return (zones.errors * zones.areas).argsort(descending=True, stable=True).tolist()


class Tracer:
    """It changes nothing that training depends on."""

    def __init__(self, pipeline: LpmPipeline) -> None:
        self._pipeline, self._strategy = pipeline, pipeline.model.strategy
        self._requested: Round | None = None
        self._superseded: Round | None = None

    @property
    def latest(self) -> Round | None:
        trained = self._strategy.last_round
        return self._requested if trained is self._superseded else trained

    @torch.no_grad()
    def trace(self, most_views: int = 16) -> Zones:
        """Finds zones in views spread over the capture, and repairs none. Training must be between steps."""
        matches, views = self.matches, self._pipeline.training_views()
        matched = torch.cat(groups_to_match(views.to("cpu")))
        searched = matched[torch.linspace(0, len(matched) - 1, min(len(matched), most_views)).round().long()].tolist()
        zones = find_zones(ErrorMaps.stack([self._error_map(view) for view in searched]), matches, views)
        nowhere = torch.empty(0, 3)
        self._requested, self._superseded = Round(zones, nowhere, nowhere, nowhere, nowhere), self._strategy.last_round
        return zones

    @cached_property
    def matches(self) -> Matches:
        """Training's own, or else those that it would have used."""
        data, device = self._pipeline.datamanager, self._pipeline.device
        if problem := getattr(data.train_dataset, "problem", None):
            raise UserError(f"{problem} If the capture has moved, put LPM_DATA=/its/new/path before the command.")
        if self._strategy.lpm is not None:
            return self._strategy.lpm.matches
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):  # Building a matcher draws.
            return data.match_training_views().to(device)

    def _error_map(self, view: int) -> dict:
        pipeline, settings = self._pipeline, self._pipeline.model.config.lpm
        pinhole, outputs = pipeline.training_pinhole(view), pipeline.render_training_view(view)
        item = pipeline.datamanager.cached_train[view]
        photograph = as_floats(item["image"].to(pipeline.device))
        mask = as_floats(item["mask"].to(pipeline.device)) if "mask" in item else None
        rendered, photograph, mask = pipeline.model.corrections.correct(view, outputs["rgb"], photograph, mask)
        return error_map(
            view,
            pinhole.world_to_camera,
            pinhole.intrinsics,
            rendered,
            pipeline.model.composite_with_background(photograph, outputs["background"]),
            mask,
            **settings.error_limits,
        )
