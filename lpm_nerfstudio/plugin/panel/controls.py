"""The LPM panel of the viewer. It runs on its own threads, so training has no code for it."""

import threading
import time
from functools import partial
from pathlib import Path
from typing import Any

from nerfstudio.viewer.viewer_elements import ViewerControl
from torch import Tensor

from lpm_nerfstudio.density.lpm import Round
from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.plugin.cameras import Pinhole
from lpm_nerfstudio.plugin.panel import wording
from lpm_nerfstudio.plugin.panel.flight import fly_to
from lpm_nerfstudio.plugin.panel.markers import Markers
from lpm_nerfstudio.plugin.panel.outputs import DENSITY, TRACED_ERROR, gaussian_density, traced_error
from lpm_nerfstudio.plugin.panel.sights import ringed_photographs
from lpm_nerfstudio.plugin.panel.tracer import Tracer, worst_zones

_ALL = "All"
_MOST_LISTED = 12
_SECONDS_BETWEEN_UPDATES = 1.0


class LpmPanel(ViewerControl):
    """The viewer finds this on the pipeline, and calls `_setup`."""

    viewer: Any

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._lock, self._is_open = threading.RLock(), threading.Event()
        self._drawn: Round | None = None
        self._listed: list[int] = []

    def _setup(self, viewer: Any) -> None:
        super()._setup(viewer)
        self._model, self._markers = viewer.pipeline.model, Markers(viewer.viser_server, self._on_marker)
        self._add_controls(viewer.viser_server.gui)
        self._model.extra_outputs = self._outputs
        settings = viewer.control_panel
        for choice in settings._output_render, settings._split_output_render, settings._split:
            choice.gui_handle.on_update(self._on_output)
        threading.Thread(target=self._follow_training, daemon=True).start()

    def _add_controls(self, gui: Any) -> None:
        can_pause = self.viewer.trainer is not None and self._model.config.lpm.enabled
        illustrated = partial(gui.add_markdown, image_root=Path())  # Viser warns without one, even of embedded images.
        with gui.add_folder("LPM", order=self.viewer.stats_markdown.order + 0.5):  # above the tabs
            self._show = gui.add_checkbox("Show zones", False)
            pause = gui.add_checkbox("Pause LPM", False, visible=can_pause, hint="Training and growth go on.")
            self._status = gui.add_markdown("", visible=False)
            self._counts, scale = gui.add_markdown(""), illustrated(wording.error_scale())
            trace = gui.add_button("Trace now", hint="Find the zones of the scene as it is. This changes nothing.")
            self._choice = gui.add_dropdown("Zone", [_ALL], hint="The worst come first.")
            self._details = illustrated("")
        self._contents = self._counts, scale, trace, self._choice, self._details
        self._show.on_update(self._on_show)
        pause.on_update(lambda _: self._pause(pause.value))
        trace.on_click(lambda _: self._trace())
        self._choice.on_update(self._on_choice)
        self._on_show(None)

    def _on_show(self, _: Any) -> None:
        with self._lock:
            for control in self._contents:
                control.visible = self._show.value
            self._deselect()
            if self._show.value:
                self._is_open.set()
                self._update()
                self._trace_if_nothing_to_show()
            else:
                self._is_open.clear()
                self._markers.clear()

    def _pause(self, is_paused: bool) -> None:
        if self._model.strategy.lpm is not None:
            self._model.strategy.lpm.is_paused = is_paused
        print(f"LPM was {'paused' if is_paused else 'resumed'} in the viewer at step {self._model.step:,}.")

    def _follow_training(self) -> None:
        while self._is_open.wait():
            if self.viser_server.get_clients():
                self._update()
            time.sleep(_SECONDS_BETWEEN_UPDATES)

    def _update(self) -> None:
        """Needs no turn between steps: a round never changes once it is made."""
        with self._lock:
            if not self._is_open.is_set():
                return
            latest = self._tracer.latest
            counts = wording.counts(self._model, latest, is_training=self.viewer.trainer is not None)
            if counts != self._counts.content:
                self._counts.content = counts
            # A selected zone stays while later rounds pass.
            if latest is not None and latest is not self._drawn and self._choice.value == _ALL:
                self._draw(latest)

    def _draw(self, shown: Round) -> None:
        self._drawn, self._listed = shown, worst_zones(shown.zones, _MOST_LISTED)
        self._markers.show_round(shown, self._listed)
        self._choice.options = [_ALL, *(f"Zone {place + 1}" for place in range(len(self._listed)))]

    def _trace_if_nothing_to_show(self) -> None:
        with self._lock:
            if self._tracer.latest is None:
                self._trace()

    def _trace(self) -> None:
        with self._lock:
            self._say("Tracing errors. The picture waits meanwhile.")
            try:
                with self.viewer.train_lock:
                    self._tracer.trace()
            except UserError as error:
                self._say(f"No zones can be traced. {error}")
                return
            self._say("")
            self._deselect()
            self._update()
        self.viewer._trigger_rerender()

    def _say(self, text: str) -> None:
        self._status.content, self._status.visible = wording.as_text(text), bool(text)

    def _deselect(self) -> None:
        self._drawn, self._details.content = None, ""
        self._choice.value = _ALL

    def _on_marker(self, place: int, event: Any) -> None:
        with self._lock:
            if place < len(self._listed):
                self._choice.value = self._choice.options[place + 1]
                self._select(place, event.client)

    def _on_choice(self, event: Any) -> None:
        if event.client is None:  # set by the panel itself
            return
        with self._lock:
            if self._choice.value in self._choice.options[1:]:
                self._select(self._choice.options.index(self._choice.value) - 1, event.client)
            else:
                self._deselect()
                self._update()

    def _select(self, place: int, client: Any) -> None:
        if self._drawn is None:
            return
        zones, zone, views = self._drawn.zones, self._listed[place], self.viewer.pipeline.training_views()
        pictures = ringed_photographs(zones, zone, views, self._tracer)
        named = [(self._tracer.file_name(view), picture) for view, picture in pictures.items()]
        self._details.content = wording.zone_details(float(zones.errors[zone]), named)
        self._markers.show_zone(zones, zone, views)
        if zones.times is not None and self.viewer.include_time:
            self.viewer.control_panel.time = float(zones.times[zone])
        fly_to(client, zones, zone, views)

    def _chosen_outputs(self) -> set[str]:
        settings = self.viewer.control_panel
        return {settings.output_render, *([settings.split_output_render] if settings.split else [])}

    def _on_output(self, _: Any) -> None:
        if TRACED_ERROR in self._chosen_outputs():
            self._trace_if_nothing_to_show()

    def _outputs(self, pinhole: Pinhole, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """The viewer offers the names that it is given, so an output that nobody has chosen is just the colours."""
        chosen, extra = self._chosen_outputs(), dict.fromkeys((TRACED_ERROR, DENSITY), outputs["rgb"])
        if TRACED_ERROR in chosen:
            shown = self._drawn or self._tracer.latest
            extra[TRACED_ERROR] = traced_error(pinhole, outputs, shown.zones if shown else None)
        if DENSITY in chosen:
            means, box = self.viewer.pipeline.positions(pinhole.time), self._model.crop_box
            extra[DENSITY] = gaussian_density(pinhole, outputs, means[box.within(means).reshape(-1)] if box else means)
        return extra
