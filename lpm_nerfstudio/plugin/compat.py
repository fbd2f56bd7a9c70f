"""Workarounds for hooks that nerfstudio, viser and torch lack, and for differences between their versions.

Each one checks what it relies on, and tests/runs/test_compat.py has a test for it. Every nerfstudio command imports
this module, so whatever is slow to import waits until it is needed.
"""

import inspect
import pickle
import sys
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from types import FrameType, SimpleNamespace
from typing import Any

import torch

from lpm_nerfstudio.errors import UserError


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


def hide_import_warnings() -> None:
    """Nerfstudio uses two decorators that newer torch deprecates, and users can do nothing about it."""
    warnings.filterwarnings("ignore", r"`torch\.cuda\.amp\.custom_(fwd|bwd)", FutureWarning, r"nerfstudio\.")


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
