"""Runs nerfstudio's commands as a user would, and measures them from outside."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.system_packages import install_advice

Command = Sequence[object]
"""A program and its arguments, each of which is passed as its `str`."""

MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024
_LINES_QUOTED = 5


@dataclass(frozen=True)
class Usage:
    """What a command took."""

    seconds: float
    peak_bytes: int
    """Resident memory, which leaves out a GPU's."""


def run(command: Command, log: Path, environment: Mapping[str, str] | None = None) -> Usage:
    """Runs a command of this Python installation, with its output in `log`. Raises `UserError` if it fails."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    variables = {**os.environ, "PATH": path, "PYTHONIOENCODING": "utf-8", **(environment or {})}
    program, *arguments = words(command)
    program = shutil.which(program, path=path) or program  # Windows would search our PATH, not the child's.
    started = time.time()
    with make_folder(log.parent).joinpath(log.name).open("wb") as output:
        process = subprocess.Popen(
            [program, *arguments], stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=variables
        )
    peak_bytes = _wait_for_peak_memory(process)
    if process.returncode:
        ending = "\n".join(log.read_text("utf-8", errors="replace").splitlines()[-_LINES_QUOTED:])
        raise UserError(f"{command[0]} failed with status {process.returncode}. Its log, {log}, ends:\n{ending}")
    return Usage(time.time() - started, peak_bytes)


def _wait_for_peak_memory(process: subprocess.Popen) -> int:
    if sys.platform == "win32":
        import psutil

        # Windows forgets the peak when a process ends, and runs each command as the child of a launcher.
        peak = 0
        while process.poll() is None:
            with suppress(psutil.Error):
                launcher = psutil.Process(process.pid)
                peak = max(peak, *(each.memory_info().peak_wset for each in [launcher, *launcher.children(True)]))
            time.sleep(0.1)
        return peak
    _, status, resources = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    return resources.ru_maxrss * MAXRSS_UNIT


def words(command: Command) -> list[str]:
    return [str(word) for word in command]


def make_folder(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot make the folder {folder} ({error.strerror}). Choose another --output-dir.") from None
    return folder


def require_ffmpeg() -> None:
    """`ns-render` would find out only after training."""
    if shutil.which("ffmpeg") is None:
        raise UserError(f"ffmpeg, which makes the video, is not on PATH. Install it: {install_advice(['ffmpeg'])}")


@dataclass(frozen=True)
class Training:
    """One `ns-train` command, with a fixed place for its results."""

    method: str
    data: Path
    output_dir: Path
    steps: int
    flags: Command = ()
    """A dataparser and its flags, if any, come last."""

    @property
    def folder(self) -> Path:
        return self.output_dir / "run" / self.method / "latest"

    @property
    def config(self) -> Path:
        return self.folder / "config.yml"

    @property
    def command(self) -> list[str]:
        place = ["--output-dir", self.output_dir, "--experiment-name", "run", "--timestamp", "latest"]
        run_length = ["--max-num-iterations", self.steps]
        return words(
            ["ns-train", self.method, "--data", self.data, *run_length, "--vis", "tensorboard", *place, *self.flags]
        )

    def clear(self) -> None:
        """Removes an earlier attempt, whose checkpoints could be taken for this one's."""
        shutil.rmtree(self.folder, ignore_errors=True)

    def run(self, environment: Mapping[str, str] | None = None) -> dict:
        """Trains from the start. Returns the run's summary, with its wall time and peak memory."""
        self.clear()
        usage = run(self.command, self.output_dir / "train.log", environment)
        summary = json.loads((self.folder / "summary.json").read_bytes())
        if summary["steps"] != self.steps:
            raise UserError(f"{self.folder} stopped after {summary['steps']} of {self.steps} steps. Run it again.")
        return summary | {"wall_seconds": usage.seconds, "peak_bytes": usage.peak_bytes}


def render_command(config: Path, video: Path, *flags: object) -> Command:
    return ["ns-render", "interpolate", "--load-config", config, "--output-path", video, *flags]


def own_command(name: str, config: Path, output: Path, *flags: object) -> Command:
    """One of `ns-lpm`'s that read a run and write a file."""
    return ["ns-lpm", name, "--load-config", config, "--output-path", output, *flags]


def export_command(config: Path, folder: Path) -> Command:
    """It writes `splat.ply`."""
    return own_command("export", config, folder / "splat.ply", "--no-score")
