"""Tries the installed commands on a small generated scene, on any platform and without pytest or a browser.

python scripts/try_commands.py FOLDER           trains, kills, resumes, serves, evaluates, renders and exports there
python scripts/try_commands.py FOLDER --open    opens and continues a copy of the run that another environment left
"""

import argparse
import json
import shutil
import socket
import subprocess
import sysconfig
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from lpm_nerfstudio import commands
from lpm_nerfstudio.commands import Command, Training
from lpm_nerfstudio.demo.scene import write_scene
from lpm_nerfstudio.errors import UserError, exit_on_user_error

STEPS = 400
LEAST_PSNR = 20
"""The mean colour scores about 13."""
PATIENCE_SECONDS = 1800


def training_in(folder: Path) -> Training:
    return Training("splatfacto-lpm", folder / "scene", folder, STEPS, ["--steps-per-save", 100])


def try_all(folder: Path) -> None:
    training = training_in(folder)
    write_scene(training.data, views=17, width=96, height=72, points=1000)
    training.clear()
    with started(training.command, folder / "killed.log") as wait_until:
        wait_until(lambda: any(training.folder.glob("nerfstudio_models/*.ckpt")))
    require(not (training.folder / "summary.json").exists(), "the run ended before it could be killed")
    run(["ns-train", "splatfacto-lpm", "--load-dir", training.folder], folder)
    check_scores(training.folder, folder)
    config = "--load-config", training.config
    run(["ns-render", "dataset", *config, "--output-path", folder / "renders"], folder)
    require(len(list((folder / "renders/test/rgb").iterdir())) == 3, "ns-render did not draw the held-out views")
    run(["ns-export", "gaussian-splat", *config, "--output-dir", folder], folder)
    run(["ns-lpm", "export", *config, "--output-path", folder / "scene.spz"], folder)
    require(all((folder / name).stat().st_size > 5000 for name in ("splat.ply", "scene.spz")), "an export is empty")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with started(["ns-viewer", *config, "--viewer.websocket-port", port], folder / "viewer.log") as wait_until:
        wait_until(lambda: serves_a_page(port))


def try_opening(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        copy = shutil.copytree(training_in(folder).folder, scratch / "run/splatfacto-lpm/copy")
        check_scores(copy, scratch)
        run(["ns-train", "splatfacto-lpm", "--load-dir", copy, "--max-num-iterations", STEPS + 10], scratch)


def check_scores(run_folder: Path, scratch: Path) -> None:
    run(["ns-eval", "--load-config", run_folder / "config.yml", "--output-path", scratch / "eval.json"], scratch)
    psnr = json.loads((scratch / "eval.json").read_bytes())["results"]["psnr"]
    summary = json.loads((run_folder / "summary.json").read_bytes())
    print(f"PSNR {psnr:.3f} dB, and {summary['psnr']:.3f} when it was trained", flush=True)
    require(summary["steps"] == STEPS, f"the run has {summary['steps']} steps of {STEPS}")
    require(psnr > LEAST_PSNR and abs(psnr - summary["psnr"]) < 0.01, "the score is wrong")


def run(command: Command, folder: Path) -> None:
    print(*command, flush=True)
    commands.run(command, folder / f"{command[0]}.log", {"PYTHONIOENCODING": ""})  # the platform's, as for a user


@contextmanager
def started(command: Command, log: Path) -> Iterator[Callable[[Callable[[], bool]], None]]:
    """Yields a function that waits for a condition. Afterwards the command is killed, with no chance to tidy up."""
    print(*command, flush=True)
    program, *arguments = commands.words(command)
    program = str(Path(sysconfig.get_path("scripts"), program))
    with log.open("wb") as output:
        process = psutil.Popen([program, *arguments], stdin=subprocess.DEVNULL, stdout=output, stderr=output)

    def wait_until(condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            require(process.poll() is None and time.monotonic() < deadline, f"{command[0]} failed: see {log}")
            time.sleep(0.2)

    try:
        yield wait_until
    finally:
        with suppress(psutil.NoSuchProcess):
            family = [*process.children(recursive=True), process]  # Windows runs a command under a launcher.
            for member in family:
                member.kill()
            psutil.wait_procs(family)


def serves_a_page(port: int) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(OSError), direct.open(f"http://127.0.0.1:{port}", timeout=30) as response:
        return b"<html" in response.read()
    return False


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise UserError(otherwise)


@exit_on_user_error()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--open", action="store_true")
    options = parser.parse_args()
    (try_opening if options.open else try_all)(options.folder.absolute())


if __name__ == "__main__":
    main()
