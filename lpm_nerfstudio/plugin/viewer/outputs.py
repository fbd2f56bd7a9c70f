"""Pictures of where a scene is wrong, for the viewer and for TensorBoard. They are read off a rendering's depth."""

import math

import torch
from jaxtyping import Float
from nerfstudio.utils import writer
from nerfstudio.utils.colormaps import apply_float_colormap
from torch import Tensor
from torch.nn import functional

from lpm_nerfstudio.density.lpm import Round
from lpm_nerfstudio.plugin.cameras import Pinhole
from lpm_nerfstudio.plugin.pictures import blanked, pixel_centres, resized, ringed
from lpm_nerfstudio.plugin.pipeline import LpmPipeline
from lpm_nerfstudio.plugin.pyramid import as_floats
from lpm_nerfstudio.plugin.viewer.tracer import worst_zones
from lpm_nerfstudio.render.loss import Image
from lpm_nerfstudio.views import Views
from lpm_nerfstudio.zones.regions import look_up
from lpm_nerfstudio.zones.zones import Zones

TRACED_ERROR, DENSITY = "traced_error", "gaussian_density"
LEAST_ERROR, FULL_ERROR = 0.02, 0.5
"""The ends of the colour scale. They are fixed, so that pictures can be compared."""
VIEW_COLOURS = (0, 229, 255), (255, 255, 255)
"""For the view where a zone was found, and for the one that it was matched in."""
LONGER_SIDE = 480

_ERROR_SAMPLES, _DENSITY_CELLS = 192, 64  # along the longer side
_HIDDEN_BEYOND = 1.1  # times the rendered depth


