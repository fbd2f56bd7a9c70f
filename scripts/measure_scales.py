"""Prints the table of scales in docs/hosts.md: python scripts/measure_scales.py OUTPUT_DIR CAPTURE...

It trains the plain host and Mip-Splatting on photographs reduced four times, and scores the held-out views at a
quarter of that resolution, at that resolution, and at four times it.
"""

import argparse
from pathlib import Path
from statistics import fmean

import torch
from nerfstudio.utils.eval_utils import eval_setup

from lpm_nerfstudio.bench.results import table
from lpm_nerfstudio.commands import Training
from lpm_nerfstudio.plugin.cameras import Pinhole
from lpm_nerfstudio.plugin.pyramid import Pyramid
from lpm_nerfstudio.plugin.run_config import LpmDatamanagerConfig
from lpm_nerfstudio.plugin.scores import psnr

METHODS = "splatfacto-lpm", "splatfacto-lpm-mip"
REDUCTIONS = 16, 4, 1


def full_size(capture: Path) -> list:
    """The held-out cameras and photographs."""
    config = LpmDatamanagerConfig(data=capture)
    config.dataparser.downscale_factor = 1
    return list(config.setup(test_mode="test").fixed_indices_eval_dataloader)


@torch.no_grad()
def scores(config: Path, held_out: list) -> list[float]:
    model = eval_setup(config)[1].model

    def score(camera, batch: dict, reduction: int) -> float:
        camera.metadata = {"pinhole": Pinhole.of(camera, model.device).reduced(reduction)}
        drawn, photograph = model.get_outputs(camera), Pyramid().reduced(None, batch["image"], reduction, model.device)
        return float(psnr(drawn["rgb"], model.composite_with_background(photograph, drawn["background"])))

    return [fmean(score(*view, reduction) for view in held_out) for reduction in REDUCTIONS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("captures", type=Path, nargs="+")
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    options, rows = parser.parse_args(), []
    for capture in options.captures:
        held_out = full_size(capture)
        for method in METHODS:
            by_seed = []
            for seed in options.seeds:
                flags = "--machine.seed", seed, "capture", "--downscale-factor", REDUCTIONS[1]
                training = Training(
                    method, capture, options.output_dir / f"{capture.name}-{seed}", options.steps, flags
                )
                training.run()
                by_seed.append(scores(training.config, held_out))
            cells = [", ".join(f"{each:.2f}" for each in scale) for scale in zip(*by_seed, strict=True)]
            rows.append([capture.name, method, *cells])
    print(table(["scene", "method", "a quarter", "as trained", "four times"], rows))


if __name__ == "__main__":
    main()
