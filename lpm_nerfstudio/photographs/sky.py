"""Finds the sky in the photographs: bright or blue, smooth, open to the top, and with no point of the scene in it."""

from dataclasses import dataclass

import cv2
import numpy as np
import torch
from jaxtyping import Bool, Float
from scipy import ndimage
from torch import Tensor

from lpm_nerfstudio.matching.horizon import HORIZON, LEAST_BLUE, is_high, is_sky_blue, pixel_directions
from lpm_nerfstudio.matching.images import ImageReader, MaskedImage
from lpm_nerfstudio.matching.neighbours import in_frame
from lpm_nerfstudio.views import Views

SIDE = 128
"""Every photograph is judged as a square of this many pixels."""
_SMOOTH, _EDGE = 0.035, 0.1  # ranges of brightness around a pixel: the sky's usual, and a roof's or a twig's
_LEAST_WHITE = 0.65
_SMALLEST_AREA = 0.01 * SIDE**2
_MOST_WITH_POINTS = 0.35
_FAR = 4  # times the median depth
_BLOCK = 8  # pixels, in which points are counted
_MOST_POINTS = 20_000
_FEWEST_VIEWS, _LEAST_SHARE = 2, 0.1


@dataclass(frozen=True)
class Sky:
    pixels: Bool[Tensor, "views side side"]
    directions: Float[Tensor, "samples 3"]
    """Of some of those pixels, in the world."""
    colours: Float[Tensor, "samples 3"]


def find_sky(views: Views, photographs: ImageReader, points: Float[Tensor, "points 3"]) -> Sky | None:
    """None unless enough views show one. Up is +z. `points` are the scene's sparse ones."""
    views, points = views.to("cpu"), points[:: len(points) // _MOST_POINTS + 1].float().cpu()
    intrinsics = torch.cat([views.intrinsics[:, :2] * (SIDE / views.sizes[..., None]), views.intrinsics[:, 2:]], dim=1)
    squares = Views(views.world_to_camera, intrinsics, torch.full_like(views.sizes, SIDE))
    pixels, directions, colours = torch.zeros(len(views), SIDE, SIDE, dtype=torch.bool), [], []
    for index in _looking_up(squares).nonzero()[:, 0].tolist():
        image, usable = _square(photographs(index))
        rays = pixel_directions(squares[index], SIDE, SIDE)
        found = _sky_pixels(image, usable, rays[..., 2].numpy(), _holds_points(squares[index], points))
        pixels[index] = torch.from_numpy(found)
        directions.append(rays[::2, ::2][pixels[index, ::2, ::2]])
        colours.append(torch.from_numpy(image[::2, ::2][found[::2, ::2]]))
    if pixels.flatten(1).any(1).sum() < max(_FEWEST_VIEWS, _LEAST_SHARE * len(views)):
        return None
    return Sky(pixels, torch.cat(directions), torch.cat(colours))


def _looking_up(views: Views) -> Bool[Tensor, " views"]:
    each = views[:, None]
    corners = torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]]) * each.sizes
    return (each.directions(each.to_plane(corners))[..., 2] > 0).any(1)


def _square(photograph: MaskedImage) -> tuple[np.ndarray, np.ndarray]:
    """The colours, and where they are neither masked nor transparent."""

    def shrunk(values: Tensor) -> np.ndarray:
        stride = max(1, min(values.shape[:2]) // (2 * SIDE))
        return cv2.resize(values[::stride, ::stride].cpu().numpy(), (SIDE, SIDE), interpolation=cv2.INTER_AREA)

    image, mask = shrunk(photograph[0]), photograph[1]
    usable = (image[..., 3:] == 255).all(-1)
    return image[..., :3] / np.float32(255), usable if mask is None else usable & (shrunk(255 * mask.byte()) == 255)


def _holds_points(view: Views, points: Float[Tensor, "points 3"]) -> np.ndarray:
    """For each block of pixels. The furthest points do not count, since clouds are matched too."""
    local = torch.addmm(view.world_to_camera[:3, 3], points, view.rotations.T)
    local = local[in_frame(view, local)]
    local = local[local[:, 2] < _FAR * local[:, 2].median()]
    x, y = (view.to_pixels(local[:, :2] / local[:, 2:]).long().clamp(0, SIDE - 1) // _BLOCK).T.numpy()
    holds = np.zeros((SIDE // _BLOCK,) * 2, bool)
    holds[y, x] = True
    return holds


def _sky_pixels(image: np.ndarray, usable: np.ndarray, heights: np.ndarray, holds_points: np.ndarray) -> np.ndarray:
    """A wall has texture or goes on below the horizon. A ceiling is seldom blue or the brightest thing in view."""
    blues = np.ascontiguousarray(image[..., 2])  # in which the sky differs most from walls and leaves
    contrast = cv2.morphologyEx(blues, cv2.MORPH_GRADIENT, np.ones((3, 3)))
    labels, _ = ndimage.label((contrast < _EDGE) & (blues > LEAST_BLUE) & usable)
    top = max(np.s_[0], np.s_[-1], np.s_[:, 0], np.s_[:, -1], key=lambda edge: heights[edge].mean())
    found = np.zeros_like(usable)
    for label in np.intersect1d(labels[top], np.flatnonzero(np.bincount(labels.ravel())[1:] > _SMALLEST_AREA) + 1):
        area = labels == label
        red, _, blue = np.median(image[area], axis=0)
        is_brightest = (blues[~area] > blue).sum() <= 0.1 * (~area).sum()
        has_colour = is_sky_blue(red, blue) or (blue > max(_LEAST_WHITE, 0.98 * red) and is_brightest)
        within = area.reshape(-1, _BLOCK, SIDE // _BLOCK, _BLOCK).all((1, 3))
        is_empty = (holds_points & within).sum() < _MOST_WITH_POINTS * within.sum()
        if has_colour and is_empty and is_high(heights[area]) and np.median(contrast[area]) < _SMOOTH:
            found |= area & (heights > HORIZON)
    return found
