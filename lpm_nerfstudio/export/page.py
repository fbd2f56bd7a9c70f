"""One .html file that shows a scene with no network: a .sog, and the PlayCanvas engine to draw it.

scripts/build-page-engine.sh makes the copy of the engine in templates/.
"""

import base64
from importlib.resources import files

import jinja2
import torch

from lpm_nerfstudio.export.camera_paths import CameraPath
from lpm_nerfstudio.export.coordinates import Similarity

_TEMPLATES = files("lpm_nerfstudio.export") / "templates"


def make_page(
    sog: bytes, title: str, background: tuple[int, int, int], start: CameraPath, to_page: Similarity
) -> bytes:
    """It opens on the first camera of `start`, and orbits its target. `to_page` is how the .sog was turned."""
    position, target = to_page.points(torch.tensor([start.positions[0].tolist(), start.targets[0].tolist()])).tolist()
    template = jinja2.Environment(autoescape=True).from_string((_TEMPLATES / "page.html").read_text("utf-8"))
    page = template.render(
        title=title,
        background="#" + bytes(background).hex(),
        start={"position": position, "target": target, "fov": start.fov},
        licence=(_TEMPLATES / "playcanvas.LICENSE").read_text("utf-8"),
        engine=base64.b64encode((_TEMPLATES / "playcanvas.js.gz").read_bytes()).decode(),
        scene=base64.b64encode(sog).decode(),
    )
    return page.encode(errors="replace")
