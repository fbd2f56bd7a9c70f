"""A view's depth at every pixel, from its neighbours' photographs, with no learned weights.

A plane sweep at a small size is smoothed by semi-global matching (Hirschmüller, 2008), which carries depth across blank
surfaces from their edges. The result is refined at twice the size. Depth is kept as its inverse, *nearness*, in which
planes are linear and the sky is zero.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn import functional

from lpm_nerfstudio.views import Views

SIDE = 224
"""The longest side of a depth map."""
_PLANES = 48
_FINE_STEPS, _FINE_STEP = 2, 0.6  # on each side of the coarse depth, and in planes
_NOISE = 0.015  # Contrast below this share of full brightness is not texture.
_WORST_COST, _UNSEEN_COST, _GOOD_COST = 1.0, 0.45, 0.35
_SLOPE_PENALTY, _JUMP_PENALTY = 0.15, 1.5


@dataclass(frozen=True)
class Thumbnail:
    """A photograph at the size that is matched."""

    view: Views
    colours: Float[Tensor, "3 height width"]
    usable: Bool[Tensor, "height width"]

    @cached_property
    def halved(self) -> "Thumbnail":
        intrinsics = torch.cat([self.view.intrinsics[:2] / 2, self.view.intrinsics[2:]])
        view = replace(self.view, intrinsics=intrinsics, sizes=self.view.sizes // 2)
        return Thumbnail(view, functional.avg_pool2d(self.colours, 2), self.usable[::2, ::2])

    @cached_property
    def texture(self) -> tuple[Tensor, Tensor]:
        """The grey level less its local mean, and the local contrast."""
        grey = self.colours.mean(0).sqrt()
        detail = grey - blurred(grey, 2)
        return detail, blurred(detail.square(), 2).sqrt()

    @cached_property
    def features(self) -> Float[Tensor, "2 height width"]:
        """What is compared: the local pattern and a little of the relative brightness. Exposure changes neither."""
        detail, contrast = self.texture
        grey = self.colours.mean(0).sqrt()
        return torch.stack([0.5 * detail / (contrast + _NOISE), 0.8 * grey / grey.mean().clamp(min=_NOISE)])


@dataclass(frozen=True)
class DepthMap:
    photograph: Thumbnail
    nearness: Float[Tensor, "height width"]
    consistent: Bool[Tensor, "height width"]
    """Where the neighbours show the same thing at this depth."""
    certain: Bool[Tensor, "height width"]
    """Where there is texture, or a plane, that would not have fitted another depth."""
    tolerance: float
    """The uncertainty of the nearness."""


def thumbnail(view: Views, image: Tensor, mask: Tensor | None) -> Thumbnail:
    """From a byte image, RGB or RGBA. The sides are even."""
    pixels = image.to(view.intrinsics.device).permute(2, 0, 1) / 255
    usable = pixels[3:] if len(pixels) == 4 else torch.ones_like(pixels[:1])
    pixels = torch.cat([pixels[:3], usable if mask is None else usable * mask.to(usable)])
    scale = min(1.0, SIDE / max(pixels.shape[1:]))
    size = [2 * max(1, round(side * scale / 2)) for side in pixels.shape[1:]]
    small = functional.interpolate(pixels[None], size, mode="bilinear", antialias=True)[0]
    sizes = view.sizes.new_tensor(size[::-1])
    intrinsics = torch.cat([view.intrinsics[:2] * (sizes / view.sizes)[:, None], view.intrinsics[2:]])
    return Thumbnail(replace(view, intrinsics=intrinsics, sizes=sizes), small[:3] * small[3:], small[3] > 0.9)


def depth_map(own: Thumbnail, neighbours: list[Thumbnail], nearest: float) -> DepthMap:
    """`nearest` is the greatest nearness to try."""
    spacing = nearest / (_PLANES - 1)
    small = own.halved
    planes = torch.arange(_PLANES, device=own.colours.device)[:, None, None] * spacing
    costs = _semi_global(_costs(small, [each.halved for each in neighbours], planes, radius=1))
    coarse = functional.interpolate(_lowest(costs)[None, None], scale_factor=2, mode="bilinear")[0, 0]

    steps = torch.arange(-_FINE_STEPS, _FINE_STEPS + 1, device=coarse.device)[:, None, None] * _FINE_STEP
    costs = _costs(own, neighbours, (coarse + steps).clamp(min=0) * spacing, radius=2)
    offsets = (_lowest(costs + 0.02 * steps.square()) - _FINE_STEPS) * _FINE_STEP  # A blank pixel stays where it is.
    consistent = (costs.amin(0) < _GOOD_COST) & own.usable
    nearness, textured = (coarse + offsets).clamp(min=0) * spacing, own.texture[1] > _NOISE / 2
    # A fresh thumbnail, so that the map does not hold on to the features.
    return DepthMap(replace(own), nearness, consistent, textured, spacing)


def pixel_rays(view: Views, height: int, width: int) -> Float[Tensor, "3 height width"]:
    """In the world, with a depth of 1."""
    rows, columns = (torch.arange(side, device=view.sizes.device) + 0.5 for side in (height, width))
    plane = view.to_plane(torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1))
    return (functional.pad(plane, (0, 1), value=1.0) @ view.rotations).permute(2, 0, 1)


def _costs(own: Thumbnail, neighbours: list[Thumbnail], nearness: Tensor, radius: int) -> Tensor:
    """For each trial depth of each pixel, the mismatch in the two neighbours that fit best. Others may be occluded."""
    features, rays = own.features, pixel_rays(own.view, *own.usable.shape)
    best = second = None
    for other in neighbours:
        view = other.view
        projection = view.intrinsics @ view.world_to_camera[:3]
        projection[:2] = projection[:2] * (2 / view.sizes[:, None]) - projection[2]  # to -1..1
        far = torch.einsum("ij,jhw->ihw", projection[:, :3], rays)[:, None]
        shift = projection[:, :3] @ own.view.centres + projection[:, 3]
        projected = far + nearness * shift[:, None, None, None]
        x, y = places = projected[:2].div_(projected[2].clamp_(min=1e-6))
        unseen = x.abs().maximum(y.abs()).gt_(1)
        grid = places.flatten(1, 2).permute(1, 2, 0)[None]
        sampled = functional.grid_sample(other.features[None], grid, padding_mode="border", align_corners=False)
        difference = sampled.view(2, *x.shape).sub_(features[:, None]).abs_()
        cost = (difference[0] + difference[1]).clamp_(max=_WORST_COST)
        cost = blurred(cost.addcmul_(_UNSEEN_COST - cost, unseen), radius)
        if best is not None:
            second = best.maximum(cost) if second is None else second.minimum(best.maximum(cost))
        best = cost if best is None else best.minimum(cost)
    assert best is not None
    return best if second is None else (best + second) / 2


def _semi_global(costs: Float[Tensor, "planes height width"]) -> Float[Tensor, "planes height width"]:
    """Adds to each cost those of the best paths that reach it from the four sides."""
    total = torch.zeros_like(costs)
    for axis in 1, 2:
        lines = costs.movedim(axis, 0)
        paths = torch.cat([lines, lines.flip(0)], dim=-1)
        for previous, line in pairwise(paths):
            previous = previous - previous.amin(0)
            cheapest, sloped = previous.clamp(max=_JUMP_PENALTY), previous + _SLOPE_PENALTY
            torch.minimum(cheapest[1:], sloped[:-1], out=cheapest[1:])
            torch.minimum(cheapest[:-1], sloped[1:], out=cheapest[:-1])
            line += cheapest
        forward, backward = paths.chunk(2, dim=-1)
        total += (forward + backward.flip(0)).movedim(0, axis)
    return total


def _lowest(costs: Float[Tensor, "trials height width"]) -> Float[Tensor, "height width"]:
    """The place of the lowest cost, between trials, by a parabola."""
    lowest = costs.min(0, keepdim=True).indices
    middle = lowest.clamp(1, len(costs) - 2)
    before, at, after = (costs.gather(0, middle + step) for step in (-1, 0, 1))
    offset = ((before - after) / (2 * (before + after - 2 * at)).clamp(min=1e-6)).clamp(-0.5, 0.5)
    return (lowest + offset * (lowest == middle))[0]


def blurred(values: Tensor, radius: int) -> Tensor:
    """The mean over a square, in the last two dimensions."""
    height, width = values.shape[-2:]
    padded = functional.pad(values.reshape(-1, height, width), (radius,) * 4, mode="replicate")
    rows = padded[:, :height] + padded[:, 1 : height + 1]
    for start in range(2, 2 * radius + 1):
        rows += padded[:, start : start + height]
    sums = rows[..., :width] + rows[..., 1 : width + 1]
    for start in range(2, 2 * radius + 1):
        sums += rows[..., start : start + width]
    return sums.div_((2 * radius + 1) ** 2).view(values.shape)
