"""Measures a shrunken .sog against stock Splatfacto's .ply: bytes, frame rate and held-out PSNR."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, geometric_mean, median

import torch

from lpm_nerfstudio.bench.processes import default_threads
from lpm_nerfstudio.bench.protocol import Protocol
from lpm_nerfstudio.bench.quality import plan_trials, run_protocol
from lpm_nerfstudio.bench.results import publish, table
from lpm_nerfstudio.bench.speed.stopwatch import seconds_of
from lpm_nerfstudio.export.command import Settings, export
from lpm_nerfstudio.export.shrink import Limits
from lpm_nerfstudio.plugin.posed_images import PosedImages
from lpm_nerfstudio.plugin.stored_run import StoredRun
from lpm_nerfstudio.render.types import Gaussians

STOCK = "stock"
_NORMALS_BYTES = 12
"""`ns-export` also writes a zero normal for each Gaussian, which counts towards its size."""
_PASSES = 15


@dataclass(frozen=True)
class Target:
    """As shares of stock's."""

    bytes: float
    gaussians: float


def measure(
    protocol: Protocol, method: str, target: Target, data: Path, runs: Path, jobs: int, output_dir: Path
) -> None:
    run_protocol(protocol, data, runs, jobs=jobs, yardstick=None, fresh=False)
    trials = plan_trials(protocol, data.resolve(), runs.resolve(), jobs, None)
    configs = {(trial.scene, trial.seed, trial.method): trial.training.config for trial in trials}  # type: ignore[union-attr]
    rows = []
    for scene, seed in dict.fromkeys(key[:2] for key in configs):
        stock, ours = (StoredRun(configs[scene, seed, label]) for label in (STOCK, method))
        figures = compare(stock, ours, target, output_dir / f"{Path(scene).name}-{seed}")
        rows.append({"scene": scene, "seed": seed} | figures)
    conditions = {"method": method, "target": vars(target), "threads": default_threads()}
    publish(output_dir, conditions | {"rows": rows}, _table(rows))


def compare(stock: StoredRun, ours: StoredRun, target: Target, folder: Path) -> dict[str, dict[str, float]]:
    """Both files are read back, and drawn by the same renderer from the held-out cameras."""
    ply = export(stock, folder / "stock.ply", Settings())
    stock_bytes = ply.bytes + _NORMALS_BYTES * len(ply.gaussians)
    limits = Limits(target.bytes * stock_bytes, max(1, target.gaussians * len(ply.gaussians)))
    sog = export(ours, folder / "small.sog", Settings(limits=limits))
    rates = _frame_rates([(stock.held_out, ply.gaussians), (ours.held_out, sog.gaussians)])
    return {
        "stock": {"bytes": stock_bytes, "gaussians": len(ply.gaussians), "fps": rates[0]} | stock.scores(ply.gaussians),
        "small": {"bytes": sog.bytes, "gaussians": len(sog.gaussians), "fps": rates[1]} | ours.scores(sog.gaussians),
    }


@torch.no_grad()
def _frame_rates(scenes: list[tuple[PosedImages, Gaussians]]) -> list[float]:
    """The files take turns, so that a change in the machine's load meets both."""
    passes = [[seconds_of(_draw_all, *scene) / len(scene[0]) for scene in scenes] for _ in range(_PASSES)]
    return [1 / median(seconds) for seconds in zip(*passes, strict=True)]


def _draw_all(images: PosedImages, gaussians: Gaussians) -> None:
    for index in range(len(images)):
        images.draw(gaussians, index).colour[0, 0, 0].item()  # waits for a GPU


def _table(rows: list[dict]) -> str:
    def both(row: dict, name: str, style: str, unit: float = 1) -> str:
        return " → ".join(format(row[file][name] / unit, style) for file in ("stock", "small"))

    def gains(chosen: list[dict]) -> list[str]:
        smaller = geometric_mean(row["stock"]["bytes"] / row["small"]["bytes"] for row in chosen)
        faster = geometric_mean(row["small"]["fps"] / row["stock"]["fps"] for row in chosen)
        better = fmean(row["small"]["psnr"] - row["stock"]["psnr"] for row in chosen)
        return [f"{smaller:.1f}×", f"{faster:.2f}×", f"{better:+.2f} dB"]

    columns = ("gaussians", ",.0f"), ("bytes", ".2f", 1e6), ("fps", ".0f"), ("psnr", ".2f")
    lines = [
        [row["scene"], str(row["seed"]), *(both(row, *column) for column in columns), *gains([row])]  # type: ignore[arg-type]
        for row in rows
    ]
    header = ["scene", "seed", "Gaussians", "MB", "frames a second", "PSNR", "smaller", "faster", "PSNR gain"]
    return table(header, [*lines, ["mean", *[""] * 5, *gains(rows)]])
