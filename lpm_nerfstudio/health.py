"""What this machine lacks, and the command that supplies it."""

import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from lpm_nerfstudio.cache import cache_folder
from lpm_nerfstudio.cuda_build import load_gsplat
from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.store import SIZE_LIMIT, size_of
from lpm_nerfstudio.system_packages import missing_libraries

_PYTHON = shlex.quote(sys.executable)


@dataclass(frozen=True)
class Finding:
    subject: str
    detail: str
    fix: str | None = None
    """A shell command. None if all is well."""
    is_optional: bool = False


def examine() -> Iterator[Finding]:
    yield Finding("torch", f"{torch.__version__}, {torch.get_num_threads()} CPU threads")
    yield _gpu()
    yield _gsplat() if torch.cuda.is_available() else Finding("gsplat", "its CUDA code is not needed on a CPU")
    yield _system_libraries()
    yield _ffmpeg()
    yield _matcher_weights()
    yield _cache()


def describe_device(device: str, ranks: int = 1) -> str:
    """For the first line of a run, so that a CPU run on a machine with a GPU is never silent."""
    if device != "cpu":
        return "the GPU" if ranks == 1 else f"{ranks} GPUs"
    unused = " (torch cannot use this machine's GPU: run ns-lpm doctor)" if _gpu().fix else ""
    return f"the CPU{unused}" if ranks == 1 else f"{ranks} CPU processes{unused}"


def require_gsplat() -> None:
    if (finding := _gsplat()).fix:
        raise UserError(
            f"There is a GPU, but gsplat cannot use it: {finding.detail}\nTo fix it: {finding.fix}\n"
            "To use the CPU instead, put CUDA_VISIBLE_DEVICES= before the command."
        )


def _gpu() -> Finding:
    if torch.cuda.is_available():
        return Finding("GPU", f"torch can use it, with CUDA {torch.version.cuda}")
    if shutil.which("nvidia-smi") is None:
        return Finding("GPU", "no NVIDIA driver, so runs use the CPU")
    if torch.version.cuda is None:
        fix = f"{_PYTHON} -m pip install --force-reinstall torch torchvision"
        return Finding("GPU", "there is an NVIDIA driver, but this torch was built without CUDA", fix)
    detail = (
        f"torch finds no GPU: CUDA_VISIBLE_DEVICES hides it, or the driver is too old for CUDA {torch.version.cuda} "
        "(nvidia-smi shows the newest that it supports)"
    )
    return Finding("GPU", detail, "unset CUDA_VISIBLE_DEVICES; nvidia-smi")


def _gsplat() -> Finding:
    """Compiles gsplat's CUDA code if this is its first use, and runs one kernel."""
    toolkit = f"conda install -c conda-forge cuda-toolkit={torch.version.cuda or ''}".rstrip("=")
    try:
        from gsplat import quat_scale_to_covar_preci

        if load_gsplat() is None:
            detail = "it compiles its CUDA code at first use, and nvcc is neither on the PATH nor in CUDA_HOME."
            return Finding("gsplat", detail, toolkit)
        quat_scale_to_covar_preci(torch.ones(1, 4, device="cuda"), torch.ones(1, 3, device="cuda"))[0].cpu()
    except (ImportError, OSError, RuntimeError) as error:
        lines = str(error).splitlines() or [repr(error)]
        cause = next((line for line in lines if "error:" in line), lines[0])[:300]
        fix = f"{toolkit} && rm -rf ~/.cache/torch_extensions/*/gsplat_cuda"
        return Finding("gsplat", f"its CUDA code does not build or run ({cause}). nvcc must match torch's CUDA.", fix)
    return Finding("gsplat", "its CUDA code runs")


def _system_libraries() -> Finding:
    missing = missing_libraries()
    if not missing:
        return Finding("system libraries", "all present")
    return Finding("system libraries", "ns-export cannot start", f"sudo apt-get install {' '.join(missing)}")


def _ffmpeg() -> Finding:
    if path := shutil.which("ffmpeg"):
        return Finding("ffmpeg", path)
    return Finding("ffmpeg", "not on the PATH, and ns-render needs it", "sudo apt-get install ffmpeg")


def _matcher_weights() -> Finding:
    from lpm_nerfstudio.matching.lightglue import WEIGHTS, weights_folder

    folder = weights_folder()
    if all((folder / name).is_file() for name in WEIGHTS):
        return Finding("matcher weights", f"in {folder}")
    fix = f"{_PYTHON} -c 'from lpm_nerfstudio.matching.lightglue import load_networks; load_networks()'"
    detail = f"LightGlue's are not in {folder}; the matchers tracks and sift need none"
    return Finding("matcher weights", detail, fix, is_optional=True)


def _cache() -> Finding:
    root = cache_folder("")
    try:
        root.mkdir(parents=True, exist_ok=True)
        kinds = sorted(path for path in root.iterdir() if path.is_dir())
        for folder in root, *kinds:
            with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
                file.write(b"room")
    except OSError as error:
        fix = 'export LPM_CACHE_DIR="$PWD/lpm-cache"'
        return Finding("cache", f"cannot write to {root} ({error.strerror})", fix)
    sizes = ", ".join(f"{kind.name} {size_of(kind) / 2**20:.0f} MiB" for kind in kinds) or "empty"
    return Finding("cache", f"{root}: {sizes}; results are limited to {SIZE_LIMIT // 2**30} GiB of each kind")
