"""Results on disk, so that a benchmark picks up where it stopped, and as Markdown tables."""

import json
import platform
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
from rich.cells import cell_len, set_cell_size

from lpm_nerfstudio.commands import make_folder


@dataclass(frozen=True)
class Record:
    """The result of one measurement, kept in its folder for as long as its inputs stay the same."""

    folder: Path
    inputs: dict[str, Any]
    """Everything that the result depends on, except the code."""

    @property
    def _file(self) -> Path:
        return self.folder / "record.json"

    def read(self) -> dict | None:
        try:
            stored = json.loads(self._file.read_text())
        except (OSError, ValueError):  # never made, or cut short
            return None
        return stored["result"] if stored["inputs"] == json.loads(json.dumps(self.inputs, default=str)) else None

    def forget(self) -> None:
        if self._file.exists():
            self._file.unlink()

    def take(self, measure: Callable[[], dict]) -> dict:
        """The stored result, or else a new one."""
        if (result := self.read()) is None:
            self.forget()  # the measurement is about to replace the files that the old result describes
            make_folder(self.folder)
            result = measure()
            self._file.write_text(json.dumps({"inputs": self.inputs, "result": result}, indent=2, default=str))
        return result


def publish(output_dir: Path, results: dict, tables: str) -> None:
    """Writes `results.json` and `results.md`, and prints the latter."""
    machine = {
        "platform": platform.platform(),
        "cores": psutil.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "versions": {name: version(name) for name in ("lpm-nerfstudio", "nerfstudio", "torch", "numba")},
    }
    (output_dir / "results.json").write_text(json.dumps({"machine": machine, **results}, indent=2))
    (output_dir / "results.md").write_text(tables + "\n", encoding="utf-8")
    print(f"\n{tables}\n\nWritten to {output_dir / 'results.md'}, with every figure in results.json beside it.")


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [[as_text(cell) for cell in row] for row in [header, *rows]]
    widths = [max(3, *map(cell_len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(set_cell_size, line, widths))} |" for line in lines)


def as_text(cell: str) -> str:
    """Names of scenes and methods are the user's, and may hold anything."""
    return re.sub(r"([\\|`*_\[\]<>&~])", r"\\\1", " ".join(cell.split()))
