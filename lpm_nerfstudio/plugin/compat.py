"""Workarounds for hooks that nerfstudio, viser and torch lack, and for differences between their versions.

Each one checks what it relies on, and tests/runs/test_compat.py has a test for it. Every nerfstudio command imports
this module, so whatever is slow to import waits until it is needed.
"""

import asyncio
import atexit
import gc
import inspect
import json
import pickle
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from types import FrameType, SimpleNamespace
from typing import Any, TypeVar, cast
from unittest.mock import MagicMock, patch

import psutil
import torch
import viser.infra
from nerfstudio.cameras.cameras import Cameras
from nerfstudio.configs import external_methods
from nerfstudio.configs.base_config import ViewerConfig
from nerfstudio.viewer import render_panel
from nerfstudio.viewer import viewer as stock_viewer
from nerfstudio.viewer.control_panel import ControlPanel
from nerfstudio.viewer.render_state_machine import RenderAction, RenderStateMachine
from nerfstudio.viewer.utils import CameraState, get_camera
from torch import Tensor
from tyro import _docstrings
from viser import ClientHandle, GuiButtonHandle, GuiInputHandle, ViserServer

from lpm_nerfstudio.errors import UserError

T = TypeVar("T")


def require(holds: object, assumption: str) -> None:
    """Stops the command if a workaround no longer fits the installed libraries."""
    if not holds:
        raise UserError(
            f"lpm-nerfstudio does not support this version of nerfstudio or viser: it expects that {assumption}. "
            "Install nerfstudio 1.1.5, or upgrade lpm-nerfstudio."
        )


# The command line


def typed_flags() -> frozenset[str]:
    """The flags on the command line, as dotted names. A config cannot tell a default from the same value typed."""
    return frozenset(word[2:].partition("=")[0].replace("-", "_") for word in sys.argv if word.startswith("--"))


def quicken_list_of_methods() -> None:
    """Nerfstudio calls `inspect.stack()` for each method that it offers to install, to learn a caller's name.

    Looking for the source of those frames, among all the modules, is a large part of every command's start.
    """

    def stack() -> list[inspect.FrameInfo]:
        frames = traceback.walk_stack(sys._getframe(1))
        return [inspect.FrameInfo(f, f.f_code.co_filename, line, f.f_code.co_name, None, None) for f, line in frames]

    vars(external_methods)["inspect"] = SimpleNamespace(**vars(inspect) | {"stack": stack})


def quicken_exit() -> None:
    """Python's last garbage collections walk everything that nerfstudio imports, to free what is about to go anyway."""
    atexit.unregister(gc.freeze)
    atexit.register(gc.freeze)


def before_exit(close: Callable[[], None]) -> None:
    """Like `atexit.register`, but earlier: while thread pools still take work."""
    threading._register_atexit(close)  # type: ignore[attr-defined]


def _is_ns_train() -> bool:
    return Path(sys.argv[0]).stem in ("ns-train", "train")


def command_started_at() -> float:
    """When `ns-train` started, since its imports take seconds. For any other program, now."""
    return psutil.Process().create_time() if _is_ns_train() else time.time()


def answer_help(method: str, answers: Mapping[str, Callable[[], str]]) -> None:
    """If the command is `ns-train METHOD` with one of those flags, prints its answer and exits.

    Tyro keeps `--help` for itself, so this has to happen as the method is loaded. A dataparser's help is left to tyro.
    """
    from nerfstudio.configs.dataparser_configs import all_dataparsers

    if sys.argv[1:2] != [method] or not _is_ns_train():
        return
    for word in takewhile(lambda word: word not in all_dataparsers, sys.argv[2:]):
        if word in answers:
            print(answers[word]())
            raise SystemExit


def field_help(config: type, name: str) -> str:
    """The docstring of a dataclass's field, for which tyro has no public function."""
    return _docstrings.get_field_docstring(config, name, ()) or ""


def allow_automatic_device() -> None:
    """On nerfstudio's main branch, `ns-train` refuses any device that it does not list before it asks the config."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "entrypoint" and (listed := frame.f_globals.get("get_available_devices")):
            frame.f_globals["get_available_devices"] = partial(list, {"auto", *listed()})


# Datasets


def without_file_cache(dataset_type: Callable[..., T]) -> Callable[..., T]:
    """Nerfstudio's main branch passes datasets one more argument. Ours are cached by the datamanager."""
    return lambda cache_compressed_images=False, **arguments: dataset_type(**arguments)


