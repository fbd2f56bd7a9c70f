"""Matching's settings. Stored runs name this module, and every nerfstudio command imports it: keep it light."""

from dataclasses import dataclass
from typing import Literal

MatcherName = Literal["lightglue", "sift", "tracks"]


@dataclass
class MatchingConfig:
    """How correspondences between training views are found."""

    matcher: Literal["auto", "lightglue", "sift", "tracks"] = "auto"
    """tracks reuses what the capture's COLMAP model observed, and auto takes that or else sift. lightglue is the
    paper's matcher, and downloads 50 MB of weights once."""
    neighbours: int = 3
    """How many other views each view is matched with."""
