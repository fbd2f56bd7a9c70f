"""Depth images to a mesh, through a truncated signed distance field that is kept only near the surface."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import open3d
from open3d.core import Tensor, float32, uint16
from trimesh import Trimesh
from trimesh.graph import connected_component_labels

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


def fuse(images: Iterable[DepthImage], voxel_size: float, max_depth: float, max_voxels: int) -> Trimesh | None:
    """The surface that several images agree on. None if it needs more voxels, which are then never allocated."""
    layout = ("tsdf", "weight", "color"), (float32, uint16, uint16), (1, 1, 3)
    grid = open3d.t.geometry.VoxelBlockGrid(*layout, voxel_size, _BLOCK, block_count=1024)
    for image in images:
        depths = np.where(image.depth < max_depth, image.depth, 0)
        if not depths[: len(depths) // 4 * 4 : 4, : depths.shape[1] // 4 * 4 : 4].any():
            continue  # Open3D looks for blocks from those pixels, and takes finding none for an error
        depth, colour = (open3d.t.geometry.Image(Tensor(x.astype(np.float32))) for x in (depths, image.colour))
        camera = (*(Tensor(x.astype(float)) for x in (image.intrinsics, image.world_to_camera)), 1.0, float(max_depth))
        blocks = grid.compute_unique_block_coordinates(depth, *camera, _TRUNCATION)
        new = int((~grid.hashmap().find(blocks)[1].numpy()).sum())
        if (grid.hashmap().size() + new) * _BLOCK**3 > max_voxels:
            return None
        grid.integrate(blocks, depth, colour, *camera, _TRUNCATION)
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
