"""The parts of the speed suite and its sizes. `ns-lpm --help` imports this module: keep it light."""

from dataclasses import dataclass
from typing import Literal, get_args

from lpm_nerfstudio.density.config import LpmConfig

Part = Literal["startup", "poses", "matching", "step", "kernels", "lpm", "hosts", "commands", "growth"]
PARTS: tuple[Part, ...] = get_args(Part)

SizeName = Literal["small", "medium", "large"]

HOSTS = {"mip": False, "pixel": False, "2dgs": False, "spacetime": True}
"""The ends of the methods' names that are timed against the plain host, and whether each needs views with times."""
HOST_CYCLE = 20
"""Steps over which all that a host does from time to time happens once."""

FIRST_STEP = 7001
"""Where in a full run the replicas are trained: with all harmonics, and still gathering the statistics for growth, but
clear of any opacity reset."""
FULL_RESOLUTION = ("--pipeline.model.num-downscales", 0)
"""The default recipe is still subsampling by then."""
WARM_UP_STEPS = 2
"""These load the kernels and allocate the optimiser's state, so they are not timed."""
NEVER = 10**6
"""An interval between refinements that keeps the Gaussians the same while steps are timed."""
UNMOVED: dict = {
    "orientation_method": "none",
    "center_method": "none",
    "auto_scale_poses": False,
    "downscale_factor": 1,
}
"""Settings of nerfstudio's parser that leave a replica's cameras where its Gaussians are."""
GROWTH_STEPS = 2000
STARTUP_REPEATS = 3


@dataclass(frozen=True)
class Size:
    gaussians: int
    width: int
    height: int
    images: int
    """For matching."""
    steps: int
    """How many training steps are timed."""
    lpm_steps: int
    """How many steps lead up to the last round of LPM that is timed: at least those whose errors a round uses."""
    frames: int
    """How many frames are timed."""
    nerfstudio_export: bool = True


SIZES: dict[SizeName, Size] = {
    "small": Size(30_000, 400, 300, images=25, steps=120, lpm_steps=600, frames=21),
    "medium": Size(300_000, 1280, 720, images=250, steps=15, lpm_steps=20, frames=7),
    # Nerfstudio's writer would take over a minute.
    "large": Size(
        3_000_000,
        1920,
        1080,
        images=2500,
        steps=7,
        lpm_steps=LpmConfig.views_per_round,
        frames=3,
        nerfstudio_export=False,
    ),
}
