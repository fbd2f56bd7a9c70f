"""The viewer's LPM panel. It runs on its own threads, so training has no code for it."""

import re
import threading
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from viser import ClientHandle, GuiEvent, SceneNodePointerEvent

from lpm_nerfstudio.density.lpm import Round
from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.photographs.findings import most_notable
from lpm_nerfstudio.plugin.cameras import Pinhole
from lpm_nerfstudio.plugin.pictures import embedded
from lpm_nerfstudio.plugin.viewer import outputs
from lpm_nerfstudio.plugin.viewer.markers import Pose, ZoneMarkers, fly, inside, pose_of, zone_pose
from lpm_nerfstudio.plugin.viewer.tracer import Tracer, worst_zones

if TYPE_CHECKING:
    from lpm_nerfstudio.plugin.viewer.viewer import LpmViewer

_ALL = "All"
_MOST_LISTED, _MOST_PHOTOGRAPHS = 12, 40
_SECONDS_BETWEEN_UPDATES = 1.0


def as_text(text: str) -> str:
    """Viser's markdown is MDX, which would run the braces and tags in a file name as code."""
    return re.sub(r"[^A-Za-z0-9 ]", lambda found: f"&#{ord(found[0])};", text)


class LpmPanel:
    def __init__(self, viewer: "LpmViewer") -> None:
        self._viewer, self._pipeline, self._model = viewer, viewer.pipeline, viewer.pipeline.model
        self._tracer, self._markers = Tracer(viewer.pipeline), ZoneMarkers(viewer.viser_server, self._on_marker)
        self._lock = threading.RLock()
        self._drawn: Round | None = None
        self._listed: list[int] = []
        self._crop = viewer.crop_box
        self._poses_before_flight: dict[int, Pose] = {}
        self._add_controls()
        self._is_closed, self._follower = threading.Event(), threading.Thread(target=self._follow_training, daemon=True)
        self._follower.start()

    def close(self) -> None:
        self._is_closed.set()
        self._follower.join()

    def _add_controls(self) -> None:
        gui, can_pause = self._viewer.viser_server.gui, self._model.config.lpm.enabled
        illustrated = partial(gui.add_markdown, image_root=Path())  # Viser warns without one, even of embedded images.
        with gui.add_folder("LPM", order=self._viewer.stats_markdown.order + 0.5):  # above the tabs
            self._show = gui.add_checkbox("Show zones", False)
            self._pause = gui.add_checkbox("Pause LPM", False, visible=can_pause, hint="Training and growth go on.")
            self._status = gui.add_markdown("", visible=False)
            self._counts, scale = gui.add_markdown(""), illustrated(_error_scale())
            trace = gui.add_button("Trace now", hint="Find the zones of the scene as it is. This changes nothing.")
            self._choice = gui.add_dropdown("Zone", [_ALL], hint="The worst come first.")
            self._details = illustrated("")
            hint = "What training allows for in each photograph: exposure, passers-by, blur and an inexact pose."
            self._show_findings, self._findings = gui.add_checkbox("Photographs", False, hint=hint), illustrated("")
        self._contents = self._counts, scale, trace, self._choice, self._details
        self._show.on_update(lambda _: self._on_show())
        self._show_findings.on_update(lambda _: self._update_findings())
        self._pause.on_update(lambda _: self._on_pause())
        trace.on_click(lambda _: self._trace())
        self._choice.on_update(self._on_choice)
        self._on_show()

    def hide_training_controls(self) -> None:
        self._pause.visible = False

    def outputs(self, pinhole: Pinhole, rendered: dict[str, Tensor]) -> dict[str, Tensor]:
        """The viewer offers the names that it is given, so an output that nobody has chosen is just the colours."""
        chosen, extra = self._chosen_outputs(), dict.fromkeys((outputs.TRACED_ERROR, outputs.DENSITY), rendered["rgb"])
        if outputs.TRACED_ERROR in chosen:
            shown = self._drawn or self._tracer.latest
            extra[outputs.TRACED_ERROR] = outputs.traced_error(pinhole, rendered, shown.zones if shown else None)
        if outputs.DENSITY in chosen:
            with self._viewer.train_lock:
                means = self._pipeline.positions(pinhole.time)
                means = means[inside(self._viewer.crop_box, means)]
            extra[outputs.DENSITY] = outputs.gaussian_density(pinhole, rendered, means)
        return extra

    def on_controls_changed(self) -> None:
        with self._lock:
            if outputs.TRACED_ERROR in self._chosen_outputs() and self._tracer.latest is None:
                self._trace()
            if self._crop != (crop := self._viewer.crop_box):
                self._crop = crop
                self._deselect()
                self._update()

    def _chosen_outputs(self) -> set[str]:
        controls = self._viewer.control_panel
        return {controls.output_render, *([controls.split_output_render] if controls.split else [])}

    def _on_show(self) -> None:
        with self._lock:
            for control in self._contents:
                control.visible = self._show.value
            self._deselect()
            if self._show.value:
                self._trace() if self._tracer.latest is None else self._update()
            else:
                self._markers.clear()

    def _on_pause(self) -> None:
        if (lpm := self._model.strategy.lpm) is not None:
            lpm.is_paused = self._pause.value
            print(f"LPM was {'paused' if lpm.is_paused else 'resumed'} in the viewer at step {self._model.step:,}.")

    def _follow_training(self) -> None:
        while not self._is_closed.wait(_SECONDS_BETWEEN_UPDATES):
            if self._viewer.viser_server.get_clients():
                self._update()
                self._update_findings()

    def _update_findings(self) -> None:
        text = self._describe_photographs() if self._show_findings.value else ""
        if text != self._findings.content:
            self._findings.content = text

    def _describe_photographs(self) -> str:
        findings = dict(enumerate(self._pipeline.findings()))
        notable = most_notable(findings)
        lines = [f"Corrected {len(notable):,} of {len(findings):,} training views."]
        for view in notable[:_MOST_PHOTOGRAPHS]:
            lines.append(f"**{as_text(self._file_name(view))}**: {as_text(', '.join(findings[view].remarks))}")
        if len(notable) > _MOST_PHOTOGRAPHS:
            lines.append("The report lists the rest.")
        return "\n\n".join(lines)

    def _update(self) -> None:
        """Needs no turn between steps: a round never changes once it is made."""
        with self._lock:
            if not self._show.value:
                return
            latest = self._tracer.latest
            if (counts := self._describe(latest)) != self._counts.content:
                self._counts.content = counts
            # A selected zone stays while later rounds pass.
            if latest is not None and latest is not self._drawn and self._choice.value == _ALL:
                self._draw(latest)

    def _describe(self, latest: Round | None) -> str:
        model = self._model
        budget = f" of {model.strategy.budget(model.strategy_state):,}" if self._viewer.trainer else ""
        lines = [f"Gaussians: {model.num_points:,}{budget}"]
        if latest is not None and latest is model.strategy.last_round:
            added, reset, pruned = len(latest.densified) + len(latest.inserted), len(latest.reset), len(latest.pruned)
            lines.append(f"Last round: {len(latest.zones):,} zones")
            lines.append(f"{added:,} added (green), {reset:,} reset (blue), {pruned:,} pruned (red)")
        elif latest is not None:
            lines.append(f"Traced on request: {len(latest.zones):,} zones")
        return "  \n".join(lines)

    def _draw(self, shown: Round) -> None:
        box = self._viewer.crop_box
        is_inside = inside(box, shown.zones.surfaces.centres).tolist()
        self._drawn, self._listed = shown, [zone for zone in worst_zones(shown.zones) if is_inside[zone]][:_MOST_LISTED]
        self._markers.show_round(shown, self._listed, box)
        self._choice.options = [_ALL, *(f"Zone {place + 1}" for place in range(len(self._listed)))]

    def _trace(self) -> None:
        with self._lock:
            self._say("Tracing errors. The picture waits meanwhile.")
            try:
                with self._viewer.train_lock:
                    self._tracer.trace()
                self._say("")
            except UserError as error:
                self._say(f"No zones can be traced. {error}")
            self._deselect()
            self._update()
        self._viewer.rerender()

    def _say(self, text: str) -> None:
        self._status.content, self._status.visible = as_text(text), bool(text)

    def _deselect(self) -> None:
        self._drawn, self._details.content = None, ""
        self._choice.value = _ALL

    def _on_marker(self, place: int, event: SceneNodePointerEvent) -> None:
        with self._lock:
            if place < len(self._listed):
                self._choice.value = self._choice.options[place + 1]
                self._select(place, event.client)

    def _on_choice(self, event: GuiEvent) -> None:
        if event.client is None:  # set by the panel itself
            return
        with self._lock:
            if self._choice.value in self._choice.options[1:]:
                self._select(self._choice.options.index(self._choice.value) - 1, event.client)
                return
            self._deselect()
            self._update()
            if (pose := self._poses_before_flight.pop(event.client.client_id, None)) is not None:
                fly(event.client, pose)

    def _select(self, place: int, client: ClientHandle) -> None:
        if self._drawn is None:
            return
        zones, zone, views = self._drawn.zones, self._listed[place], self._pipeline.training_views()
        parts, pictures = [f"Error: {zones.errors[zone]:.1%}"], outputs.ringed_photographs(zones, zone, self._pipeline)
        for role, (view, picture) in zip(("Found in", "Matched in"), pictures.items(), strict=True):
            parts.append(f"{role} {as_text(self._file_name(view))} ![{role}]({embedded(picture, outputs.LONGER_SIDE)})")
        self._details.content = "\n\n".join(parts)
        self._markers.show_zone(zones, zone, views)
        if zones.times is not None and self._viewer.include_time:
            self._viewer.control_panel.time = float(zones.times[zone])
        self._poses_before_flight.setdefault(client.client_id, pose_of(client))
        fly(client, zone_pose(zones, zone, views, client.camera.fov))

    def _file_name(self, view: int) -> str:
        """A rig has a folder for each camera, with the same names in each."""
        paths = self._pipeline.datamanager.train_dataset.image_filenames
        path = paths[view]
        is_shared = any(other.name == path.name and other != path for other in paths)
        return f"{path.parent.name}/{path.name}" if is_shared else path.name


def _error_scale() -> str:
    least, most = outputs.LEAST_ERROR, outputs.FULL_ERROR
    errors = least * (most / least) ** torch.linspace(0, 1, 240)
    picture = embedded(outputs.error_colours(errors.expand(8, -1)), len(errors))
    return f"![Colours of error]({picture}) Error from {least:.0%} to {most:.0%}"
