"""The Render and Export tabs, which hand the user a command to paste."""

import json
import re
from pathlib import Path

import viser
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
_FORMATS = ".ply", ".spz", ".sog", ".glb", ".html"
_FILE_NAME = re.compile(r'[^/\\:*?"<>|\x00-\x1f]{1,200}')


class RenderTab(StockRenderTab):
    """Nerfstudio's, but a path is loaded with all that was saved, and the command is quoted."""

    def __init__(self, server: ViserServer, controls: ViewerControls, config_path: Path, run: Path) -> None:
        super().__init__(server, config_path, run, controls)
        self._controls, self._config_path, self._run = controls, config_path.absolute(), run.absolute()
        self._name = self.inputs["Render name"]
        self._name.on_update(self._on_name)
        self.generate_button.on_click(self._generate)

    @property
    def _file(self) -> Path:
        return self._run / "camera_paths" / f"{self._name.value}.json"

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
    """Offers `ns-lpm export`, with the crop that the viewer shows."""

    def __init__(self, server: ViserServer, controls: ViewerControls, config_path: Path) -> None:
        self._controls, self._config_path, gui = controls, config_path, server.gui
        gui.add_markdown("<small>To crop the export, turn on Crop Viewport in the Control tab.</small>")
        self._format = gui.add_dropdown("Format", _FORMATS, hint=".html is a page that needs no other file.")
        self._clean = gui.add_checkbox("Remove floaters", True)
        self._megabytes = gui.add_number("Max MB", 0.0, min=0.0, step=0.1, hint="0 sets no limit.")
        self._folder = gui.add_text("Output Directory", "exports")
        gui.add_button("Generate Command", icon=viser.Icon.TERMINAL_2).on_click(self._generate)

    def _generate(self, event: GuiEvent) -> None:
        output = Path(self._folder.value, f"splat{self._format.value}")
        words = ["ns-lpm", "export", "--load-config", self._config_path.absolute(), "--output-path", output]
        if self._controls.crop_viewport:
            for name, vector in zip(("center", "rotation", "scale"), self._controls.crop_box, strict=True):
                words += [f"--obb-{name}", *(f"{value:.6f}" for value in vector)]
            if output.suffix == ".html":
                words += ["--background-color", "#" + bytes(self._controls.background_color).hex()]
        if self._clean.value:
            words.append("--clean")
        if self._megabytes.value > 0:
            words += ["--max-megabytes", f"{self._megabytes.value:g}"]
        _show(event, "Export", "To export the scene, run:", command_line(words))


def _show(event: GuiEvent, title: str, message: str, code: str = "") -> None:
    assert event.client is not None
    fence = "`" * (3 + code.count("`"))  # so that no name can close it
    with event.client.gui.add_modal(title) as modal:
        event.client.gui.add_markdown(f"{message}\n\n{fence}\n{code}\n{fence}" if code else message)
        event.client.gui.add_button("Close").on_click(lambda _: modal.close())
