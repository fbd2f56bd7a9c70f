"""What `ns-lpm mesh` does, from a run to a file."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from trimesh import Trimesh

from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.export.coordinates import Placement, write_place
from lpm_nerfstudio.export.fusion import SKETCH_DOWNSCALE, DepthImage, fits, fuse
from lpm_nerfstudio.plugin.output_file import output_file
from lpm_nerfstudio.plugin.stored_run import StoredRun

_MOST_VIEWS = 400
_PIXELS_PER_VOXEL = 2.0
_DEPTHS_KEPT = 2.5  # times the median
_COARSER = 1.4
_LEAST_ALPHA = 0.5
_VOXELS_FROM_ZERO = 2**20  # beyond which single precision blurs the vertices


def _depth_images(run: StoredRun, downscale: int = 1) -> Iterator[DepthImage]:
    """Of training views spread over the capture, one at a time, as the viewer shows them."""
    images = run.training
    for index in range(0, len(images), math.ceil(len(images) / _MOST_VIEWS)):
        outputs, view = run.pipeline.render_training_view(index, downscale), images.pinhole(index).reduced(downscale)
        is_surface = (outputs["accumulation"] > _LEAST_ALPHA) & (outputs["depth"] < run.model.dome.radius)
        depth, (_, mask) = outputs["depth"].where(is_surface, 0)[..., 0].cpu(), images.read(index)
        if mask is not None:
            depth = depth * mask[::downscale, ::downscale][: view.height, : view.width].cpu()
        parts = depth, outputs["rgb"], view.world_to_camera, view.intrinsics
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
    sketches = [replace(each, colour=np.empty(0)) for each in _depth_images(run, SKETCH_DOWNSCALE)]
    depth, pixel = _typical_depth_and_pixel(run, sketches)
    voxel_size = given_size or unit * _PIXELS_PER_VOXEL * pixel
    max_depth = max_depth or unit * _DEPTHS_KEPT * depth
    if not given_size:
        finest = voxel_size
        while voxel_size < max_depth and not fits(sketches, voxel_size / unit, max_depth / unit, max_voxels):
            voxel_size *= _COARSER
        if voxel_size > finest:
            print(f"Voxels of {finest:.3g} would not fit in --max-voxels, so they will be {voxel_size:.3g}.")
    while (mesh := fuse(_depth_images(run), voxel_size / unit, max_depth / unit, max_voxels)) is None:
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


def _typical_depth_and_pixel(run: StoredRun, sketches: list[DepthImage]) -> tuple[float, float]:
    """The median depth, and the width of a pixel there."""
    medians = [
        np.median(image.depth[image.depth > 0]) / np.array([1, SKETCH_DOWNSCALE * image.intrinsics[0, 0]])
        for image in sketches
        if image.depth.any()
    ]
    if not medians:
        raise UserError(f"{run.folder} shows nothing opaque from its training cameras. Train it for longer.")
    depth, pixel = np.median(medians, axis=0)
    return float(depth), float(pixel)
