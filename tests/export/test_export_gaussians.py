"""Turning, weighing and packing Gaussians, against the dense renderer."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from lpm_nerfstudio.export.coordinates import Similarity
from lpm_nerfstudio.export.formats import Codec
from lpm_nerfstudio.export.shrink import contributions, tiled
from lpm_nerfstudio.plugin.posed_images import PosedImages
from lpm_nerfstudio.render.types import Gaussians
from lpm_nerfstudio.views import Views
from reference.dense import rasterise_densely

INTRINSICS = torch.tensor([[30.0, 0, 16], [0, 30, 12], [0, 0, 1]])
VIEW = Views(torch.eye(4)[None], INTRINSICS[None], torch.tensor([[32, 24]]))
BACKGROUND = torch.tensor([0.2, 0.5, 0.7])


def random_gaussians(count, degree):
    torch.manual_seed(degree)
    return Gaussians(
        means=torch.randn(count, 3) * 0.5 + torch.tensor([0, 0, 3]),
        quats=torch.randn(count, 4),
        scales=(torch.randn(count, 3) * 0.5 - 1.5).exp(),
        opacities=torch.randn(count).sigmoid(),
        base_colours=torch.randn(count, 3) * 0.4,
        harmonics=torch.randn(count, degree * (degree + 2), 3) * 0.1,
    )


def picture(gaussians, pose):
    options = {"background": BACKGROUND, "sh_degree": gaussians.sh_degree}
    return rasterise_densely(gaussians, pose, INTRINSICS, 32, 24, **options).colour


@pytest.mark.parametrize("degree", range(4))
def test_moved_gaussians_look_the_same_from_a_camera_that_moved_with_them(degree):
    gaussians, rotation, shift = random_gaussians(30, degree), Rotation.random(None, degree), np.array([3.0, -1, 2])
    similarity = Similarity.of_matrix(np.column_stack([2.5 * rotation.as_matrix(), shift]))
    camera_to_world = torch.eye(4)
    camera_to_world[:3] = torch.tensor(np.column_stack([rotation.as_matrix(), shift]))
    moved = similarity.gaussians(gaussians)
    torch.testing.assert_close(
        picture(moved, camera_to_world.inverse()), picture(gaussians, torch.eye(4)), atol=1e-4, rtol=0
    )
    torch.testing.assert_close(vars(similarity.inverse().gaussians(moved)), vars(gaussians))


@pytest.mark.parametrize("stretch", [(1, 1, -1), (1, 2, 1)])
def test_a_mirror_or_a_stretch_is_no_similarity(stretch):
    assert Similarity.of_matrix(np.column_stack([np.diag(stretch), np.zeros(3)])) is None


def test_a_contribution_is_what_the_unmasked_picture_loses_without_the_gaussian():
    gaussians, repeats = random_gaussians(12, 1), 400
    mask = torch.ones(24, 32, dtype=torch.bool)
    mask[:, :16] = False
    views = VIEW[torch.zeros(repeats, dtype=int)]
    images = PosedImages([Path()] * repeats, views, lambda _: (torch.zeros(24, 32, 3).byte(), mask), BACKGROUND, False)
    whole = picture(gaussians, torch.eye(4))
    losses = [
        (picture(gaussians[torch.arange(12) != gone], torch.eye(4)) - whole)[mask].square().sum() for gone in range(12)
    ]
    torch.testing.assert_close(contributions(gaussians, images) / repeats, torch.stack(losses), atol=1e-6, rtol=0.25)


@pytest.mark.parametrize("unit", [0.05, 1, 100])
def test_an_spz_keeps_its_spacing_in_any_unit_and_drops_a_stray_that_it_cannot_place(unit):
    gaussians = random_gaussians(200, 0)
    stray = replace(gaussians, means=gaussians.means.index_fill(0, torch.tensor([0]), 1e7))
    codec = Codec(".spz", Similarity(scale=unit), VIEW, spacing=1e-3)
    distances = torch.cdist(codec.decode(codec.encode(stray)).means, gaussians.means[1:], p=torch.inf).amin(1)
    assert len(distances) == 199
    assert distances.max() <= 0.5e-3


@pytest.mark.parametrize("suffix", [".ply", ".spz", ".sog", ".glb"])
@pytest.mark.parametrize(("count", "degree"), [(1, 3), (30, 0), (30, 1), (30, 2)])
def test_a_file_draws_what_was_written(suffix, count, degree):
    gaussians, codec = random_gaussians(count, degree), Codec(suffix, Similarity(), VIEW, 1e-3)
    read = codec.decode(codec.encode(gaussians))
    assert (picture(read, torch.eye(4)) - picture(gaussians, torch.eye(4))).square().mean() < 1e-4


def test_tiles_draw_the_large_gaussian_that_they_replace():
    flat = replace(random_gaussians(1, 0), scales=torch.tensor([[0.9, 0.5, 0.01]]), opacities=torch.tensor([0.8]))
    tiles, blank = tiled(flat, 0.15, 1000), BACKGROUND.expand(24, 32, 3)
    assert tiles.scales.max() <= 0.15 and tiled(flat, 0.15, 20) is None
    whole = picture(flat, torch.eye(4))
    assert (picture(tiles, torch.eye(4)) - whole).norm() < 0.3 * (blank - whole).norm()


def test_writing_and_reading_keep_to_the_threads_that_were_allowed():
    script = """
from test_export_gaussians import VIEW, Codec, Similarity, random_gaussians, torch
codec = Codec(".spz", Similarity(), VIEW, 1e-3)
codec.decode(codec.encode(random_gaussians(10, 1)))
assert torch.get_num_threads() == 1
"""
    variables = {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], env=os.environ | variables, check=True)
