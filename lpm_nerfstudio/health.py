"""Whether this machine's NVIDIA card can be used, and what to do if not."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from lpm_nerfstudio.cuda_build import compiler_wheels_command, has_matching_compiler, load_gsplat
from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.shell import command_line, pip_command

Version = tuple[int, int]

_OLDEST_CARD = (7, 0)
"""gsplat's kernels call `labeled_partition`, which earlier cards lack."""
_TORCH_BUILDS: dict[str, tuple[int, Version, Version]] = {
    "cu130": (13, (7, 5), (99, 0)),
    "cu126": (12, (7, 0), (9, 0)),
    "cu128": (12, (7, 5), (12, 1)),
    "cu118": (11, (7, 0), (9, 0)),
}
"""The CUDA that each needs of the driver, and its oldest and newest card. The first that fits is advised."""
_TORCH = "torch<2.16"  # as in pyproject.toml
_NEWER_DRIVER = "install a current driver from https://www.nvidia.com/drivers, and restart"


@dataclass(frozen=True)
class Problem:
    cause: str
    fix: str
    """Commands, one a line, where commands can do it."""

    def error(self) -> UserError:
        return UserError(
            f"There is a GPU, but it cannot be used: {self.cause}\nTo fix it: {self.fix}\n"
            "To use the CPU instead, give ns-train --machine.device-type cpu, or set CUDA_VISIBLE_DEVICES=-1."
        )


def choose_device() -> Literal["cpu", "cuda"]:
    """Raises `UserError` rather than leave a card idle through hours of training on the CPU."""
    if problem := torch_problem():
        raise problem.error()
    return "cuda" if torch.cuda.is_available() else "cpu"


def describe_device(device: str, ranks: int = 1) -> str:
    if device == "cpu":
        return "the CPU" if ranks == 1 else f"{ranks} CPU processes"
    return "the GPU" if ranks == 1 else f"{ranks} GPUs"


def require_gsplat() -> None:
    if problem := torch_problem() or gsplat_problem():
        raise problem.error()


def torch_problem() -> Problem | None:
    """None if torch can use the card, if there is none, or if the user has hidden it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return None
    if torch.cuda.is_available():
        card = torch.cuda.get_device_capability() if torch.cuda.device_count() else None
        if card is None or (card >= _OLDEST_CARD and _torch_has_kernels_for(card)):
            return None
        cause = "this torch has no kernels for its compute capability, {}.{}.".format(*card)
        return _needs_another_torch(cause, card, _driver_cuda() or _version_in(torch.version.cuda or "") or (0, 0))
    report = _nvidia_smi()
    if "version mismatch" in report:
        return Problem("its driver has been updated since the machine started.", "restart the machine")
    if (driver := _driver_cuda()) is None:
        return None
    listed = _version_in(_nvidia_smi("--query-gpu=compute_cap", "--format=csv,noheader"))
    built_for = _version_in(torch.version.cuda or "")
    if built_for is None:
        return _needs_another_torch("this torch was built without CUDA.", listed, driver)
    if driver[0] < built_for[0]:
        cause = "its driver runs CUDA up to {}.{}, and this torch was built for {}.{}.".format(*driver, *built_for)
        return _needs_another_torch(cause, listed, driver)
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        cause = f"torch finds no card under CUDA_VISIBLE_DEVICES={os.environ['CUDA_VISIBLE_DEVICES']}."
        return Problem(cause, "unset that variable, or set it to a number that nvidia-smi lists")
    return Problem("nvidia-smi lists it, but torch cannot start CUDA.", _NEWER_DRIVER)


def gsplat_problem() -> Problem | None:
    """Compiles gsplat's CUDA code if this is its first use, and runs one kernel."""
    try:
        from gsplat import quat_scale_to_covar_preci

        if load_gsplat() is None:
            return Problem("gsplat compiles its CUDA code at first use, and there is no nvcc.", _get_a_compiler())
        quat_scale_to_covar_preci(torch.ones(1, 4, device="cuda"), torch.ones(1, 3, device="cuda"))[0].cpu()
    except (ImportError, OSError, RuntimeError, subprocess.CalledProcessError) as error:
        lines = str(error).splitlines() or [repr(error)]
        cause = next((line for line in lines if "error:" in line), lines[0])[:300]
        return Problem(f"gsplat's CUDA code does not build or run ({cause}).", _after_failed_build(error))
    return None


def _after_failed_build(error: Exception) -> str:
    if "pkg_resources" in str(error):  # Early versions of torch build with it.
        return pip_command("install", "setuptools<70")
    if not has_matching_compiler():
        return _get_a_compiler()
    if sys.platform == "win32":
        return "install Visual Studio's C++ build tools, and use their x64 Native Tools Command Prompt"
    if "Python.h" in str(error) or shutil.which(os.environ.get("CXX", "c++")) is None:
        return f"sudo apt-get install g++ python3.{sys.version_info.minor}-dev"
    return "delete torch's folder of builds (TORCH_EXTENSIONS_DIR, or else ~/.cache/torch_extensions), and try again"


def _get_a_compiler() -> str:
    if command := compiler_wheels_command():
        return command_line(command)
    if Path(sys.prefix, "conda-meta").is_dir():
        toolkit = f"cuda-toolkit={torch.version.cuda}"
        return command_line(["conda", "install", "--prefix", sys.prefix, "-c", "conda-forge", "-c", "nvidia", toolkit])
    return (
        f"install CUDA {torch.version.cuda} from https://developer.nvidia.com/cuda-toolkit-archive, and set CUDA_HOME "
        "to its folder (pip has a compiler only for CUDA 13 and later)"
    )


def _needs_another_torch(cause: str, card: Version | None, driver: Version) -> Problem:
    """Drivers from before 2022 do not tell the card's generation."""
    if card is not None and card < _OLDEST_CARD:
        cause = "gsplat needs compute capability {}.{} with any torch, and it has {}.{}.".format(*_OLDEST_CARD, *card)
        return Problem(cause, "use a newer card")
    for build, (cuda, oldest, newest) in _TORCH_BUILDS.items():
        if cuda <= driver[0] and (card is None or oldest <= card <= newest):
            # pip would otherwise keep the installed one. PyPI has one build only, and on Windows it is the CPU's.
            index = f"https://download.pytorch.org/whl/{build}"
            remove = pip_command("uninstall", "-y", "torch", "torchvision")
            install = pip_command("install", _TORCH, "torchvision", "--index-url", index)
            return Problem(cause, f"{remove}\n{install}")
    return Problem(cause, _NEWER_DRIVER)


def _torch_has_kernels_for(card: Version) -> bool:
    """Machine code runs on later cards of its own generation, and PTX on all later cards."""
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return not targets or any(
        (int(major), int(minor)) <= card and (kind == "compute" or int(major) == card[0])
        for kind, major, minor in targets
    )


def _driver_cuda() -> Version | None:
    """The newest CUDA that the driver runs. None without a driver or a card."""
    found = re.search(r"CUDA (?:UMD )?Version *: *(\S+)", _nvidia_smi())
    return _version_in(found[1]) if found else None


def _nvidia_smi(*arguments: str) -> str:
    if (program := shutil.which("nvidia-smi")) is None:
        return ""
    return subprocess.run([program, *arguments], capture_output=True, text=True, errors="replace").stdout


def _version_in(text: str) -> Version | None:
    found = re.search(r"(\d+)\.(\d+)", text)
    return (int(found[1]), int(found[2])) if found else None
