"""Opens a trained run for the commands that make something from it, and hands it over in the core's terms."""

import math
from collections.abc import Sequence
from copy import copy
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import cast

import numpy as np
import torch
from nerfstudio.data.datasets.base_dataset import InputDataset
from nerfstudio.utils.eval_utils import eval_setup
from nerfstudio.utils.rich_utils import CONSOLE

from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.matching.images import MaskedImage
from lpm_nerfstudio.plugin.cameras import to_views
from lpm_nerfstudio.plugin.photographs import photograph_of
from lpm_nerfstudio.plugin.pipeline import LpmPipeline
from lpm_nerfstudio.plugin.posed_images import PosedImages
from lpm_nerfstudio.plugin.run_config import LpmTrainerConfig
from lpm_nerfstudio.plugin.runs.files import CONFIG, read_settings
from lpm_nerfstudio.plugin.scores import image_scores
from lpm_nerfstudio.render.loss import Image
from lpm_nerfstudio.render.types import Gaussians
from lpm_nerfstudio.views import Views

_SAME_INSTANT = 1e-4
_COVERED = 0.95


class StoredRun:
    """A run at its latest checkpoint. No photograph is read until one is asked for."""

    def __init__(self, config_or_folder: Path, pipeline: LpmPipeline | None = None) -> None:
        """`pipeline` is the run's, if one of nerfstudio's commands has loaded it already."""
        path = checked_config(config_or_folder)
        if pipeline is None:
            with CONSOLE.capture():
                pipeline = cast(LpmPipeline, eval_setup(path)[1])
        self.pipeline, self.model = pipeline, pipeline.model.requires_grad_(False)
        self.folder, self.steps = path.parent, self.model.step + 1
        self.dome, self._data = self.model.dome, self.pipeline.datamanager
        self.time = 0.0 if self.pipeline.moves else None
        """The instant that `gaussians` and `scores` are of. None if the Gaussians do not move."""

    def at(self, time: float) -> "StoredRun":
        if self.time is None:
            raise UserError(
                f"The Gaussians of {self.folder} do not move. Leave out --time and --frames, or train "
                "splatfacto-lpm-spacetime."
            )
        run = copy(self)
        run.time = time
        vars(run).pop("gaussians", None)
        return run

    @cached_property
    def gaussians(self) -> Gaussians:
        """As the host draws them, without the harmonics that training has not reached."""
        model = self.model
        shapes = model.host.shapes(model.gauss_params, None if self.time is None else torch.tensor(self.time))
        gaussians = Gaussians(**shapes, base_colours=model.shs_0, harmonics=model.shs_rest)
        return gaussians.up_to_degree(model.step // (model.config.sh_degree_interval or 1))

    def gaussians_in(self, view: Views) -> Gaussians:
        """At the view's own time."""
        return self.gaussians if self.time is None or view.times is None else self.at(float(view.times)).gaussians

    @cached_property
    def training(self) -> PosedImages:
        return self._images(self._data.train_dataset, "cached_train", self.pipeline.training_views())

    @cached_property
    def held_out(self) -> PosedImages:
        """The views that `ns-eval` scores."""
        dataset = self._data.eval_dataset
        return self._images(dataset, "cached_eval", to_views(dataset.cameras.to(self.model.device)))

    @property
    def scored(self) -> PosedImages:
        """The held-out views that `gaussians` can be compared with."""
        return self.held_out.only(self._scored_indices)

    @property
    def _scored_indices(self) -> list[int]:
        if self.time is None or (times := self.held_out.views.times) is None:
            return list(range(len(self.held_out)))
        return ((times - self.time).abs() < _SAME_INSTANT).nonzero()[:, 0].tolist()

    @property
    def holds_out(self) -> bool:
        """With `--eval-mode all` the scored views were trained on."""
        return set(self.held_out.paths).isdisjoint(self.training.paths)

    def expose(self, rendered: Image, training_view: int) -> Image:
        """Gives a rendering the exposure and blur that training found in a view."""
        return self.through_bilateral_grid(
            self.model.corrections.as_photographed(training_view, rendered), training_view
        )

    def through_bilateral_grid(self, rendered: Image, training_view: int) -> Image:
        if not self.model.config.use_bilateral_grid:
            return rendered
        return self.model._apply_bilateral_grid(rendered[None], training_view, *rendered.shape[:2])[0]

    @property
    def dataparser_transform(self) -> np.ndarray:
        """The 3 × 4 matrix from the capture's coordinates to training's, scale included."""
        outputs = self._data.train_dataparser_outputs
        return outputs.dataparser_scale * np.asarray(outputs.dataparser_transform, float)[:3]

    @torch.no_grad()
    def scores(
        self, gaussians: Gaussians, *, by_host: bool = False, antialiased: bool = False, within: Gaussians | None = None
    ) -> dict[str, float]:
        """As a viewer would draw a file of them or, `by_host`, as `ns-eval` would if they were the run's.

        With `within`, only the pixels that those Gaussians cover count.
        """
        host = self.scored
        images = host if by_host else host.as_viewer(antialiased)
        per_view = []
        for index, view in enumerate(self._scored_indices):
            drawn, exposure = images.draw(gaussians, index), self.model.corrections.held_out_exposure(view)
            rendered = exposure.apply(drawn.colour, drawn.alpha, images.background)
            photograph, mask = images.photograph(index)
            if within is not None:
                mask = mask * (host.draw(within, index).alpha > _COVERED)
            per_view.append(image_scores(rendered, photograph, mask))
        return mean_scores(per_view)

    def _images(self, dataset: InputDataset, cache: str, views: Views) -> PosedImages:
        def read(index: int) -> MaskedImage:
            return photograph_of(getattr(self._data, cache)[index])

        model = self.model
        antialiased = model.config.rasterize_mode == "antialiased"
        return PosedImages(dataset.image_filenames, views, read, model._get_background_color(), antialiased, model.draw)


def mean_scores(per_view: Sequence[dict[str, float]]) -> dict[str, float]:
    """A view that is wholly masked, as the floor of a panorama may be, has no error and is not counted."""
    shown = [scores for scores in per_view if scores["psnr"] != math.inf]
    return {name: fmean(scores[name] for scores in shown) for name in (shown[0] if shown else ())}


def checked_config(given: Path) -> Path:
    """`eval_setup` would answer each of these with a traceback."""
    path = given / CONFIG if given.is_dir() else given
    if not path.is_file():
        raise UserError(f"There is no {path}. Give --load-config the {CONFIG} that ns-train named when it finished.")
    if path.suffix == ".ckpt":
        raise UserError(f"{path} is a checkpoint. Give --load-config its run's {CONFIG}, or the run's folder.")
    settings = read_settings(path)
    if not isinstance(settings, LpmTrainerConfig):
        raise UserError(
            f"{path} is a run of {settings.method_name}, not of a splatfacto-lpm method. A Splatfacto run becomes one "
            "with: ns-train splatfacto-lpm --load-dir and its folder."
        )
    return path