# Opening a stored run


def _call_of(function: Callable) -> FrameType | None:
    """The frame of that function, if it is among the callers. Matched by place, since `python -m` runs a copy."""
    code = inspect.unwrap(function).__code__
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if (frame.f_code.co_filename, frame.f_code.co_firstlineno) == (code.co_filename, code.co_firstlineno):
            return frame
    return None


def config_being_opened() -> Path | None:
    """The file that `eval_setup` is reading, which it does not pass on. None if it is not among the callers."""
    from nerfstudio.utils import eval_utils

    opens = getattr(eval_utils, "eval_setup", None)
    require(opens and "config_path" in inspect.signature(opens).parameters, "eval_setup(config_path) opens runs")
    frame = _call_of(eval_utils.eval_setup)
    return None if frame is None else frame.f_locals["config_path"]


def adapt_ns_viewer(viewer_class: Callable[[], type], default_host: str) -> None:
    """If the caller is `ns-viewer`, gives it our viewer and default host. It has no hook, and listens on 0.0.0.0."""
    from nerfstudio.scripts.viewer import run_viewer

    require(hasattr(run_viewer, "RunViewer"), "ns-viewer is RunViewer.main")
    if (frame := _call_of(run_viewer.RunViewer.main)) is None:
        return
    require("ViewerState" in frame.f_globals, "ns-viewer makes its viewer by the name ViewerState")
    frame.f_globals["ViewerState"] = viewer_class()
    settings = frame.f_locals["self"].viewer
    if settings.websocket_host == type(settings).websocket_host and "viewer.websocket_host" not in typed_flags():
        settings.websocket_host = default_host


def running_subcommand() -> Any:
    """The subcommand of `ns-render` or `ns-export` that is among the callers, as tyro filled it in. Else None.

    It is matched by place, since importing the two scripts would cost every other command seconds.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        *_, package, _, script = ("", "", *Path(frame.f_code.co_filename).parts)
        if (package, frame.f_code.co_name) == ("nerfstudio", "main") and script in ("render.py", "exporter.py"):
            require(hasattr(frame.f_locals.get("self"), "load_config"), "a subcommand is a class with a main method")
            return frame.f_locals["self"]
    return None


def allow_whole_crop_angles(subcommand: Any) -> None:
    """A camera path whose `crop_rot` has a 0 for a 0.0, as JavaScript writes it, fails an assertion in viser."""
    script = subcommand.main.__globals__
    require("get_crop_from_json" in script, "ns-render reads a crop with get_crop_from_json")
    read = script["get_crop_from_json"]
    script["get_crop_from_json"] = lambda path: read(json.loads(json.dumps(path), parse_int=float))


# Checkpoints


class _Skipped:
    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


class _TensorUnpickler(pickle.Unpickler):
    """Builds tensors and nothing else. NumPy scalars become placeholders."""

    _ALLOWED = ("torch._utils._rebuild_tensor_v2", "collections.OrderedDict")
    _SKIPPED = ("numpy.dtype", "numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar", "_codecs.encode")

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" in self._SKIPPED:
            return _Skipped
        if f"{module}.{name}" in self._ALLOWED:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"{module}.{name} is not allowed")


def load_tensors(path: Path, device: str) -> Any:
    """`torch.load` that runs no code from the file, and also reads Splatfacto's checkpoints.

    Those hold learning rates as NumPy scalars, which `weights_only` refuses and torch before 2.6 cannot be told to
    allow.
    """
    try:
        return torch.load(path, device, weights_only=True)
    except pickle.UnpicklingError:
        restricted = SimpleNamespace(Unpickler=_TensorUnpickler, __name__=__name__)
        return torch.load(path, device, restricted, weights_only=False)


# The viewer. Nerfstudio builds all of its parts inside one constructor, and viser starts serving inside its own.

_LEAST_RESOLUTION, _MOST_RESOLUTION = 64, 2048  # the ends of the Max res slider
_LEAST_SIDE = 8
_ATTEMPTS = 3
_SECONDS_BETWEEN_REDRAWS = 0.5
_DEPTH_BUFFER, _FAR = "gl_z_buf_depth", 1e3
_NOT_PICTURES = _DEPTH_BUFFER, "background"
_REMOTE_SCRIPT = re.compile(rb'<script[^>]*src="https?://[^>]*></script>')
# `show_share_button=False` would blank a narrow page in viser 0.2.7.
_NO_SHARE_BUTTON = b"<style>button:has(.tabler-icon-share) {display: none}</style></head>"
# Viser 0.2.7's page reads a changed scene node's children on a timer, by when the node may have been removed.
_LATE_READ = re.compile(rb"(getState\(\)\.nodeFromName\[[\w$]+\.name\])\.children")

Vector = tuple[float, float, float]


@dataclass(frozen=True)
class _ServedFile:
    """Stands in for the `Path` of viser's web page, of which its server uses only these methods."""

    root: Path
    may_share: bool
    name: str = ""

    def __truediv__(self, name: str) -> "_ServedFile":
        return replace(self, name=name)

    def exists(self) -> bool:
        """Viser would follow `..` to any file on the machine."""
        path = self.root / self.name
        return ".." not in self.name and path.is_relative_to(self.root) and path.is_file()

    def read_bytes(self) -> bytes:
        contents = (self.root / self.name).read_bytes()
        if self.name.endswith(".js"):
            return _LATE_READ.sub(rb"\1?.children??[]", contents)
        if self.name != "index.html":
            return contents
        page = _REMOTE_SCRIPT.sub(b"", contents)  # analytics
        return page if self.may_share else page.replace(b"</head>", _NO_SHARE_BUTTON)


