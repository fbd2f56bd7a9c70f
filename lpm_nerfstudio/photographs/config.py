"""The switches. Stored runs name this module, and every nerfstudio command imports it: keep it light."""

from dataclasses import dataclass


@dataclass
class PhotographsConfig:
    """Keeps the faults of single photographs out of the scene."""

    exposure: bool = False
    """Even out exposure and white balance between the photographs, and remove each lens's vignetting."""
    passers_by: bool = False
    """Leave out what is in one photograph and not in the others of the same place."""
    blur: bool = False
    """Compare a shaken or defocused photograph with a rendering that is blurred alike."""
    poses: bool = False
    """Adjust the cameras before training, if the matches between the photographs show them to be inexact."""
    sky: bool = False
    """If the photographs show a sky, put it on a distant dome and keep the air in front of it clear."""
