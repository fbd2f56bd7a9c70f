"""The hosts' settings. Stored runs name this module, and every nerfstudio command imports it: keep it light."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from lpm_nerfstudio.schedule import scaled

if TYPE_CHECKING:
    from lpm_nerfstudio.hosts.host import Host


@dataclass
class HostConfig:
    """Plain 3D Gaussian splatting."""

    def fit_to_run(self, run_length: int) -> None:
        """Sets whatever follows from the run's length, unless the user has."""

    def setup(self) -> "Host":
        from lpm_nerfstudio.hosts.host import Host

        return Host()


@dataclass
class MipConfig(HostConfig):
    """Mip-Splatting."""

    smoothing: float = 0.2
    """The variance of the 3D filter, in square pixels of the training view that sees a Gaussian largest."""
    blur: float = 0.1
    """The variance of the 2D filter, in square pixels."""

    def setup(self) -> "Host":
        from lpm_nerfstudio.hosts.mip import MipHost

        return MipHost(self)


@dataclass
class PixelConfig(HostConfig):
    """Pixel-GS."""

    near_share: float = 0.37
    """Growth is damped at depths below this share of the cameras' extent. 0: nowhere."""

    def setup(self) -> "Host":
        from lpm_nerfstudio.hosts.pixel import PixelHost

        return PixelHost(self)


@dataclass
class SurfelConfig(HostConfig):
    """2D Gaussian splatting."""

    normal_weight: float = 0.05
    """The weight of the disagreement between the surfels' normals and those of the rendered depth."""
    normals_from: int | None = None
    """The step at which that loss starts. None: 23% of the run."""
    distortion_weight: float = 1.0
    """The weight of the spread of the surfels along each ray, relative to their depth."""
    distortion_from: int | None = None
    """The step at which that loss starts. None: a tenth of the run."""

    def fit_to_run(self, run_length: int) -> None:
        for name, step in {"normals_from": 7_000, "distortion_from": 3_000}.items():
            if getattr(self, name) is None:
                setattr(self, name, scaled(step, run_length))

    def setup(self) -> "Host":
        from lpm_nerfstudio.hosts.surfels import SurfelHost

        return SurfelHost(self)


@dataclass
class SpacetimeConfig(HostConfig):
    """SpaceTimeGS: Gaussians that appear, move, turn and fade."""

    def setup(self) -> "Host":
        from lpm_nerfstudio.hosts.spacetime import SpacetimeHost

        return SpacetimeHost()