def _taking_turns(connection: Any) -> Any:
    """Viser 0.2.7 sends from two tasks. If a slow browser keeps both waiting, websockets 17 drops the connection."""
    turn, drain = asyncio.Lock(), connection.drain

    async def drain_in_turn() -> None:
        async with turn:
            await drain()

    connection.drain = drain_in_turn
    return connection


class _PrivateServer(viser.infra.WebsockServer):
    """Sends the browser to no other site, and opens no public tunnel unless it may."""

    def __init__(self, may_share: bool, *, http_server_root: Path, **kwargs: Any) -> None:
        self._may_share = may_share
        super().__init__(http_server_root=_ServedFile(http_server_root, may_share), **kwargs)  # type: ignore[arg-type]

    def start(self) -> None:
        if (protocol := vars(viser.infra._infra).get("WebSocketServerProtocol")) is None:  # Viser 1.0 has no need.
            return super().start()
        from websockets.legacy.server import serve

        in_turns = partial(serve, create_protocol=lambda *args, **kwargs: _taking_turns(protocol(*args, **kwargs)))
        with patch("websockets.server.serve", in_turns):
            super().start()

    def register_handler(self, message_cls: type, callback: Callable) -> None:
        if self._may_share or message_cls.__name__ != "ShareUrlRequest":
            super().register_handler(message_cls, callback)

    def queue_message(self, message: viser.infra.Message) -> None:
        if hasattr(message, "titlebar_content"):
            message.titlebar_content = None  # Its logo is on the web.
        # Viser 0.2.7 puts a message off while another thread sends, so later ones can overtake it.
        getattr(self, "unsafe_send_message", super().queue_message)(message)

    @contextmanager
    def atomic(self) -> Iterator[None]:
        """Viser's stays locked after an error, as when a browser leaves in mid-move. That would hang the process."""
        block = super().atomic()
        block.__enter__()
        try:
            yield
        finally:
            block.__exit__(None, None, None)

    def _handle_incoming_message(self, client_id: viser.infra.ClientId, message: viser.infra.Message) -> Any:
        """A colour that is half typed arrives as NaN, and would print a traceback."""
        value = getattr(message, "updates", {}).get("value")
        if isinstance(value, list | tuple) and not all(part is not None and part == part for part in value):
            vars(message)["updates"] = {}
        return super()._handle_incoming_message(client_id, message)


class ViewerControls(ControlPanel):
    """The Control tab."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Viser 0.2.7 takes Slow for the speed that is chosen at first, and ignores a click that changes nothing.
        self._train_speed.gui_handle._impl.is_button = True

    @property
    def max_res(self) -> int:
        """The browser sends each digit as it is typed, without regard to the slider's ends."""
        return min(max(super().max_res, _LEAST_RESOLUTION), _MOST_RESOLUTION)

    def update_output_options(self, new_options: list[str]) -> None:
        """Nerfstudio also lists a depth buffer of another size, and makes that the split screen's second half."""
        names, second = [name for name in new_options if name not in _NOT_PICTURES], self.split_output_render
        self._output_render.set_options(names)
        self._split_output_render.set_options(names)
        self._split_output_render.value = second if second in names else "depth"

    @property
    def crop_box(self) -> tuple[Vector, Vector, Vector]:
        """Centre, rotation and size, whether or not cropping is on."""
        return self._crop_center.value, self._crop_rot.value, self._crop_scale.value

    @crop_box.setter
    def crop_box(self, box: tuple[Vector, Vector, Vector]) -> None:
        for element, (x, y, z) in zip((self._crop_center, self._crop_rot, self._crop_scale), box, strict=True):
            element.value = float(x), float(y), float(z)

    def hide_training_controls(self) -> None:
        self._train_speed.set_hidden(True)
        self._train_util.set_hidden(True)


