"""`ns-lpm doctor`: what this machine lacks, and the command that supplies it. torch is imported only once it runs."""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version

from lpm_nerfstudio.cache import cache_folder
from lpm_nerfstudio.shell import command_line, pip_command
from lpm_nerfstudio.store import SIZE_LIMIT, size_of
from lpm_nerfstudio.system_packages import install_advice, missing_libraries


@dataclass
class Doctor:
    """Check torch, CUDA, gsplat, system libraries, ffmpeg, matcher weights and the cache, and say how to fix each."""

    def main(self) -> None:
        problems = 0
        for finding in _examine():
            verdict = "ok" if finding.fix is None else "optional" if finding.is_optional else "PROBLEM"
            print(f"{verdict:<9}{finding.subject}: {finding.detail}", flush=True)
            if finding.fix is not None:
                print(f"{'':<9}fix: " + finding.fix.replace("\n", "\n" + " " * 14))
            problems += verdict == "PROBLEM"
        if problems:
            raise SystemExit(1)


@dataclass(frozen=True)
class Finding:
    subject: str
    detail: str
    fix: str | None = None
    """None if all is well."""
    is_optional: bool = False


def _examine() -> Iterator[Finding]:
    yield _torch()
    yield from _gpu()
    yield from (check() for check in (_system_libraries, _ffmpeg, _matcher_weights, _cache))


def _torch() -> Finding:
    import torch

    try:
        torch.zeros(1).numpy()
    except RuntimeError:
        detail = f"{torch.__version__} does not work with NumPy {version('numpy')}"
        return Finding("torch", detail, pip_command("install", "numpy<2"))
    return Finding("torch", f"{torch.__version__}, {torch.get_num_threads()} CPU threads")


def _gpu() -> Iterator[Finding]:
    import torch

    from lpm_nerfstudio.health import gsplat_problem, torch_problem

    if problem := torch_problem():
        yield Finding("GPU", problem.cause, problem.fix)
    elif not torch.cuda.is_available():
        yield Finding("GPU", "no NVIDIA card is visible, so runs use the CPU")
        yield Finding("gsplat", "its CUDA code is not needed on a CPU")
    else:
        yield Finding("GPU", f"torch can use it, with CUDA {torch.version.cuda}")
        problem = gsplat_problem()
        yield Finding("gsplat", problem.cause, problem.fix) if problem else Finding("gsplat", "its CUDA code runs")


def _system_libraries() -> Finding:
    if missing := missing_libraries():
        return Finding("system libraries", "ns-export cannot start", install_advice(missing))
    return Finding("system libraries", "all present")


def _ffmpeg() -> Finding:
    if path := shutil.which("ffmpeg"):
        return Finding("ffmpeg", path)
    return Finding("ffmpeg", "not on the PATH, and ns-render needs it", install_advice(["ffmpeg"]))


def _matcher_weights() -> Finding:
    try:
        from lpm_nerfstudio.matching.lightglue import WEIGHTS, weights_folder
    except ImportError as error:
        detail = f"kornia cannot be imported ({error}); the other matchers do not need it"
        fix = pip_command("install", "--force-reinstall", "--no-deps", f"kornia=={version('kornia')}", "kornia-rs")
        return Finding("LightGlue", detail, fix, is_optional=True)
    folder = weights_folder()
    if all((folder / name).is_file() for name in WEIGHTS):
        return Finding("matcher weights", f"in {folder}")
    download = "from lpm_nerfstudio.matching.lightglue import load_networks; load_networks()"
    detail = f"LightGlue's are not in {folder}; the other matchers need none"
    return Finding("matcher weights", detail, command_line([sys.executable, "-c", download]), is_optional=True)


def _cache() -> Finding:
    root = cache_folder("")
    try:
        root.mkdir(parents=True, exist_ok=True)
        kinds = sorted(path for path in root.iterdir() if path.is_dir())
        for folder in root, *kinds:
            with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
                file.write(b"room")
    except OSError as error:
        fix = "set LPM_CACHE_DIR to a folder that you can write to"
        return Finding("cache", f"cannot write to {root} ({error.strerror})", fix)
    sizes = ", ".join(f"{kind.name} {size_of(kind) / 2**20:.0f} MiB" for kind in kinds) or "empty"
    return Finding("cache", f"{root}: {sizes}; results are limited to {SIZE_LIMIT // 2**30} GiB of each kind")
