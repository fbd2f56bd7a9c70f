"""Loads gsplat's CUDA code, which it compiles at first use, and supplies what that build takes for granted.

Run as a module, as `make demo` does, it installs NVIDIA's compiler wheels if there is a card and no compiler for it.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import distributions, version
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import torch
from filelock import FileLock

from lpm_nerfstudio.machine import free_memory

_NAME = "gsplat_cuda"
_BYTES_PER_JOB = 4 * 2**30
_FIRST_CUDA_WITH_NVCC_WHEEL = 13  # Earlier wheels of that name hold only the assembler.
_SECONDS_BETWEEN_LOOKS = 3
_SHORT_TORCH_HEADER = """\
// All that gsplat 1.4's kernels use of torch. Parsing the whole of it would take most of each file's time.
#ifdef __CUDACC__
#pragma once
#define AT_PER_OPERATOR_HEADERS
#include <ATen/DeviceGuard.h>
#include <ATen/Dispatch.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/cumsum.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>
namespace torch {
using namespace at;
constexpr auto kFloat32 = at::kFloat, kInt32 = at::kInt, kInt64 = at::kLong;
}
#else
#include_next <torch/extension.h>
#endif
"""


def load_gsplat() -> ModuleType | None:
    """None if there is neither a build nor a compiler. An interrupted build goes on from the files it finished."""
    if (backend := sys.modules.get("gsplat.cuda._backend")) is not None:
        return backend._C
    if find_spec("gsplat.csrc"):  # compiled when it was installed
        from gsplat import csrc

        return csrc
    with build_environment() as folder, FileLock(folder.with_suffix(".lock")), _progress(folder):
        # gsplat empties the folder unless it sees a library in it. It looks for Windows' name on every platform.
        placeholder = folder / f"{_NAME}.lib"
        if not placeholder.exists():
            placeholder.touch()
        try:
            from gsplat.cuda._backend import _C
        finally:
            if placeholder.exists() and placeholder.stat().st_size == 0:
                placeholder.unlink()
    return _C


@contextmanager
def build_environment() -> Iterator[Path]:
    """Yields the build's folder.

    That is torch's usual one, which other methods share, unless the compiler or the list of cards differs from
    theirs: each would then compile everything again after the other.
    """
    from torch.utils import cpp_extension

    usual = Path(cpp_extension._get_build_directory(_NAME, verbose=False))
    wheels = None if _matches_torch(cpp_extension.CUDA_HOME) else _wheel_toolkit()
    toolkit = wheels or cpp_extension.CUDA_HOME
    is_narrowed = _lists_absent_cards() and (wheels or not _libraries_in(usual))
    with patch.dict(os.environ), patch.object(cpp_extension, "CUDA_HOME", toolkit):
        if is_narrowed:
            del os.environ["TORCH_CUDA_ARCH_LIST"]  # torch then builds for the cards that it sees.
        if wheels or is_narrowed:
            os.environ["TORCH_EXTENSIONS_DIR"] = str(usual.with_name("lpm"))
        folder = Path(cpp_extension._get_build_directory(_NAME, verbose=False))
        # gsplat would start ten compilers, whatever the memory.
        os.environ.setdefault("MAX_JOBS", str(max(1, min(os.cpu_count() or 1, free_memory() // _BYTES_PER_JOB))))
        _append("PATH", sysconfig.get_path("scripts"))  # for ninja, in an environment that is not activated
        if toolkit:
            _append("PATH", os.path.join(toolkit, "bin"))
        if wheels:
            _complete_wheels(Path(wheels), folder.with_name("wheels"))
        elif toolkit and not Path(toolkit, "include/cuda_runtime.h").exists():
            _ask_nvcc_for_its_folders(toolkit)
        yield folder


def has_matching_compiler() -> bool:
    from torch.utils.cpp_extension import CUDA_HOME

    return _matches_torch(CUDA_HOME) or _wheel_toolkit() is not None


def compiler_wheels_command() -> list[str] | None:
    """None for a CUDA that has no such wheels. Naming torch keeps pip to the libraries that torch pins."""
    if _cuda_major() < _FIRST_CUDA_WITH_NVCC_WHEEL:
        return None
    wanted = f"cuda-toolkit[nvcc,cccl]=={torch.version.cuda}.*", f"torch=={version('torch')}"
    return [sys.executable, "-m", "pip", "install", *wanted]


def _cuda_major() -> int:
    return int((torch.version.cuda or "0").partition(".")[0])


def _nvcc_says(toolkit: str, *arguments: str) -> str:
    nvcc = shutil.which("nvcc", path=os.path.join(toolkit, "bin"))
    if nvcc is None:
        return ""
    done = subprocess.run([nvcc, *arguments], capture_output=True, text=True, errors="replace")
    return done.stdout + done.stderr


def _matches_torch(toolkit: str | None) -> bool:
    return toolkit is not None and f"release {_cuda_major()}." in _nvcc_says(toolkit, "--version")


def _wheel_toolkit() -> str | None:
    found = (str(wheel.locate_file(f"nvidia/cu{_cuda_major()}")) for wheel in distributions(name="nvidia-cuda-nvcc"))
    return next(filter(_matches_torch, found), None)


def _lists_absent_cards() -> bool:
    """Containers set TORCH_CUDA_ARCH_LIST to every generation, and each adds to the build's time."""
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    present = {torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())}
    return 0 < len(present) < len(listed)


