"""The runs of a protocol, summed up over seeds and scenes, as tables and a plot."""

from collections import defaultdict
from pathlib import Path
from statistics import fmean

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from lpm_nerfstudio.bench.protocol import Protocol
from lpm_nerfstudio.bench.results import as_text, table

_COLUMNS = {  # heading, unit and format
    "psnr": ("PSNR", 1, ".2f"),
    "gain_fitted_psnr": ("PSNR, gain fitted", 1, ".2f"),
    "ssim": ("SSIM", 1, ".4f"),
    "lpips": ("LPIPS", 1, ".4f"),
    "gaussians": ("Gaussians", 1, ",.0f"),
    "train_seconds": ("training, s", 1, ".1f"),
    "wall_seconds": ("whole command, s", 1, ".1f"),
    "peak_bytes": ("peak memory, MiB", 2**20, ",.0f"),
}
_PAPERS_RULES = (
    "Scored as 3DGS is: on 8-bit renders, with SSIM's window padded with zeros, and with LPIPS ({network}) given "
    "colours from 0 to 1. These are not ns-eval's figures."
)


def summarise(runs: list[dict]) -> list[dict]:
    """A row for each scene and method, then one for each method over all the scenes, whose `scene` is None."""
    rows = [_over_seeds(scene, method, group) for (scene, method), group in _grouped(runs, "scene", "method").items()]
    if len(_grouped(runs, "scene")) > 1:
        rows += [_over_seeds(None, method, group) for (method,), group in _grouped(runs, "method").items()]
    return rows


def _grouped(runs: list[dict], *keys: str) -> dict[tuple, list[dict]]:
    groups = defaultdict(list)
    for run in runs:
        groups[tuple(run[key] for key in keys)].append(run)
    return groups


def _over_seeds(scene: str | None, method: str, runs: list[dict]) -> dict:
    """Scenes are averaged first, so that the spread is the seeds' alone."""
    row: dict = {"scene": scene, "method": method, "threads": runs[0]["threads"]}
    for figure in _figures_of(runs):
        by_seed = [fmean(run[figure] for run in group) for group in _grouped(runs, "seed").values()]
        row[figure] = {"mean": fmean(by_seed), "min": min(by_seed), "max": max(by_seed)}
    return row


def _figures_of(runs_or_rows: list[dict]) -> list[str]:
    return [figure for figure in _COLUMNS if all(each.get(figure) is not None for each in runs_or_rows)]


def _cells(row: dict, figures: list[str], protocol: Protocol) -> list[str]:
    def cell(figure: str) -> str:
        _, unit, style = _COLUMNS[figure]
        mean, spread = row[figure]["mean"] / unit, (row[figure]["max"] - row[figure]["min"]) / 2 / unit
        return f"{mean:{style}} ± {spread:{style}}" if len(protocol.seeds) > 1 else f"{mean:{style}}"

    return [cell(figure) for figure in figures]


def quality_tables(summary: list[dict], protocol: Protocol, jobs: int) -> str:
    parts = [_every_scene(summary, protocol, jobs)]
    if protocol.lpips:
        parts.append(_PAPERS_RULES.format(network=protocol.lpips))
    if any(method.published for method in protocol.methods.values()):
        parts.append(_beside_the_paper(summary, protocol))
    return "\n\n".join(parts)


def _every_scene(summary: list[dict], protocol: Protocol, jobs: int) -> str:
    figures = _figures_of(summary)
    header = ["scene", "method", *(_COLUMNS[figure][0] for figure in figures), "threads"]
    rows = [
        [row["scene"] or "(mean)", row["method"], *_cells(row, figures, protocol), str(row["threads"])]
        for row in summary
    ]
    seeds = ", ".join(map(str, protocol.seeds))
    steps = {label: method.steps for label, method in protocol.methods.items() if method.steps != protocol.steps}
    others = "".join(f", {count:,} for {as_text(label)}" for label, count in steps.items())
    conditions = f"{protocol.steps:,} steps{others}; runs at a time: {jobs}; seeds: {seeds}."
    return f"{table(header, rows)}\n\n{conditions} ± is half the range over seeds."


def _beside_the_paper(summary: list[dict], protocol: Protocol) -> str:
    if set(protocol.scenes) != set(protocol.listed):
        scenes = as_text(", ".join(protocol.listed))
        return f"The published figures are left out, because they are means over exactly these scenes: {scenes}."
    figures = [figure for figure in ("psnr", "ssim", "lpips") if figure in summary[0]]
    means = {row["method"]: row for row in summary}  # the last of each method is over all the scenes
    rows = []
    for label, method in protocol.methods.items():
        published = [method.published.name, f"{method.published.psnr:.2f}"] if method.published else ["", ""]
        rows.append([label, *_cells(means[label], figures, protocol), *published])
    header = ["method", *(_COLUMNS[figure][0] for figure in figures), "published method", "published PSNR"]
    return f"{table(header, rows)}\n\n{as_text(protocol.source)}".strip()


_AXES = {"gaussians": "Gaussians", "train_seconds": "training time (s)"}
_MARKERS = "osD^vP<>X*"


@rc_context({"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "lpm"})
def plot_summary(summary: list[dict], path: Path) -> None:
    """One mark for each method, over all the scenes. Its bar is the range over seeds."""
    rows = [row for row in summary if row["scene"] is None] or summary
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (name, label) in zip(panels, _AXES.items(), strict=True):
        marks = []
        for index, row in enumerate(rows):
            psnr, marker = row["psnr"], _MARKERS[index % len(_MARKERS)]
            marks += axes.plot(row[name]["mean"], psnr["mean"], marker, color=f"C{index}")
            axes.vlines(row[name]["mean"], psnr["min"], psnr["max"], color=f"C{index}")
        axes.set(xlabel=label, xlim=(0, None))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("held-out PSNR (dB)")
    figure.legend(marks, [row["method"] for row in rows], loc="outside right center", frameon=False)
    figure.savefig(path, metadata={"Date": None})