class _RenderThread(RenderStateMachine):
    viewer: "HookedViewer"

    def run(self) -> None:
        """A frame that fails is reported once and skipped."""
        reported = set()
        while self.running:
            try:
                super().run()
            except Exception as error:
                self.state = "high"  # which draws nothing until something changes
                if repr(error) not in reported:
                    reported.add(repr(error))
                    traceback.print_exc()
                    self.client.add_notification("This view could not be drawn", str(error))

    def action(self, action: RenderAction) -> None:
        """It fails if this thread takes the pending action meanwhile, and its caller may be the training loop."""
        for _ in range(_ATTEMPTS):
            with suppress(AttributeError):
                return super().action(action)

    def _calculate_image_res(self, aspect_ratio: float) -> tuple[int, int]:
        height, width = super()._calculate_image_res(aspect_ratio)
        return max(height, _LEAST_SIDE), max(width, _LEAST_SIDE)

    def _render_img(self, camera_state: CameraState) -> dict[str, Tensor]:
        try:
            outputs = super()._render_img(camera_state)
        finally:  # Nerfstudio leaves the viewer's colour in the model, where it would change the run's scores.
            self.viewer.pipeline.model.set_background(self.viewer.model_background)
        if (depth := outputs.get(_DEPTH_BUFFER)) is not None:  # Empty space must not hide the markers behind it.
            alpha = torch.nn.functional.interpolate(outputs["accumulation"][None, None, ..., 0], depth.shape[:2])
            outputs[_DEPTH_BUFFER] = depth.where(alpha[0, 0, ..., None] > 0.5, _FAR)
        return outputs | self.viewer.extra_outputs(get_camera(camera_state, *outputs["rgb"].shape[:2]), outputs)


class _CameraPath(render_panel.CameraPath):
    def update_spline(self) -> None:
        """Nerfstudio stops computing the spline while it is hidden, and then saves the stale one."""
        is_shown, self.show_spline = self.show_spline, True
        super().update_spline()
        self.show_spline = is_shown
        if not is_shown:
            super().update_spline()


class StockRenderTab:
    """Adds nerfstudio's Render tab, which keeps its controls in local variables, and gives access to them."""

    def __init__(self, server: ViserServer, config_path: Path, datapath: Path, controls: ControlPanel) -> None:
        self.inputs: dict[str, GuiInputHandle] = {}
        """By label."""
        kinds = "slider", "vector2", "dropdown", "checkbox", "number", "text", "button"
        recording: dict = {f"add_{kind}": partial(self._add, getattr(server.gui, f"add_{kind}")) for kind in kinds}
        with patch.multiple(server.gui, **recording), patch.object(render_panel, "CameraPath", _CameraPath):
            self.state = render_panel.populate_render_tab(server, config_path, datapath, controls)
        self._lock = threading.RLock()
        for handle in self.inputs.values():
            handle._impl.update_cb[:] = [partial(self._one_at_a_time, handle._impl.update_cb.copy())]
        self.generate_button = cast(GuiButtonHandle, self.inputs["Generate Command"])
        """Its own callback has moved to `save_path`."""
        self._save = self.generate_button._impl.update_cb.pop()

    def save_path(self) -> None:
        """Writes the file, without showing nerfstudio's command for it, which a shell would split at spaces."""
        self._save(MagicMock())

    def pause(self) -> None:
        """Ends the thread that plays the path, which runs while this button is hidden."""
        self.inputs["Play"].visible = True

    def _add(self, add: Callable[..., GuiInputHandle], label: str, *args: object, **kwargs: object) -> GuiInputHandle:
        self.inputs[label] = add(label, *args, **kwargs)
        return self.inputs[label]

    def _one_at_a_time(self, callbacks: list[Callable], event: viser.GuiEvent) -> None:
        """Viser runs callbacks on many threads, and these share one camera path."""
        with self._lock:
            for callback in callbacks:
                callback(event)


