"""The generated scene is a COLMAP project whose poses, points and pictures agree."""

import numpy as np
import pytest
from PIL import Image

from lpm_nerfstudio.demo.scene import write_scene


@pytest.mark.parametrize(("width", "height"), [(200, 150), (121, 200)])
def test_seed_points_have_their_colour_where_the_model_says_they_were_seen(tmp_path, width, height):
    import pycolmap

    write_scene(tmp_path, views=5, width=width, height=height, points=500, supersampling=1)
    model = pycolmap.Reconstruction(tmp_path / "sparse/0")
    assert model.num_reg_images() == 5
    for image in model.images.values():
        pixels, seen = np.array(Image.open(tmp_path / "images" / image.name)), image.get_observation_points2D()
        points = [model.point3D(sighting.point3D_id) for sighting in seen]
        positions = np.array([image.project_point(point.xyz) for point in points])
        np.testing.assert_allclose(positions, [sighting.xy for sighting in seen], atol=0.01)
        found = pixels[positions[:, 1].astype(int), positions[:, 0].astype(int)].astype(int)
        assert len(points) > 100
        assert (np.abs(found - [point.color for point in points]).max(1) < 30).mean() > 0.8