def error_colours(errors: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape 3"]:
    shares = (errors / LEAST_ERROR).log() / math.log(FULL_ERROR / LEAST_ERROR)
    return apply_float_colormap(shares.clamp(0, 1)[..., None], "plasma")  # type: ignore[arg-type]  # any of matplotlib's


def traced_error(pinhole: Pinhole, outputs: dict[str, Tensor], zones: Zones | None) -> Image:
    """The scene in grey, and in the colour of a zone's error where its surface lies in one."""
    grey = 0.5 * outputs["rgb"].mean(-1, keepdim=True).expand_as(outputs["rgb"])
    if not zones:
        return grey
    view, depths = _sampled(pinhole, outputs, _ERROR_SAMPLES)
    rays = functional.pad(view.to_plane(pixel_centres(depths)), (0, 1), value=1.0)
    surface = view.centres + (rays * depths[..., None]) @ view.rotations
    errors = _errors_at(surface.flatten(0, 1), zones).view_as(depths)
    layer = _enlarged(torch.cat([error_colours(errors), errors[..., None] > 0], dim=-1), pinhole)
    return grey.lerp(layer[..., :3], 0.85 * layer[..., 3:] * outputs["accumulation"].clamp(0, 1))


def gaussian_density(pinhole: Pinhole, outputs: dict[str, Tensor], means: Float[Tensor, "gaussians 3"]) -> Image:
    """The centres in each cell of the picture that no surface hides, on a log scale up to the fullest cell."""
    view, depths = _sampled(pinhole, outputs, _DENSITY_CELLS)
    places, distances = _projected(means, view)
    inside = (distances > 0) & ((places >= 0) & (places < view.sizes)).all(-1)
    x, y = places[inside].long().unbind(-1)
    cells = (y * depths.shape[1] + x)[distances[inside] < _HIDDEN_BEYOND * depths[y, x]]
    counts = cells.bincount(minlength=depths.numel()).view_as(depths).log1p()
    return _enlarged(apply_float_colormap((counts / counts.max().clamp(min=1))[..., None], "viridis"), pinhole)


def ringed_photographs(zones: Zones, zone: int, pipeline: LpmPipeline) -> dict[int, Image]:
    """A zone's two photographs, by training view, with its region ringed in each."""
    pictures, views = {}, pipeline.training_views().to("cpu")
    for sight, colour in zip(zones.sights, VIEW_COLOURS, strict=True):
        index = int(sight.view_ids[zone])
        view, item = views[index], pipeline.datamanager.cached_train[index]
        photograph = as_floats(item["image"].cpu())
        if photograph.shape[-1] == 4:
            photograph = photograph[..., :3] * photograph[..., 3:]
        if "mask" in item:
            photograph = blanked(photograph, item["mask"].cpu())
        scale = LONGER_SIDE / view.sizes.max()
        centre = scale * view.to_pixels(sight.circles.centres[zone].cpu())
        radius = scale * view.focal_lengths.max() * sight.circles.radii[zone].cpu()
        pictures[index] = ringed(resized(photograph, LONGER_SIDE), centre, float(radius), colour)
    return pictures


class LoggedPictures:
    """For nerfstudio's writers. Always from the first training view, so that a run's pictures can be compared."""

    def __init__(self, pipeline: LpmPipeline) -> None:
        self._pipeline = pipeline
        self._written: Round | None = None

    @torch.no_grad()
    def write(self, step: int) -> None:
        pipeline, latest = self._pipeline, self._pipeline.model.strategy.last_round
        pinhole, outputs = pipeline.training_pinhole(0), pipeline.render_training_view(0)
        pictures = {DENSITY: gaussian_density(pinhole, outputs, pipeline.positions(pinhole.time))}
        if latest is not None and latest is not self._written:  # An old round says nothing about the scene now.
            self._written = latest
            pictures[TRACED_ERROR] = traced_error(pinhole, outputs, latest.zones)
            for zone in worst_zones(latest.zones)[:1]:
                photographs = ringed_photographs(latest.zones, zone, pipeline).values()
                pictures.update(zip(("worst_zone_found", "worst_zone_matched"), photographs, strict=True))
        for name, picture in pictures.items():
            writer.put_image(f"LPM/{name}", picture, step)
        writer.write_out_storage()


def _errors_at(positions: Float[Tensor, "points 3"], zones: Zones) -> Float[Tensor, " points"]:
    """Of the worst zone that holds each position, or 0."""
    errors = torch.zeros_like(positions[:, 0])
    for index, labels in enumerate(zones.labels):
        zone = look_up(labels[None], 0, _projected(positions, zones.views[index])[0])
        spheres = zones.spheres[zone]
        inside = (zone >= 0) & ((positions - spheres.centres).norm(dim=-1) <= spheres.radii)
        errors = errors.maximum(zones.errors[zone] * inside)
    return errors


def _projected(positions: Float[Tensor, "points 3"], view: Views) -> tuple[Tensor, Tensor]:
    """Pixels and depths."""
    local = torch.addmm(view.world_to_camera[:3, 3], positions, view.rotations.T)
    return view.to_pixels(local[:, :2] / local[:, 2:]), local[:, 2]


def _sampled(pinhole: Pinhole, outputs: dict[str, Tensor], longer_side: int) -> tuple[Views, Tensor]:
    """The camera and its depths on a coarser grid, so that the cost does not follow the resolution."""
    full = pinhole.width, pinhole.height
    width, height = (math.ceil(side * min(1, longer_side / max(full))) for side in full)
    depths = functional.interpolate(outputs["depth"][None, None, ..., 0], (height, width), mode="nearest-exact")[0, 0]
    intrinsics = pinhole.intrinsics * depths.new_tensor([[width / full[0]], [height / full[1]], [1]])
    return Views(pinhole.world_to_camera, intrinsics, torch.tensor([width, height], device=depths.device)), depths


def _enlarged(image: Tensor, pinhole: Pinhole) -> Tensor:
    size = pinhole.height, pinhole.width
    return functional.interpolate(image.permute(2, 0, 1)[None], size, mode="bilinear")[0].permute(1, 2, 0)
