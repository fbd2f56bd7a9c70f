"""Calls a function in a process of its own, so that it starts cold and has its own threads and peak memory."""

import json
import os
import pkgutil
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lpm_nerfstudio import commands
from lpm_nerfstudio.errors import exit_on_user_error

# The current folder leaves the path, as a checkout of nerfstudio in it would hide the installed one.
_CHILD = f"import sys; del sys.path[0]; from {__name__} import answer; answer(*sys.argv[1:])"
_CALLED_AT = "LPM_CALLED_AT"


def call(function: str, folder: Path, environment: Mapping[str, str] | None = None, /, **arguments: object) -> Any:
    """What `MODULE:FUNCTION` returns. Its log is in `folder`. Paths among the arguments become strings."""
    (commands.make_folder(folder) / "arguments.json").write_text(json.dumps(arguments, default=str))
    environment = {**(environment or {}), _CALLED_AT: str(time.time())}
    commands.run([sys.executable, "-c", _CHILD, function, folder], folder / "call.log", environment)
    return json.loads((folder / "returned.json").read_bytes())


@exit_on_user_error()
def answer(function: str, folder: str) -> None:
    returned = pkgutil.resolve_name(function)(**json.loads(Path(folder, "arguments.json").read_bytes()))
    Path(folder, "returned.json").write_text(json.dumps(returned))


def seconds_since_call() -> float:
    """Inside the called function. It includes Python's own start and every import."""
    return time.time() - float(os.environ[_CALLED_AT])


def peak_memory() -> int:
    """This process's largest resident size so far, in bytes."""
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * commands.MAXRSS_UNIT


def with_threads(threads: int) -> dict[str, str]:
    return {"OMP_NUM_THREADS": str(threads)}


def default_threads() -> int:
    """How many threads a command may use if it is not told."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return int(os.environ.get("OMP_NUM_THREADS") or cores)
