"""The Render and Export tabs, which hand the user a command to paste."""

import json
import re
from pathlib import Path

import viser
from nerfstudio.viewer.export_panel import get_crop_string
from viser import GuiEvent, ViserServer

from lpm_nerfstudio.plugin.compat import StockRenderTab, ViewerControls
from lpm_nerfstudio.shell import command_line

_SAVED_AS = {
    "Default FOV": "default_fov",
    "Default Time": "default_time",
    "Loop": "is_cycle",
    "Spline tension": "smoothness_value",
    "FPS": "fps",
}
_FILE_NAME = re.compile(r'[^/\\:*?"<>|\x00-\x1f]{1,200}')


class RenderTab(StockRenderTab):
    """Nerfstudio's, but a path is loaded with all that was saved, and the command is quoted."""

    def __init__(self, server: ViserServer, controls: ViewerControls, config_path: Path, run: Path) -> None:
        super().__init__(server, config_path, run, controls)
        self._controls, self._config_path, self._run = controls, config_path, run
        self._name = self.inputs["Render name"]
        self._name.on_update(self._on_name)
        self.generate_button.on_click(self._generate)

    @property
    def _file(self) -> Path:
        return (self._run / "camera_paths" / f"{self._name.value}.json").absolute()

    def _on_name(self, event: GuiEvent) -> None:
        """Load Path sets the name when it has read the keyframes. It reads nothing else."""
        if event.client is not None:  # typed
            return
        saved = json.loads(self._file.read_bytes())
        values = {label: saved[key] for label, key in _SAVED_AS.items() if key in saved and label in self.inputs}
        values["Resolution"] = int(saved["render_width"]), int(saved["render_height"])
        values["Camera type"] = saved.get("camera_type", "perspective").title()
        for label, value in values.items():
            self.inputs[label].value = value
        if crop := saved.get("crop"):
            self._controls.crop_box = crop["crop_center"], crop.get("crop_rot", (0, 0, 0)), crop["crop_scale"]
            self._controls.background_color = tuple(crop["crop_bg_color"][channel] for channel in "rgb")
        self._controls.crop_viewport = bool(crop)

    def _generate(self, event: GuiEvent) -> None:
        if not _FILE_NAME.fullmatch(self._name.value):
            return _show(event, "Render", "The render name must be a file's name, with no folder.")
        if self.inputs["Duration (sec)"].value * self.inputs["FPS"].value < 1:
            return _show(event, "Render", "The path has no frames. Add at least two keyframes.")
        try:
            self.save_path()
        except OSError as error:
            return _show(event, "Render", "The path cannot be saved in the run's folder.", str(error))
        film = Path("renders", self._run.name, f"{self._name.value}.mp4")
        words = ["--load-config", self._config_path, "--camera-path-filename", self._file, "--output-path", film]
        _show(event, "Render", "To render the path, run:", command_line(["ns-render", "camera-path", *words]))


class ExportTab:
    def __init__(self, server: ViserServer, controls: ViewerControls, config_path: Path) -> None:
        self._controls, self._config_path = controls, config_path
        self._output = server.gui.add_text("Output Directory", "exports/splat/")
        server.gui.add_button("Generate Command", icon=viser.Icon.TERMINAL_2).on_click(self._generate)

    def _generate(self, event: GuiEvent) -> None:
        words = ["--load-config", self._config_path, "--output-dir", self._output.value]
        words += get_crop_string(self._controls.crop_obb, self._controls.crop_viewport).split()
        _show(event, "Export", "To export the scene, run:", command_line(["ns-export", "gaussian-splat", *words]))


def _show(event: GuiEvent, title: str, message: str, code: str = "") -> None:
    assert event.client is not None
    fence = "`" * (3 + code.count("`"))  # so that no name can close it
    with event.client.gui.add_modal(title) as modal:
        event.client.gui.add_markdown(f"{message}\n\n{fence}\n{code}\n{fence}" if code else message)
        event.client.gui.add_button("Close").on_click(lambda _: modal.close())
