"""Photographs at the resolution now being trained."""

import torch
from torch import Tensor

from lpm_nerfstudio.machine import free_memory

_MOST_BYTES, _MEMORY_SHARE = 2**30, 0.1


class Pyramid:
    """Reduces each image once. Training stays long at each resolution, so one level is kept at a time.

    Nothing is kept on a GPU, where reducing is quick and memory is scarce.
    """

    def __init__(self) -> None:
        self._factor, self._room = 1, 0.0
        self._reduced: dict[object, Tensor] = {}

    def photograph(
        self, batch: dict, factor: int, device: torch.device, pixels: tuple[slice, ...] = ()
    ) -> tuple[Tensor, Tensor | None]:
        """A batch's image, and its mask if it has one. Only at full size may `pixels` pick some of them."""

        def part(name: str) -> Tensor:
            return self.reduced((name, batch["image_idx"]), batch[name][pixels], factor, device)

        return part("image"), part("mask") if "mask" in batch else None

    def reduced(self, key: object, image: Tensor, factor: int, device: torch.device) -> Tensor:
        """The image (bytes, floats or a mask) as floats on the device, averaged over blocks of `factor` pixels."""
        if factor != self._factor:
            self._factor, self._reduced = factor, {}
            self._room = min(_MOST_BYTES, _MEMORY_SHARE * free_memory())
        if factor == 1:
            return as_floats(image.to(device))
        if key in self._reduced:
            return self._reduced[key]
        result = torch.nn.functional.avg_pool2d(as_floats(image.to(device))[None].permute(0, 3, 1, 2), factor)
        result = result[0].permute(1, 2, 0)
        if image.dtype == torch.bool:
            result = (result > 1 - 0.5 / factor**2).float()  # a block with any masked pixel has its colour
        if result.is_cpu and result.nbytes <= self._room:
            self._reduced[key] = result
            self._room -= result.nbytes
        return result


def as_floats(image: Tensor) -> Tensor:
    if image.dtype != torch.uint8:
        return image.float()
    return image.float().div_(255) if image.is_cpu else image / 255  # A CPU would convert into a further copy.
