"""What the check brings along: a packed scene, and the wheels of what `ns-train` imports beyond the usual libraries."""

import os
import re
import shutil
import sys
import zipfile
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from lpm_nerfstudio import commands
from lpm_nerfstudio.errors import UserError

CHECKOUT = Path(__file__).parents[2]
THIS_PYTHON = "{}.{}".format(*sys.version_info)
MOST_BYTES = 60 * 2**20
"""With the checkout, that stays under 64 MiB."""

BROUGHT = """appdirs dill docstring-parser fpsample gsplat msgspec multiprocess nerfacc nerfstudio pathos platformdirs
pox ppft pyquaternion pytorch-msssim rawpy splines tensorly trimesh typeguard tyro viser websockets""".split()  # noqa: SIM905
EXPECTED = """cv2 filelock imageio jaxtyping matplotlib numba numpy PIL psutil requests rich scipy setuptools
tensorboard torch torchvision tqdm yaml""".split()  # noqa: SIM905
"""Modules that are too large to bring, or that machines with torch usually have."""
_PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 29))]
_AGAIN = "Where the project is installed, run: make gpu-kit SCENE=/path/to/capture GPU_PYTHON=" + THIS_PYTHON


@dataclass(frozen=True)
class Kit:
    folder: Path

    @property
    def scene(self) -> Path:
        return self.folder / "scene"

    def _wheels(self, python: str) -> Path:
        return self.folder / f"wheels-{python}"

    def prepare(self, capture: Path, python: str, downscale_factor: int | None) -> None:
        """The wheels are of the versions installed here or, where one of those has none, of the latest before it."""
        from gpu_check.scene import pack

        if not re.fullmatch(r"3\.\d+", python):
            raise UserError(f"The Python version is {python!r}. Give it as in 3.12.")
        if capture.is_relative_to(self.folder):
            raise UserError(f"{capture} is in the kit, which is made anew. Move it out.")
        for earlier in self.scene, *self.folder.glob("wheels-3.*"):
            shutil.rmtree(earlier, ignore_errors=True)
        pack(capture, self.scene, downscale_factor)
        print("Downloading wheels.", flush=True)
        target = ["--python-version", python, *(f"--platform={platform}" for platform in _PLATFORMS)]
        download = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", *target]
        wanted = [f"{name}<={version(name)}" for name in BROUGHT]
        commands.run([*download, "--dest", self._wheels(python), *wanted], self.folder / "pip.log")
        (self.folder / "pip.log").unlink()
        size = sum(path.stat().st_size for path in self.folder.rglob("*") if path.is_file())
        print(f"The kit, {self.folder}, holds {size / 2**20:.1f} MiB.")
        if size > MOST_BYTES:
            raise UserError(f"That is over {MOST_BYTES // 2**20} MiB. Add ARGS='--downscale-factor 2', or more.")

    def unpacked(self, work: Path) -> dict[str, str]:
        """Installs nothing. Returns the environment in which `ns-train` finds its imports and our methods."""
        wheels = sorted(self._wheels(THIS_PYTHON).glob("*.whl"))
        if len(wheels) != len(BROUGHT) or not self.scene.is_dir():
            raise UserError(f"{self.folder} is not a whole kit for Python {THIS_PYTHON}. {_AGAIN}")
        if missing := [name for name in EXPECTED if find_spec(name) is None]:
            raise UserError(f"{sys.executable} lacks {', '.join(missing)}. Install them, or choose another PYTHON.")
        # Once for each, since newer times on gsplat's sources would have it built again.
        for wheel in (wheel for wheel in wheels if not (work / "packages" / wheel.name).exists()):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(work / "packages")
            (work / "packages" / wheel.name).touch()
        return {
            "PYTHONPATH": os.pathsep.join(map(str, [CHECKOUT, CHECKOUT / "scripts", work / "packages"])),
            "TORCH_EXTENSIONS_DIR": str(work / "extensions"),
            "NERFSTUDIO_METHOD_CONFIGS": _listed(entry_points("method")),
            "NERFSTUDIO_DATAPARSER_CONFIGS": _listed(entry_points("dataparser")),
        }


def entry_points(kind: str) -> dict[str, str]:
    """The checkout's, which need not be installed."""
    project = (CHECKOUT / "pyproject.toml").read_text(encoding="utf-8")  # Python 3.10 has no parser for it.
    section = project.partition(f'"nerfstudio.{kind}_configs"]')[2].partition("\n[")[0]
    return dict(re.findall(r'^(\S+) = "(.+)"$', section, re.MULTILINE))


def _listed(targets: dict[str, str]) -> str:
    return ",".join(f"{name}={target}" for name, target in targets.items())
