"""What `ns-lpm mesh` does, from a run to a file."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from trimesh import Trimesh

from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.export.coordinates import Placement, write_place
from lpm_nerfstudio.export.fusion import DepthImage, fuse
from lpm_nerfstudio.plugin.output_file import output_file
from lpm_nerfstudio.plugin.stored_run import StoredRun

_MOST_VIEWS, _SURVEYED_VIEWS = 400, 12
_PIXELS_PER_VOXEL = 2.0
_DEPTHS_KEPT = 2.5  # times the median
_COARSER = 1.4
_LEAST_ALPHA = 0.5
_VOXELS_FROM_ZERO = 2**20  # beyond which single precision blurs the vertices


def _depth_images(run: StoredRun, most: int) -> Iterator[DepthImage]:
    """Of training views spread over the capture, one at a time, as the viewer shows them."""
    images = run.training
    for index in range(0, len(images), math.ceil(len(images) / most)):
        outputs, view, (_, mask) = run.pipeline.render_training_view(index), images.views[index], images.read(index)
        is_surface = (outputs["accumulation"] > _LEAST_ALPHA) & (outputs["depth"] < run.model.dome.radius)
        depth = outputs["depth"].where(is_surface, 0)[..., 0].cpu()
        parts = depth if mask is None else depth * mask.cpu(), outputs["rgb"], view.world_to_camera, view.intrinsics
        yield DepthImage(*(part.numpy(force=True) for part in parts))


def write_mesh(
    run: StoredRun,
    path: Path,
    placement: Placement,
    *,
    voxel_size: float | None,
    max_depth: float | None,
    max_voxels: int,
) -> None:
    if run.time is not None:
        raise UserError(f"The Gaussians of {run.folder} move, so no one mesh fits them. Train splatfacto-lpm-2dgs.")
    to_file = placement.to_file(run)
    with output_file(path) as file:
        mesh, voxel_size, max_depth = _fused(run, to_file.scale, voxel_size, max_depth, max_voxels)
        mesh.vertices = to_file.points(torch.from_numpy(np.array(mesh.vertices))).numpy()
        placement.require_detail(np.median(mesh.vertices, axis=0), _VOXELS_FROM_ZERO * voxel_size)
        mesh.export(file, file_type=path.suffix[1:].lower())
    write_place(run, to_file, path)
    print(
        f"Wrote {path}: {len(mesh.faces):,} triangles, with --voxel-size {voxel_size:.3g} --max-depth {max_depth:.3g}."
    )


def _fused(
    run: StoredRun, unit: float, given_size: float | None, max_depth: float | None, max_voxels: int
) -> tuple[Trimesh, float, float]:
    """With the voxel size and the depth that were used. They are in the file's units, `unit` to one of training's."""
    depth, pixel = _typical_depth_and_pixel(run)
    voxel_size = given_size or unit * _PIXELS_PER_VOXEL * pixel
    max_depth = max_depth or unit * _DEPTHS_KEPT * depth
    while (mesh := fuse(_depth_images(run, _MOST_VIEWS), voxel_size / unit, max_depth / unit, max_voxels)) is None:
        if given_size or voxel_size > max_depth:
            raise UserError(
                f"The surface needs more than {max_voxels:,} voxels of size {voxel_size:.3g}. Raise "
                "--max-voxels or --voxel-size, or lower --max-depth."
            )
        voxel_size *= _COARSER
        print(f"The surface does not fit in --max-voxels. Starting again with voxels of {voxel_size:.3g}.", flush=True)
    if not len(mesh.faces):
        raise UserError(
            f"No two views of {run.folder} agree on a surface. Its median depth is {unit * depth:.3g}, where a pixel "
            f"is {unit * pixel:.3g} wide: check --max-depth and --voxel-size against those, or train for longer."
        )
    return mesh, voxel_size, max_depth


def _typical_depth_and_pixel(run: StoredRun) -> tuple[float, float]:
    """The median depth, and the width of a pixel there."""
    medians = [
        np.median(image.depth[image.depth > 0]) / np.array([1, image.intrinsics[0, 0]])
        for image in _depth_images(run, _SURVEYED_VIEWS)
        if image.depth.any()
    ]
    if not medians:
        raise UserError(f"{run.folder} shows nothing opaque from its training cameras. Train it for longer.")
    depth, pixel = np.median(medians, axis=0)
    return float(depth), float(pixel)
