"""Depth images to a mesh, through a truncated signed distance field that is kept only near the surface."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import open3d
from open3d.core import HashSet, Tensor, float32, int32, uint16
from trimesh import Trimesh
from trimesh.graph import connected_component_labels

SKETCH_DOWNSCALE = 4
"""Open3D looks for blocks from pixels this far apart."""
_SURE_SHARE = 0.9  # of the voxels. A sketch is smoother than the full image.
_BLOCK = 8  # voxels along a side
_TRUNCATION = 4.0  # in voxels
_FEWEST_VIEWS = 2
_FEWEST_VERTICES = 50  # of a piece that is kept


@dataclass(frozen=True)
class DepthImage:
    """From a pinhole in the core's convention."""

    depth: np.ndarray
    """Along the axis. Zero where there is no surface."""
    colour: np.ndarray
    world_to_camera: np.ndarray
    intrinsics: np.ndarray


def fits(sketches: Iterable[DepthImage], voxel_size: float, max_depth: float, max_voxels: int) -> bool:
    """Whether `fuse` is likely to have room, from its images at 1 / `SKETCH_DOWNSCALE` of their size."""
    grid, blocks = _grid(voxel_size), HashSet(1024, int32, (3,))
    for sketch in sketches:
        depth = sketch.depth.repeat(SKETCH_DOWNSCALE, 0).repeat(SKETCH_DOWNSCALE, 1)
        intrinsics = np.diag([SKETCH_DOWNSCALE, SKETCH_DOWNSCALE, 1]) @ sketch.intrinsics
        if sight := _sight(replace(sketch, depth=depth, intrinsics=intrinsics), max_depth):
            blocks.insert(grid.compute_unique_block_coordinates(*sight))
        if blocks.size() * _BLOCK**3 > _SURE_SHARE * max_voxels:
            return False
    return True


def fuse(images: Iterable[DepthImage], voxel_size: float, max_depth: float, max_voxels: int) -> Trimesh | None:
    """The surface that several images agree on. None if it needs more voxels, which are then never allocated."""
    grid = _grid(voxel_size)
    for image in images:
        if not (sight := _sight(image, max_depth)):
            continue
        blocks = grid.compute_unique_block_coordinates(*sight)
        new = int((~grid.hashmap().find(blocks)[1].numpy()).sum())
        if (grid.hashmap().size() + new) * _BLOCK**3 > max_voxels:
            return None
        grid.integrate(blocks, sight[0], _image(image.colour), *sight[1:])
    if not grid.hashmap().size():
        return Trimesh()
    found = grid.extract_triangle_mesh(weight_threshold=_FEWEST_VIEWS - 0.5)
    if found.is_empty() or not len(found.triangle.indices):
        return Trimesh()
    colours = (255 * found.vertex.colors.numpy().clip(0, 1)).round().astype(np.uint8)
    mesh = Trimesh(found.vertex.positions.numpy(), found.triangle.indices.numpy(), vertex_colors=colours, process=False)
    pieces = connected_component_labels(mesh.edges, len(mesh.vertices))
    mesh.update_faces(np.bincount(pieces)[pieces[mesh.faces[:, 0]]] >= _FEWEST_VERTICES)
    mesh.remove_unreferenced_vertices()
    return mesh


def _grid(voxel_size: float) -> open3d.t.geometry.VoxelBlockGrid:
    layout = ("tsdf", "weight", "color"), (float32, uint16, uint16), (1, 1, 3)
    return open3d.t.geometry.VoxelBlockGrid(*layout, voxel_size, _BLOCK, block_count=1024)


def _sight(image: DepthImage, max_depth: float) -> tuple | None:
    """Open3D's arguments for an image. None if it would find no block there, which it takes for an error."""
    depths, every = np.where(image.depth < max_depth, image.depth, 0), SKETCH_DOWNSCALE
    if not depths[: len(depths) // every * every : every, : depths.shape[1] // every * every : every].any():
        return None
    camera = (Tensor(matrix.astype(float)) for matrix in (image.intrinsics, image.world_to_camera))
    return _image(depths), *camera, 1.0, float(max_depth), _TRUNCATION


def _image(pixels: np.ndarray) -> open3d.t.geometry.Image:
    return open3d.t.geometry.Image(Tensor(pixels.astype(np.float32)))
