"""Prints the table of surfaces in docs/hosts.md: python scripts/measure_surfaces.py OUTPUT_DIR

It trains the plain host and 2DGS on the demo scene, and compares their depth and mesh with the ray tracer's solids.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import trimesh
from nerfstudio.utils.eval_utils import eval_setup

from lpm_nerfstudio.bench.results import table
from lpm_nerfstudio.cli.export import Mesh
from lpm_nerfstudio.commands import Training
from lpm_nerfstudio.demo.scene import write_scene
from lpm_nerfstudio.export.coordinates import to_capture
from lpm_nerfstudio.plugin.stored_run import StoredRun
from reference.truth import mesh_errors, true_surface

METHODS = "splatfacto-lpm", "splatfacto-lpm-2dgs"
VOXEL_SIZE = 0.025
TABLE_RADIUS, TABLE_BOTTOM = 2.0, -0.2
"""Meshes are compared on and above the table, which every view sees."""


def on_table(points: np.ndarray) -> np.ndarray:
    return points[(np.hypot(points[:, 0], points[:, 1]) < TABLE_RADIUS) & (points[:, 2] > TABLE_BOTTOM)]


def errors(config: Path) -> list[float]:
    """Of held-out depth, the mean and the median. Of the mesh, from it to the solids and back."""
    run, pipeline, misses, seen = StoredRun(config), eval_setup(config)[1], [], []
    frame, views = to_capture(run), run.held_out.views
    for index in range(len(views)):
        view, pose = views[index], np.eye(4)
        pose[:3, :3], pose[:3, 3] = frame.rotation.as_matrix() @ view.rotations.numpy().T, frame.points(view.centres)
        depths, points = true_surface(pose, view.intrinsics.numpy(), *view.sizes.tolist())
        drawn = pipeline.model.get_outputs_for_camera(pipeline.datamanager.eval_dataset.cameras[index : index + 1])
        misses.append(np.abs(frame.scale * drawn["depth"].flatten().numpy() - depths))
        seen.append(on_table(points[::7]))
    path = config.with_name("mesh.ply")
    Mesh(config, path, coordinates="capture", voxel_size=VOXEL_SIZE).main()
    vertices = on_table(np.array(trimesh.load_mesh(path, process=False).vertices))
    return [np.mean(misses), np.median(misses), *mesh_errors(vertices, np.concatenate(seen))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    options, rows = parser.parse_args(), []
    scene = write_scene(options.output_dir / "scene", width=240, height=180)
    for method in METHODS:
        for seed in options.seeds:
            training = Training(method, scene, options.output_dir / str(seed), options.steps, ["--machine.seed", seed])
            summary = training.run()
            with torch.no_grad():
                figures = [f"{1000 * error:.1f}" for error in errors(training.config)]
            rows.append([method, str(seed), f"{summary['psnr']:.2f}", f"{summary['gaussians']:,}", *figures])
    header = "method", "seed", "PSNR", "Gaussians", "depth, mean", "depth, median", "mesh to truth", "truth to mesh"
    print(table(header, rows), "Errors are in thousandths of the ball's diameter.", sep="\n\n")


if __name__ == "__main__":
    main()
