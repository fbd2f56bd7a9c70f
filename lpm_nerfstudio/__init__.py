"""Gaussian splatting with Localized Points Management.

The names below put LPM into any gsplat training loop; see examples/gsplat_loop.py. They are imported on first use,
because every nerfstudio command imports this package.
"""

from importlib import import_module
from typing import Any

_MODULES = {
    "Gaussians": "render.types",
    "Lpm": "density.lpm",
    "LpmConfig": "density.config",
    "LpmStrategy": "density.strategy",
    "Matches": "views",
    "MatchingConfig": "matching.config",
    "McmcStrategy": "density.mcmc",
    "SampledStrategy": "density.sampled",
    "ThresholdStrategy": "density.strategy",
    "Views": "views",
    "initial_gaussians": "density.seeding",
    "match_views": "matching.match",
    "rasterise": "render.rasterise",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