def _attributes_of_type(pipeline: torch.nn.Module, kind: type, folder: str) -> list[tuple[str, object]]:
    """Nerfstudio's search for viewer elements evaluates every property, of which some are slow or need training."""
    found = (item for module in pipeline.modules() for item in vars(module).items())
    return [(f"{folder}/{name}", value) for name, value in found if isinstance(value, kind)]


class HookedViewer(stock_viewer.Viewer):
    """Nerfstudio's viewer, kept private, with hooks for the parts that a subclass supplies."""

    control_panel: ViewerControls

    def __init__(self, config: ViewerConfig, log: Path, datapath: Path, pipeline: Any, *args: Any) -> None:
        _require_viewer_hooks()
        self.model_background = pipeline.model.background_color
        self._connecting, self._next_redraw = threading.Lock(), 0.0
        parts: dict = {
            "ControlPanel": ViewerControls,
            "parse_object": _attributes_of_type,
            "populate_render_tab": lambda server, config_path, *_: self.add_render_tab(config_path),
            "populate_export_tab": lambda server, controls, config_path, _: self.add_export_tab(config_path),
        }
        server = partial(_PrivateServer, config.make_share_url)
        with patch.multiple(stock_viewer, **parts), patch.object(viser.infra, "WebsockServer", server):
            super().__init__(config, log, datapath, pipeline, *args)
        require(isinstance(self.viser_server._websock_server, _PrivateServer), "viser serves through WebsockServer")
        require(hasattr(self.viser_server.gui, "_thread_executor"), "viser runs its callbacks in a pool")

    def add_render_tab(self, config_path: Path) -> render_panel.RenderTabState:
        raise NotImplementedError

    def add_export_tab(self, config_path: Path) -> None:
        raise NotImplementedError

    def extra_outputs(self, camera: Cameras, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Pictures to offer under Output type, beside the model's."""
        raise NotImplementedError

    def on_controls_changed(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """Lets callbacks and frames finish, and starts no more. The page stays as it is."""
        pool: Any = self.viser_server.gui._thread_executor
        pool.submit = lambda *_: Future()  # A pool that is shut down would raise at each message from a browser.
        pool.shutdown()
        for thread in threading.enumerate():  # That of a browser which has left may still be drawing.
            if isinstance(thread, _RenderThread) and thread.viewer is self:
                thread.running = False
                thread.join()

    def handle_new_client(self, client: ClientHandle) -> None:
        with self._connecting, patch.object(stock_viewer, "RenderStateMachine", _RenderThread):
            super().handle_new_client(client)

    def update_scene(self, step: int, num_rays_per_batch: int | None = None) -> None:
        """Nerfstudio would redraw as often as it can, and a page that cannot keep up falls ever further behind."""
        # It never reads the slider, and at 1 it does not redraw.
        self.train_util = self.control_panel.train_util if time.monotonic() >= self._next_redraw else 1
        with suppress(KeyError):  # A browser that comes or goes meanwhile must not end training.
            super().update_scene(step, num_rays_per_batch)
        if self.last_step == step:
            self._next_redraw = time.monotonic() + _SECONDS_BETWEEN_REDRAWS

    def rerender(self) -> None:
        for thread in list(self.render_statemachines.values()):
            thread.action(RenderAction("move", self.get_camera_state(thread.client)))

    def _trigger_rerender(self) -> None:
        if self.ready:
            self.on_controls_changed()
            self.rerender()


def _require_viewer_hooks() -> None:
    """An override or a patch of something that was renamed would never be called."""
    from viser import _messages

    hooks: dict[Any, list[str]] = {
        stock_viewer: [
            "ControlPanel",
            "RenderStateMachine",
            "parse_object",
            "populate_render_tab",
            "populate_export_tab",
        ],
        stock_viewer.Viewer: ["handle_new_client", "_trigger_rerender"],
        RenderStateMachine: ["action", "_calculate_image_res", "_render_img"],
        ControlPanel: ["max_res", "update_output_options"],
        render_panel.CameraPath: ["update_spline"],
        viser.infra.WebsockServer: ["register_handler", "queue_message", "_handle_incoming_message"],
        _messages: ["ShareUrlRequest"],
    }
    for owner, names in hooks.items():
        for name in names:
            require(hasattr(owner, name), f"{owner.__name__} has {name}")
