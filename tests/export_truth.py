"""Reads and draws a .ply with none of the exporter's code: plyfile, COLMAP's own cameras and the dense renderer."""

import numpy as np
import torch
from PIL import Image
from plyfile import PlyData

from lpm_nerfstudio.render.types import Gaussians
from reference.dense import rasterise_densely

SPLATFACTO_BACKGROUND = torch.tensor([0.1490, 0.1647, 0.2157])


def columns(path, *names):
    vertices = PlyData.read(path)["vertex"]
    return torch.from_numpy(np.stack([vertices[name] for name in names], axis=1))


def numbered(path, prefix):
    count = sum(each.name.startswith(prefix) for each in PlyData.read(path)["vertex"].properties)
    return columns(path, *(f"{prefix}{index}" for index in range(count)))


def read_ply(path):
    """As the authors of 3D Gaussian Splatting laid it out, with the harmonics by channel."""
    return Gaussians(
        means=columns(path, "x", "y", "z"),
        quats=numbered(path, "rot_"),
        scales=numbered(path, "scale_").exp(),
        opacities=columns(path, "opacity")[:, 0].sigmoid(),
        base_colours=numbered(path, "f_dc_"),
        harmonics=numbered(path, "f_rest_").unflatten(1, (3, -1)).transpose(1, 2),
    )


def colmap_model(capture):
    import pycolmap  # after Pillow has loaded zlib

    return pycolmap.Reconstruction(capture / "sparse/0")


def seen_from_colmap(gaussians, capture, name):
    """The picture from a camera of the capture's own model, and the photograph."""
    model = colmap_model(capture)
    image = model.find_image_with_name(name)
    pose = torch.eye(4)
    pose[:3] = torch.tensor(image.cam_from_world().matrix())
    camera = pose, torch.tensor(image.camera.calibration_matrix()).float(), image.camera.width, image.camera.height
    rendering = rasterise_densely(gaussians, *camera, background=SPLATFACTO_BACKGROUND, sh_degree=3)
    return rendering.colour.numpy(), np.asarray(Image.open(capture / "images" / name), np.float32) / 255