def _complete_wheels(toolkit: Path, additions: Path) -> None:
    """The wheels lack the unversioned name that torch links to. A linker script stands in for it."""
    runtime = toolkit / f"lib/libcudart.so.{_cuda_major()}"
    for name, text in {"libcudart.so": f'INPUT("{runtime}")\n', "torch/extension.h": _SHORT_TORCH_HEADER}.items():
        path = additions / name
        if not path.exists() or path.read_text("utf-8") != text:  # A newer time would have everything built again.
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, "utf-8")
    _append("LIBRARY_PATH", str(additions))
    _append("CPATH", str(additions))


def _ask_nvcc_for_its_folders(toolkit: str) -> None:
    """torch looks for headers and libraries beside nvcc. They are elsewhere if it is a link, a script or conda's."""
    plan = _nvcc_says(toolkit, "--dryrun", "-c", "none.cu")
    for variable, setting, flag in ("CPATH", "INCLUDES", "-I"), ("LIBRARY_PATH", "LIBRARIES", "-L"):
        lines = "".join(re.findall(rf"^#\$ {setting}=.*", plan, re.MULTILINE))
        _append(variable, *re.findall(rf'"{flag}([^"]+)"', lines))


def _append(variable: str, *folders: str) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [os.environ.get(variable), *folders]))


def _libraries_in(folder: Path) -> list[Path]:
    return [path for suffix in (".so", ".pyd") if (path := folder / f"{_NAME}{suffix}").exists()]


@contextmanager
def _progress(folder: Path) -> Iterator[None]:
    """Counts the object files that are newer than the last whole build, as torch hides the compiler's output."""
    import gsplat

    sources = [path for path in Path(gsplat.__file__).parent.glob("cuda/csrc/*") if path.suffix in (".cu", ".cpp")]
    last_built = max((path.stat().st_mtime for path in _libraries_in(folder)), default=0)
    finished = threading.Event()

    def report() -> None:
        shown = 0 if last_built else None  # Loading a finished build says nothing.
        while not finished.wait(_SECONDS_BETWEEN_LOOKS):
            done = sum(path.stat().st_mtime > last_built for path in folder.glob("*.o"))
            if done != shown:
                print(f"Compiling gsplat's CUDA code, once: {done} of {len(sources)} files are done.", flush=True)
                shown = done

    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        finished.set()


def install_compiler() -> None:
    command = compiler_wheels_command()
    if command and torch.cuda.is_available() and not find_spec("gsplat.csrc") and not has_matching_compiler():
        print(f"Installing NVIDIA's compiler for CUDA {torch.version.cuda}, with which gsplat builds itself.")
        raise SystemExit(subprocess.call(command))


if __name__ == "__main__":
    install_compiler()
