"""Nerfstudio's pipeline, as `ns-train` and the commands that open a run need it."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from nerfstudio.cameras.cameras import Cameras
from nerfstudio.engine.callbacks import TrainingCallback, TrainingCallbackAttributes, TrainingCallbackLocation
from nerfstudio.pipelines.base_pipeline import VanillaPipeline
from torch import Tensor

from lpm_nerfstudio.density.population import finite_rows
from lpm_nerfstudio.density.rig import Rig
from lpm_nerfstudio.errors import UserError, exit_on_user_error
from lpm_nerfstudio.health import require_gsplat
from lpm_nerfstudio.photographs.findings import Finding
from lpm_nerfstudio.plugin import corrections
from lpm_nerfstudio.plugin.cameras import Pinhole, to_views
from lpm_nerfstudio.plugin.compat import quicken_exit
from lpm_nerfstudio.plugin.datamanager import LpmDatamanager
from lpm_nerfstudio.plugin.model import LpmModel
from lpm_nerfstudio.plugin.run_config import LpmPipelineConfig
from lpm_nerfstudio.plugin.runs.checkpoints import GAUSSIANS
from lpm_nerfstudio.plugin.stock_commands import adapt_stock_command
from lpm_nerfstudio.render.scratch import release_scratch
from lpm_nerfstudio.views import Views


class LpmPipeline(VanillaPipeline):
    datamanager: LpmDatamanager
    model: LpmModel

    def __init__(self, config: LpmPipelineConfig, device: str, **kwargs: Any) -> None:
        if torch.device(device).type == "cuda":
            require_gsplat()
        quicken_exit()
        super().__init__(config, device, **kwargs)
        self.moves = self.model.host.moves
        self.datamanager.includes_time = self.moves  # which gives the viewer its slider
        if self.moves:
            self.datamanager.require_times()
        corrections.prepare(self)
        datasets = self.datamanager.train_dataset, self.datamanager.eval_dataset
        self.model.rig = Rig.of(*(to_views(each.cameras.to(self.device)) for each in datasets if len(each)))

    def get_training_callbacks(self, attributes: TrainingCallbackAttributes) -> list[TrainingCallback]:
        assert attributes.trainer is not None
        config = attributes.trainer.config
        last_length = config.max_num_iterations

        def survey(step: int) -> None:
            nonlocal last_length
            corrections.survey_if_due(self, step, config.max_num_iterations, last_length)
            last_length = config.max_num_iterations

        before = TrainingCallbackLocation.BEFORE_TRAIN_ITERATION
        return [*super().get_training_callbacks(attributes), TrainingCallback([before], survey)]

    def findings(self) -> list[Finding]:
        """What has been corrected in each training view."""
        dataset = self.datamanager.train_dataset
        return self.model.corrections.findings(to_views(dataset.cameras), dataset.metadata.get("poses_moved"))

    @exit_on_user_error()
    def load_pipeline(self, loaded_state: dict[str, Tensor], step: int) -> None:
        """Leaves out Gaussians that are NaN or infinite: a checkpoint can fall between their arising and removal."""
        gaussians = {name: values for name, values in loaded_state.items() if name.startswith(GAUSSIANS)}
        finite = finite_rows(gaussians.values())
        if not finite.all():
            print(f"Left out {int((~finite).sum()):,} Gaussians that are NaN or infinite.")
            loaded_state = loaded_state | {name: values[finite] for name, values in gaussians.items()}
        self.load_exactly(loaded_state, step)
        adapt_stock_command(self)

    def load_exactly(self, loaded_state: dict[str, Tensor], step: int) -> None:
        try:
            super().load_pipeline(loaded_state, step)
        except RuntimeError as error:
            raise UserError(
                "The checkpoint does not fit these settings. Leave out options that change the model's shape or the "
                f"number of training views.\nCause: {str(error).splitlines()[-1].strip()}"
            ) from None

    @torch.no_grad()
    def training_views(self) -> Views:
        """Where pose refinement, if any, has moved the training cameras."""
        poses = self.model.camera_optimizer
        corrections = None if poses.config.mode == "off" else poses.get_correction_matrices().to(self.device)
        return to_views(self.datamanager.train_dataset.cameras.to(self.device), corrections)

    @torch.no_grad()
    def positions(self, time: Tensor | None) -> Tensor:
        """The Gaussians' centres, with NaN for those that are absent at that time."""
        return self.model.host.positions(self.model.gauss_params, time)

    def training_pinhole(self, index: int) -> Pinhole:
        return Pinhole.of_view(self.training_views()[index], self.device)

    @torch.no_grad()
    def render_training_view(self, index: int, downscale: int = 1) -> dict[str, Tensor]:
        """As the viewer would: this changes nothing that training depends on."""
        camera = self.datamanager.train_dataset.cameras[index : index + 1]
        camera.metadata = {"pinhole": self.training_pinhole(index).reduced(downscale)}
        model, was_training = self.model, self.model.training
        try:
            model.set_crop(None)
            return model.eval().get_outputs(camera)
        finally:
            model.train(was_training)

    def get_average_image_metrics(self, data_loader: Sequence, *args: Any, **kwargs: Any) -> dict[str, float]:
        """Leaves out views that are wholly masked, as the floor of a panorama may be."""
        views = _UnmaskedViews(data_loader)
        release_scratch()
        with self.model.drawing_every_view():
            return super().get_average_image_metrics(views, *args, **kwargs) if next(iter(views), None) else {}

    @exit_on_user_error()
    def get_average_eval_image_metrics(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        if not self.datamanager.holds_out:
            print("Nothing was held out, so the scores are of views that the run was trained on.")
        return super().get_average_eval_image_metrics(*args, **kwargs)


class _UnmaskedViews:
    """Filters as it goes, so that photographs that are not in memory are not read twice."""

    def __init__(self, views: Sequence[tuple[Cameras, dict]]) -> None:
        self._views = views

    def __len__(self) -> int:
        return len(self._views)

    def __iter__(self) -> Iterator[tuple[Cameras, dict]]:
        return ((camera, batch) for camera, batch in self._views if "mask" not in batch or batch["mask"].any())
