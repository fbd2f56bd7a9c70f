"""Prints the table of floaters in docs/results.md: python scripts/measure_floaters.py OUTPUT_DIR

It trains on a generated room, whose empty space and depth are known.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from lpm_nerfstudio.bench.results import table
from lpm_nerfstudio.commands import Training
from lpm_nerfstudio.export.coordinates import to_capture
from lpm_nerfstudio.plugin.stored_run import StoredRun
from lpm_nerfstudio.render.rasterise import rasterise
from reference import room

WITHOUT_LPM = "--pipeline.model.lpm.enabled", "False"
METHODS = {
    "stock": ("splatfacto-lpm-paper", *WITHOUT_LPM),
    "lpm-off": ("splatfacto-lpm", *WITHOUT_LPM),
    "lpm": ("splatfacto-lpm",),
}
MARGIN = 0.25
"""A Gaussian floats if its centre is further than this from every surface."""


def errors(config: Path) -> list[float]:
    """Over the held-out pixels: the opacity of the floaters alone, and the relative error of depth on each part."""
    run, haze, misses, parts = StoredRun(config), [], [], []
    frame, views, gaussians = to_capture(run), run.held_out.views, run.gaussians
    floats = torch.tensor(room.clearance(frame.points(gaussians.means).numpy().T) > MARGIN)
    floaters = replace(gaussians, opacities=gaussians.opacities * floats)
    for index in range(len(views)):
        view, pose = views[index], np.eye(4)
        pose[:3, :3], pose[:3, 3] = frame.rotation.as_matrix() @ view.rotations.numpy().T, frame.points(view.centres)
        points, part = room.look(pose, *view.sizes.tolist())
        camera = view.world_to_camera, view.intrinsics, *view.sizes.tolist()
        whole, floating = (
            rasterise(drawn, *camera, background=torch.zeros(3), sh_degree=0, with_depth=True)
            for drawn in (gaussians, floaters)
        )
        misses.append(np.abs(frame.scale * whole.depth.flatten().numpy() / (pose[:3, 2] @ (points - pose[:3, 3:])) - 1))
        haze.append(float(floating.alpha.mean()))
        parts.append(part)
    return [np.mean(haze), *(np.array(misses)[np.array(parts) == part].mean() for part in room.PARTS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    options, rows = parser.parse_args(), []
    scene = room.write_room(options.output_dir / "scene")
    for label in options.methods:
        method, *flags = METHODS[label]
        for seed in options.seeds:
            folder = options.output_dir / f"{label}-{seed}"
            training = Training(method, scene, folder, options.steps, [*flags, "--machine.seed", seed])
            summary = training.run()
            figures = [f"{error:.1%}" for error in errors(training.config)]
            rows.append([label, str(seed), f"{summary['psnr']:.2f}", f"{summary['gaussians']:,}", *figures])
    print(table(["method", "seed", "PSNR", "Gaussians", "haze", "wall", "floor", "poster", "ball"], rows))


if __name__ == "__main__":
    main()
