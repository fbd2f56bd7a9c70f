"""Calls the `ns-*` entry points in processes of their own, forked from one that has done the slow imports."""

import functools
import importlib
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch

_MODULES = {
    "ns-train": "nerfstudio.scripts.train",
    "ns-eval": "nerfstudio.scripts.eval",
    "ns-render": "nerfstudio.scripts.render",
    "ns-export": "nerfstudio.scripts.exporter",
    "ns-viewer": "nerfstudio.scripts.viewer.run_viewer",
}
_OURS = ["plugin.trainer", "plugin.runs.additions"]
# Importing the kernels here also ties them to the usual cache, so that a test with its own does not compile them.
_KERNELS = ["render.cpu.rasteriser", "render.cpu.loss", "render.cpu.adam"]
_LAZY = ["pytest", "torch._dynamo"]
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload([*_MODULES.values(), *(f"lpm_nerfstudio.{name}" for name in _OURS + _KERNELS), *_LAZY])
_PATIENCE = 600

METHODS = DEFAULT, PAPER = "splatfacto-lpm", "splatfacto-lpm-paper"
SPACETIME = "splatfacto-lpm-spacetime"
ALL_METHODS = (*METHODS, "splatfacto-lpm-mip", "splatfacto-lpm-pixel", "splatfacto-lpm-2dgs", SPACETIME)
SHORT_RUN = [
    *("--max-num-iterations", 80, "--vis", "tensorboard", "--machine.seed", 3),
    *("--pipeline.model.refine-every", 10, "--pipeline.model.stop-split-at", 70),
    *("--pipeline.model.reset-alpha-every", 4, "--pipeline.model.cull-alpha-thresh", 0.02),
]
"""Grows, runs LPM, resets opacities and changes resolution, all within 80 steps."""


@dataclass
class Result:
    status: int
    output: str

    def succeeded(self):
        assert self.status == 0, self.output
        assert "Traceback" not in self.output, self.output
        return self

    def refused(self, *phrases):
        assert self.status == 1, self.output
        assert "Traceback" not in self.output, self.output
        message = self.output[self.output.index("Error: ") :]
        assert all(str(phrase) in message for phrase in phrases), message
        return self


@functools.cache
def _cache():
    return tempfile.TemporaryDirectory()


class Command:
    """`before` is called first in the new process, to arrange a fault. Leaving the `with` block kills the process."""

    def __init__(self, *words, before=None, cwd=None, environment=None):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        environment = {"LPM_CACHE_DIR": _cache().name} | (environment or {})
        environment = os.environ | {name: str(value) for name, value in environment.items()}
        arguments = ([str(word) for word in words], before, cwd or Path.cwd(), environment, self._log.name)
        self.process = _FORKS.Process(target=_enter, args=arguments)
        self.process.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.join()
        self._log.close()

    @property
    def output(self):
        return Path(self._log.name).read_text(errors="replace")

    def wait_for(self, condition):
        deadline = time.monotonic() + _PATIENCE
        while not (found := condition()):
            assert self.process.is_alive() and time.monotonic() < deadline, self.output
            time.sleep(0.005)
        return found

    def finish(self):
        self.process.join(_PATIENCE)
        return Result(self.process.exitcode, self.output)


def _enter(words, before, cwd, environment, log):
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in sys.stdout, sys.stderr:
        os.dup2(descriptor, stream.fileno())
        stream.reconfigure(line_buffering=True)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start with it ignored
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # and nohup's with this
    sys.argv = words
    if before:
        before()
    importlib.import_module(_MODULES[words[0]]).entrypoint()


def run(*words, **options):
    with Command(*words, **options) as command:
        return command.finish()


def new_run(capture, output, *flags, method=DEFAULT):
    """The words of a command that trains into `folder_of(output)`."""
    place = ["--output-dir", output, "--experiment-name", "scene", "--timestamp", "run"]
    return ["ns-train", method, "--data", capture, *place, *SHORT_RUN, *flags]


def folder_of(output, method=DEFAULT):
    return output / "scene" / method / "run"


def resume(folder, *flags, method=DEFAULT, **options):
    return run("ns-train", method, "--load-dir", folder, *flags, **options)


def evaluate(folder, output, **options):
    return run("ns-eval", "--load-config", folder / "config.yml", "--output-path", output, **options)


def checkpoints(folder):
    return sorted((folder / "nerfstudio_models").glob("step-*.ckpt"))


def latest(folder):
    return torch.load(checkpoints(folder)[-1], weights_only=True)


def summary_of(folder):
    return json.loads((folder / "summary.json").read_text())


def metrics_of(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def assert_same_training(first, second):
    """Bit for bit."""
    first, second = (_as_bytes(latest(folder) | {"train_seconds": 0}) for folder in (first, second))
    assert [part for part in first | second if first[part] != second[part]] == []


def _as_bytes(tree):
    if isinstance(tree, dict):
        return {name: _as_bytes(value) for name, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [_as_bytes(value) for value in tree]
    return (tree.shape, tree.numpy().tobytes()) if torch.is_tensor(tree) else tree
