"""`make test-environments`: installs the project into environments like those that nerfstudio's users have.

Each gets nerfstudio first, and then a plain `pip install`, which must leave torch, gsplat and nerfstudio alone.
The commands are tried in each, and each opens the runs that the others made.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path

from uv import find_uv_bin

CHECKOUT = Path(__file__).resolve().parents[1]
WORK = (CHECKOUT / ".environments").resolve()
RELEASE = "nerfstudio==1.1.5"
DOCKER_IMAGE = "torch==2.1.2", "torchvision==0.16.2", "numpy<2", "setuptools<70"
"""As in nerfstudio's Docker image. That torch works with no later NumPy, and builds with no later setuptools."""
NEWEST_TORCH = "torch<2.16"
"""The newest under which nerfstudio starts."""
LEFT_ALONE = "torch", "torchvision", "gsplat", "nerfstudio", "viser", "numpy"
TESTS = "tests/runs/test_compat.py", "tests/runs/test_stored_runs.py", "tests/commands/test_live_viewer.py"
"""Beyond `try_commands.py`: what we assume of nerfstudio and viser, the released runs, and the viewer in a browser."""
SETTINGS = {
    "OMP_NUM_THREADS": "1",
    "PIP_CONSTRAINT": os.devnull,  # Under one in the machine's pip settings, any install could replace torch.
    "UV_HTTP_TIMEOUT": "600",
}
UNSET = "PYTHONPATH", "PYTHONDONTWRITEBYTECODE"
"""The first would hide the installed copy. Under the second, each command would compile all that it imports."""


@dataclass(frozen=True)
class Environment:
    name: str
    python: str
    packages: tuple[str, ...]
    tests: tuple[str, ...] = TESTS

    @property
    def interpreter(self) -> Path:
        return WORK / self.name / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")

    @property
    def outputs(self) -> Path:
        return WORK / f"{self.name}-outputs"

    def build(self) -> None:
        """Without the project."""
        print(f"Building {self.name}: Python {self.python}, {', '.join(self.packages)}", flush=True)
        run(find_uv_bin(), "venv", "--clear", "--seed", "--python", find_python(self.python), WORK / self.name)
        run(find_uv_bin(), "pip", "install", "--python", self.interpreter, *self.packages)

    def install(self, source: Path) -> None:
        before = self._versions()
        run(self.interpreter, "-m", "pip", "install", "--no-compile", f"{source}[test]")
        if (after := self._versions()) != before:
            raise SystemExit(f"Installing the project changed {before} to {after}.")
        site = run(self.interpreter, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip()
        expected = files_in(source / "lpm_nerfstudio") | {"bench/protocols" / p for p in files_in(source / "configs")}
        if missing := expected - files_in(Path(site, "lpm_nerfstudio")):
            raise SystemExit(f"The installed package lacks {sorted(missing)}. See package-data in pyproject.toml.")
        print(f"{self.name}: pip install left {', '.join(map(' '.join, after.items()))}.", flush=True)

    def test(self) -> None:
        shutil.rmtree(self.outputs, ignore_errors=True)
        run(self.interpreter, "scripts/try_commands.py", self.outputs)
        # Unlike `python -m pytest`, the script leaves the checkout off the path, so the installed copy is tested.
        printed = run(self.interpreter.with_name("pytest"), "--quiet", *self.tests)
        print(f"{self.name}: the commands work, and {printed.splitlines()[-1]}.", flush=True)

    def open_run_of(self, other: "Environment") -> None:
        run(self.interpreter, "scripts/try_commands.py", other.outputs, "--open")
        print(f"{self.name} opens and continues the run of {other.name}.", flush=True)

    def _versions(self) -> dict[str, str]:
        listed = json.loads(run(find_uv_bin(), "pip", "list", "--python", self.interpreter, "--format", "json"))
        return {package["name"]: package["version"] for package in listed if package["name"] in LEFT_ALONE}


def run(*command: object) -> str:
    """Its output is shown only if it fails, as two commands run side by side."""
    variables = {name: value for name, value in os.environ.items() if name not in UNSET} | SETTINGS
    done = subprocess.run(list(map(str, command)), cwd=CHECKOUT, env=variables, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{done.stdout}{done.stderr}\nThis failed: {' '.join(map(str, command))}")
    return done.stdout


def find_python(version: str) -> str | Path:
    """One that is installed, or else conda-forge's, or else the version alone, which uv downloads."""
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if conda is None or subprocess.run([find_uv_bin(), "python", "find", version], capture_output=True).returncode == 0:
        return version
    if not (prefix := WORK / f"python-{version}").exists():
        run(conda, "create", "--yes", "--prefix", prefix, "--channel", "conda-forge", f"python={version}")
    return prefix


def files_in(folder: Path) -> set[Path]:
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


def clean_copy() -> Path:
    """Of the files that git sees, as setuptools would also package whatever an earlier build left."""
    shutil.rmtree(source := WORK / "source", ignore_errors=True)
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard").splitlines():
        if (CHECKOUT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, source / name)
    return source


def require_all(jobs: list[Future]) -> None:
    """Shows every failure, since each environment takes minutes."""
    if failures := [str(error) for job in jobs if (error := job.exception())]:
        raise SystemExit("\n".join(failures))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=["oldest", "main", "newest"])
    parser.add_argument("--nerfstudio-main", type=Path, help="a checkout or an archive of nerfstudio's main branch")
    parser.add_argument("--reuse", action="store_true", help="install into the environments that the last run left")
    options = parser.parse_args()
    if "main" in options.names and not options.nerfstudio_main:
        parser.error("main needs a copy of the branch: make test-environments NERFSTUDIO_MAIN=/path/to/nerfstudio")
    known = (
        Environment("oldest", "3.10", (*DOCKER_IMAGE, RELEASE), (*TESTS, "tests/matching/test_lightglue.py")),
        Environment("main", "3.10", (*DOCKER_IMAGE, str(Path(options.nerfstudio_main or "").resolve()))),
        Environment("newest", "3.12", (NEWEST_TORCH, RELEASE), (*TESTS, "tests/matching/test_lightglue.py")),
    )
    chosen, source = [each for each in known if each.name in options.names], clean_copy()
    for environment in chosen:
        if not (options.reuse and environment.interpreter.exists()):
            environment.build()
        environment.install(source)
    with ThreadPoolExecutor(2) as pool:
        require_all([pool.submit(each.test) for each in chosen])
        require_all([pool.submit(first.open_run_of, second) for first, second in permutations(chosen, 2)])


if __name__ == "__main__":
    main()
