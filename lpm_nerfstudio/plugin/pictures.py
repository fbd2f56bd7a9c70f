"""Pictures for a web page: the viewer's panel, or a report."""

import base64
import io

import torch
from jaxtyping import Float
from PIL import Image as Pillow
from torch import Tensor
from torch.nn import functional

from lpm_nerfstudio.render.loss import Image

Colour = tuple[int, int, int]

_MASKED_GREY = 0.5


def data_uri(media_type: str, contents: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(contents).decode()}"


def embedded(image: Image, longest_side: int) -> str:
    picture, file = Pillow.fromarray((255 * image).clamp(0, 255).round().byte().cpu().numpy()), io.BytesIO()
    picture.thumbnail((longest_side, longest_side))
    picture.save(file, "JPEG", quality=90, subsampling=0)
    return data_uri("image/jpeg", file.getvalue())


def blanked(image: Image, mask: Float[Tensor, "height width 1"]) -> Image:
    """Grey wherever the mask is not 1. What was masked out may be people, and pages get passed on."""
    return image.where(mask >= 1, _MASKED_GREY)


def resized(image: Image, longest_side: int) -> Image:
    size = [max(1, round(side * longest_side / max(image.shape[:2]))) for side in image.shape[:2]]
    channels = image.permute(2, 0, 1)[None]
    return functional.interpolate(channels, size, mode="bilinear", antialias=True)[0].permute(1, 2, 0)


def pixel_centres(image: Tensor) -> Float[Tensor, "height width 2"]:
    rows, columns = (torch.arange(side, device=image.device) for side in image.shape[:2])
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1) + 0.5


def ringed(image: Image, centre: Float[Tensor, "2"], radius: float, colour: Colour, width: float = 4) -> Image:
    """With a ring drawn around a circle. All lengths are in pixels."""
    beyond = (pixel_centres(image) - centre).norm(dim=-1, keepdim=True) - radius
    return image.where((beyond < 0) | (beyond > width), image.new_tensor(colour) / 255)
