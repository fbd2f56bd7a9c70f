"""Photographs with their cameras, and how Gaussians are drawn to compare with them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from lpm_nerfstudio.matching.images import ImageReader, MaskedImage
from lpm_nerfstudio.plugin.cameras import Pinhole
from lpm_nerfstudio.render.loss import Image
from lpm_nerfstudio.render.rasterise import rasterise
from lpm_nerfstudio.render.types import Gaussians, Rendering
from lpm_nerfstudio.views import Views


@dataclass(frozen=True)
class PosedImages:
    """A run's training views, or its held-out ones."""

    paths: list[Path]
    views: Views
    read: ImageReader
    background: Float[Tensor, "3"]
    antialiased: bool
    rasterise: Callable[..., Rendering] = rasterise
    """How the run's host draws."""

    def __len__(self) -> int:
        return len(self.paths)

    def __add__(self, other: "PosedImages") -> "PosedImages":
        def read(index: int) -> MaskedImage:
            return self.read(index) if index < len(self) else other.read(index - len(self))

        return replace(self, paths=self.paths + other.paths, views=self.views + other.views, read=read)

    def only(self, chosen: list[int]) -> "PosedImages":
        paths, views = [self.paths[index] for index in chosen], self.views[torch.tensor(chosen, dtype=torch.long)]
        return replace(self, paths=paths, views=views, read=lambda index: self.read(chosen[index]))

    def sample(self, most: int) -> "PosedImages":
        """Spread evenly over the capture."""
        return self.only(list(range(0, len(self), max(1, math.ceil(len(self) / most)))))

    def as_viewer(self, antialiased: bool = False) -> "PosedImages":
        """Draws as an ordinary viewer of Gaussians does, whatever the run's host."""
        return replace(self, rasterise=rasterise, antialiased=antialiased)

    def of(self, gaussians: Gaussians) -> "PosedImages":
        """The same cameras, with pictures of these Gaussians in place of the photographs."""
        on_black = replace(self, background=torch.zeros_like(self.background))

        def read(index: int) -> MaskedImage:
            drawn = on_black.draw(gaussians, index)
            pixels = torch.cat([drawn.colour / drawn.alpha.clamp(min=1e-6), drawn.alpha], dim=-1)
            return (255 * pixels.clamp(0, 1)).round().byte().cpu(), None

        return replace(self, read=cache(read))

    def draw(self, gaussians: Gaussians, index: int, *, with_depth: bool = False) -> Rendering:
        return self.draw_from(gaussians, self.pinhole(index), with_depth=with_depth)

    def pinhole(self, index: int) -> Pinhole:
        return Pinhole.of_view(self.views[index], self.background.device)

    def draw_from(self, gaussians: Gaussians, pinhole: Pinhole, **options: Any) -> Rendering:
        return self.rasterise(
            gaussians,
            pinhole.world_to_camera,
            pinhole.intrinsics,
            pinhole.width,
            pinhole.height,
            stride=pinhole.stride,
            background=self.background,
            sh_degree=gaussians.sh_degree,
            antialiased=self.antialiased,
            **options,
        )

    def photograph(self, index: int) -> tuple[Image, Float[Tensor, "height width 1"]]:
        """Over the background, and its mask: 1 where a pixel counts."""
        pixels, mask = self.read(index)
        image = self.over_background(pixels.to(self.background.device) / 255)
        return image, image.new_ones(*image.shape[:2], 1) if mask is None else mask[..., None].to(image)

    def over_background(self, image: Float[Tensor, "height width channels"]) -> Image:
        return self.background.lerp(image[..., :3], image[..., 3:]) if image.shape[-1] == 4 else image
