"""What a finished run prints last, and leaves in `summary.json`."""

import json
from pathlib import Path
from typing import Any

from lpm_nerfstudio.density.population import finite_rows
from lpm_nerfstudio.plugin.runs import files, vitals
from lpm_nerfstudio.shell import command_line


def summarise(pipeline: Any, run: Path, steps: int, train_seconds: float, setup_seconds: float) -> None:
    model = pipeline.model
    scores = pipeline.get_average_eval_image_metrics() if pipeline.datamanager.eval_dataset else {}
    # Those that broke since the last removal are left out whenever the checkpoint is opened.
    gaussians = int(finite_rows(model.gauss_params.values()).sum())
    summary = {
        "psnr": scores.get("psnr"),
        "ssim": scores.get("ssim"),
        "gaussians": gaussians,
        "steps": steps,
        "train_seconds": train_seconds,
        "setup_seconds": setup_seconds,
    }
    files.write_text(run, files.SUMMARY, json.dumps(summary, indent=2) + "\n")
    if removed := vitals.removed_non_finite(model) + model.num_points - gaussians:
        print(f"Removed {removed:,} Gaussians that became NaN or infinite.")
    print(f"Trained {steps:,} steps in {train_seconds:.1f} s. Settings: {run / files.CONFIG}")
    quality = f"Held-out PSNR {scores['psnr']:.2f} dB, SSIM {scores['ssim']:.4f}, " if scores else ""
    print(f"{quality}{gaussians:,} Gaussians")
    _print_next_commands(run)


def _print_next_commands(run: Path) -> None:
    config = ["--load-config", str(run / files.CONFIG)]
    commands = {
        "Explore it": ["ns-viewer", *config],
        "See where it is wrong": ["ns-lpm", "report", *config, "--output-path", str(run / "report.html")],
        "Export it, as .ply or .spz": ["ns-lpm", "export", *config, "--output-path", str(run / "splat.ply")],
    }
    for purpose, words in commands.items():
        print(f"{purpose}:\n  {command_line(words)}")
