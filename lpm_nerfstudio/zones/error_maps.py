"""Where a rendering differs from its photograph, patch by patch."""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn import functional

from lpm_nerfstudio.views import Views

GRID = 64
"""The most patches along an image's side. At 1,024 pixels a patch is the paper's 16."""
_SMALLEST_PATCH = 4
_SAMPLES = 4096  # about as many pixels as settle a quantile


@dataclass(frozen=True)
class ErrorMaps:
    """Some training views' errors, on grids that are padded to one size."""

    view_ids: Int[Tensor, " maps"]
    views: Views
    """The cameras that rendered them, with a patch for a pixel."""
    wrong: Bool[Tensor, "maps grid grid"]
    colours: Float[Tensor, "maps grid grid 3"]
    """The photographs."""
    magnitudes: Float[Tensor, "maps grid grid"]
    """The mean error of a channel, as a share of the image's mean brightness."""

    @staticmethod
    def stack(maps: list[dict[str, Any]]) -> "ErrorMaps":
        fields = {name: torch.stack([torch.as_tensor(one[name]) for one in maps]) for name in maps[0]}
        fields = {name: values.to(fields["wrong"].device) for name, values in fields.items()}
        views = Views(fields["world_to_camera"], fields["intrinsics"], fields["size"])
        return ErrorMaps(fields["view_id"], views, fields["wrong"], fields["colours"], fields["magnitudes"])


def latest_of_each_view(maps: list[dict[str, Any]], most: int) -> list[dict[str, Any]]:
    """The last map of each of the views that were drawn last, in their order."""
    places = {each["view_id"]: place for place, each in enumerate(maps)}
    return [maps[place] for place in sorted(places.values())[-most:]]


def pixel_errors(
    rendered: Float[Tensor, "height width 3"], photograph: Float[Tensor, "height width 3"]
) -> Float[Tensor, "height width"]:
    """L1 between the images, each divided by its mean so that exposure is no error."""
    difference = rendered / rendered.mean().clamp(min=1e-6) - photograph / photograph.mean().clamp(min=1e-6)
    red, green, blue = difference.abs_().unbind(-1)
    return red + green + blue


@torch.no_grad()
def error_map(
    view_id: int,
    world_to_camera: Float[Tensor, "4 4"],
    intrinsics: Float[Tensor, "3 3"],
    rendered: Float[Tensor, "height width 3"],
    photograph: Float[Tensor, "height width 3"],
    mask: Float[Tensor, "height width 1"] | None,
    *,
    quantile: float,
    share: float,
    least: float = 0.0,
) -> dict[str, Any]:
    """One entry for `ErrorMaps.stack`. A patch is wrong when over `share` of its pixels pass the error's `quantile`."""
    if mask is not None:
        rendered, photograph = rendered * mask, photograph * mask
    errors = pixel_errors(rendered, photograph)
    patch = max(_SMALLEST_PATCH, -(-max(errors.shape) // GRID))
    magnitudes = functional.avg_pool2d(errors[None], patch, ceil_mode=True)[0] / 3
    if mask is not None:
        magnitudes *= mask.float().mean()  # The images' mean brightness counted the masked pixels as black.
        errors = errors.masked_fill(mask[..., 0] < 1, torch.nan)
    stride = max(1, round((errors.numel() / _SAMPLES) ** 0.5))
    flagged = errors > errors[::stride, ::stride].nanquantile(quantile)

    wrong = functional.avg_pool2d(flagged[None].float(), patch, ceil_mode=True)[0] > share
    wrong &= magnitudes >= least
    colours = functional.avg_pool2d(photograph.permute(2, 0, 1)[None], patch, ceil_mode=True)[0]
    rows, columns = wrong.shape
    padding = 0, GRID - columns, 0, GRID - rows
    return {
        "view_id": view_id,
        "world_to_camera": world_to_camera.detach(),
        "intrinsics": torch.cat([intrinsics[:2] / patch, intrinsics[2:]]),
        "size": [columns, rows],
        "wrong": functional.pad(wrong, padding),
        "colours": functional.pad(colours, padding).permute(1, 2, 0),
        "magnitudes": functional.pad(magnitudes, padding),
    }
