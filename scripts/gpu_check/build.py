"""The jobs that need only torch and gsplat."""

import platform
import time
from importlib.metadata import version

import torch

from lpm_nerfstudio.cuda_build import load_gsplat
from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.health import require_gsplat


def describe_machine() -> dict:
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    versions = {name: version(name) for name in ("torch", "numba", "numpy")}
    return {"gpu": gpu, "cuda": torch.version.cuda, "python": platform.python_version(), **versions}


def build() -> dict:
    """As a user's first run does. Without a GPU, the code is built and loaded but not run."""
    started = time.perf_counter()
    if torch.cuda.is_available():
        require_gsplat()
    elif load_gsplat() is None:
        raise UserError("gsplat cannot be built, because there is no nvcc. Put it on the PATH, or set CUDA_HOME.")
    return {"seconds": time.perf_counter() - started, "ran_a_kernel": torch.cuda.is_available()}
