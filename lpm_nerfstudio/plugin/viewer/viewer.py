"""The viewer of `ns-train` and `ns-viewer`."""

import math
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, cast

import torch
from nerfstudio.cameras.cameras import Cameras
from nerfstudio.configs.base_config import ViewerConfig
from nerfstudio.data.datasets.base_dataset import InputDataset
from nerfstudio.viewer.render_panel import RenderTabState
from torch import Tensor
from viser import ClientHandle

from lpm_nerfstudio.plugin.cameras import Pinhole
from lpm_nerfstudio.plugin.compat import HookedViewer, before_exit
from lpm_nerfstudio.plugin.pipeline import LpmPipeline
from lpm_nerfstudio.plugin.viewer.markers import CropOutline, set_pose, subject_pose
from lpm_nerfstudio.plugin.viewer.panel import LpmPanel
from lpm_nerfstudio.plugin.viewer.tabs import ExportTab, RenderTab
from lpm_nerfstudio.render.types import Gaussians
from lpm_nerfstudio.subject import Box, Point, find_subject, scene_box

if TYPE_CHECKING:
    from lpm_nerfstudio.plugin.trainer import LpmTrainer

_THUMBNAIL_SIDE = 100
_SECONDS_TO_SEND = 0.2


def start_viewer(trainer: "LpmTrainer") -> "LpmViewer":
    """The viewer of a training run. It saves camera paths in the run's folder, never in the capture."""
    settings, run = trainer.config.viewer, trainer.base_dir
    log = run / settings.relative_log_filename
    viewer = LpmViewer(settings, log, run, trainer.pipeline, trainer, trainer.train_lock, settings.make_share_url)
    viewer.init_scene(trainer.pipeline.datamanager.train_dataset, trainer.training_state)
    return viewer


class LpmViewer(HookedViewer):
    """Under `ns-viewer` it has no trainer."""

    pipeline: LpmPipeline
    train_lock: threading.Lock

    def __init__(
        self,
        config: ViewerConfig,
        log_filename: Path,
        datapath: Path,
        pipeline: LpmPipeline,
        trainer: "LpmTrainer | None" = None,
        train_lock: "threading.Lock | None" = None,
        share: bool = False,
    ) -> None:
        if trainer is None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # There is nothing to save, so Ctrl-C just ends the process.
        # The viewer abandons a render at any line, which must not happen inside a compiler.
        pipeline.render_training_view(0)
        self._resolution, self._is_built = "0x0px", threading.Event()
        self.is_training = trainer is not None
        self._subject, self._views = _subject_of(pipeline), pipeline.training_views()
        super().__init__(config, log_filename, datapath, pipeline, trainer, train_lock or threading.Lock(), share)
        self._outline, self._panel = CropOutline(self.viser_server), LpmPanel(self)
        self.control_panel.crop_box = self._subject_crop
        self.control_panel.update_control_panel()  # hides the crop handle, which nerfstudio leaves in the scene
        if trainer is None:
            self._hide_training_controls()
        self._is_built.set()
        before_exit(self.close)

    def close(self) -> None:
        """A thread that is inside torch when Python ends would abort the process."""
        super().close()
        self._panel.close()
        self._render_tab.pause()

    @property
    def crop_box(self) -> Box | None:
        return Box(*self.control_panel.crop_box) if self.control_panel.crop_viewport else None

    @property
    def _subject_crop(self) -> tuple[Point, Point, Point]:
        return self._subject.centre, self._subject.rotation, self._subject.size

    def handle_new_client(self, client: ClientHandle) -> None:
        set_pose(client, subject_pose(self._subject, self._views, client.camera.fov))
        super().handle_new_client(client)

    def add_render_tab(self, config_path: Path) -> RenderTabState:
        self._render_tab = RenderTab(self.viser_server, self.control_panel, config_path, self.datapath)
        return self._render_tab.state

    def add_export_tab(self, config_path: Path) -> None:
        ExportTab(self.viser_server, self.control_panel, config_path)

    def extra_outputs(self, camera: Cameras, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        self._is_built.wait()
        return self._panel.outputs(Pinhole.of(camera, self.pipeline.device), outputs)

    def on_controls_changed(self) -> None:
        if self._is_built.is_set():
            self._outline.show(self.crop_box)
            self._panel.on_controls_changed()

    def init_scene(
        self,
        train_dataset: InputDataset,
        train_state: Literal["training", "paused", "completed"],
        eval_dataset: InputDataset | None = None,
    ) -> None:
        def image(index: int) -> Tensor:
            if getattr(train_dataset, "problem", None):  # The capture is gone.
                return torch.full((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE, 3), 128)
            if self.trainer is None:
                return train_dataset.get_data(index, "uint8")["image"]
            return self.pipeline.datamanager.cached_train[index]["image"]

        super().init_scene(cast(InputDataset, _Thumbnails(train_dataset.cameras, image)), train_state)

    def make_stats_markdown(self, step: int | None, res: str | None) -> str:
        self._resolution, step = res or self._resolution, self.pipeline.model.step
        if not self.is_training:  # Steps count from 0.
            return f"Step: {step + 1} ({'finished' if self.trainer else 'saved'})  \nResolution: {self._resolution}"
        return f"Step: {step}  \nResolution: {self._resolution}"

    def training_complete(self) -> None:
        if not self.is_training:
            return
        self.is_training = False
        self._hide_training_controls()
        was_untouched = self.crop_box is None and self.control_panel.crop_box == self._subject_crop
        self._subject = _subject_of(self.pipeline)
        if was_untouched:
            self.control_panel.crop_box = self._subject_crop
        self.update_step(self.pipeline.model.step)
        self.rerender()
        # Unlike the panel, a notification stays on the page when the process has ended.
        clients = self.viser_server.get_clients().values()
        for client in clients:
            client.add_notification("Training has finished", "Open the run again at any time with ns-viewer.")
        time.sleep(_SECONDS_TO_SEND if clients else 0)

    def _hide_training_controls(self) -> None:
        self.pause_train.visible = self.resume_train.visible = False
        self.control_panel.hide_training_controls()
        self._panel.hide_training_controls()


@torch.no_grad()
def _subject_of(pipeline: LpmPipeline) -> Box:
    """The whole scene, if the capture is of no one thing."""
    model = pipeline.model
    gaussians = Gaussians(**model.host.shapes(model.gauss_params), base_colours=model.shs_0, harmonics=model.shs_rest)
    if model.step == 0:  # Seed points start faint.
        gaussians = replace(gaussians, opacities=torch.ones_like(gaussians.opacities))
    gaussians = gaussians[~model.dome.contains(gaussians.means)]
    return find_subject(gaussians, pipeline.training_views()) or scene_box(gaussians)


class _Thumbnails:
    """As much of a dataset as the viewer needs to draw the cameras."""

    def __init__(self, cameras: Cameras, image_of: Callable[[int], Tensor]) -> None:
        self.cameras, self._image_of = cameras, image_of

    def __len__(self) -> int:
        return len(self.cameras)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        image = self._image_of(index)
        stride = math.ceil(min(image.shape[:2]) / (2 * _THUMBNAIL_SIDE))
        return {"image": image[::stride, ::stride] / 255}
