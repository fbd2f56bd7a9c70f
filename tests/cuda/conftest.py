import sys
from pathlib import Path

import pytest

from gpu_check.scene import pack
from lpm_nerfstudio.demo.scene import write_scene

sys.path.append(str(Path(__file__).parents[1] / "render"))  # for its dense blending


@pytest.fixture(scope="session")
def small_capture(tmp_path_factory):
    return write_scene(tmp_path_factory.mktemp("small"), views=12, width=32, height=24, points=150, supersampling=1)


@pytest.fixture(scope="session")
def packed_scene(small_capture, tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    pack(small_capture, folder, None)
    return folder


@pytest.fixture
def gpu():
    from gsplat_kernels import gpu_with_gsplat

    with gpu_with_gsplat() as device:
        yield device
