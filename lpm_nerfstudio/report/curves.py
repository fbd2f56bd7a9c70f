"""The course of training, from each run's `metrics.jsonl`."""

import io
import json
from pathlib import Path

from matplotlib import colormaps, colors
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.plugin.pictures import data_uri

_CURVES = {"loss": "Loss", "psnr": "PSNR of the view being trained (dB)", "gaussian_count": "Gaussians"}
_GREY = "#80858f"  # legible on a light page and on a dark one

History = list[dict[str, float]]


def read_history(path: Path) -> History:
    """A resumed run repeats the steps since its checkpoint, and a live one may be in the middle of a line."""
    if not path.exists():
        return []
    try:
        rows = {row["step"]: row for row in map(json.loads, path.read_bytes().split(b"\n")[:-1])}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error}). Remove it to get a report without that run's curves.") from None
    return [rows[step] for step in sorted(rows)]


def run_colour(run: int) -> str:
    return colors.to_hex(colormaps["tab10"](run % 10))


def plot_curves(histories: list[History]) -> dict[str, str]:
    """By title. The page has the legend, so that the runs' names stay text."""
    return {title: _plot(histories, name) for name, title in _CURVES.items()} if any(histories) else {}


def _plot(histories: list[History], name: str) -> str:
    figure, file = Figure((4, 2.5), layout="constrained"), io.BytesIO()
    axes = figure.subplots()
    for run, history in enumerate(histories):
        rows = [row for row in history if name in row]
        axes.plot([row["step"] for row in rows], [row[name] for row in rows], color=run_colour(run), linewidth=1.3)
    if name == "gaussian_count":
        axes.set_ylim(bottom=0)
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlabel("step", color=_GREY)
    axes.tick_params(colors=_GREY, length=0)
    axes.grid(color=_GREY, alpha=0.25)
    axes.spines[:].set_visible(False)
    figure.savefig(file, format="svg", transparent=True, metadata={"Date": None})
    return data_uri("image/svg+xml", file.getvalue())
