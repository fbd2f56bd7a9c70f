"""Carries depth across blank walls and ground, from the plane that their edges lie in."""

from dataclasses import replace

import numpy as np
import torch
from scipy import ndimage

from lpm_nerfstudio.matching.horizon import is_high, is_sky_blue, pixel_directions
from lpm_nerfstudio.matching.stereo import DepthMap

_SMALLEST_AREA = 0.02  # of the picture
_EDGE = 3  # pixels
_TRIALS = 100
_LEAST_AGREEMENT = 0.4  # of the edge; the rest may be things in front
_LEAST_BREADTH = 0.04  # of the picture's length. Points along one line lie in many planes.
_LEAST_OVERHANG = 0.1  # of the edge that lies in the plane


def with_planes(depth: DepthMap) -> DepthMap:
    """A large blank area takes the plane of its edge if there is one. If it may be sky, it gets no depth at all."""
    nearness, consistent, certain = (
        each.cpu().numpy().copy() for each in (depth.nearness, depth.consistent, depth.certain)
    )
    usable, colours = depth.photograph.usable.cpu().numpy(), depth.photograph.colours.cpu().numpy()
    heights = pixel_directions(depth.photograph.view, *usable.shape)[..., 2].cpu().numpy()
    labels, _ = ndimage.label(~certain & usable)
    known = certain & consistent
    for label in np.flatnonzero(np.bincount(labels.ravel())[1:] > _SMALLEST_AREA * labels.size) + 1:
        area = labels == label
        edge = ndimage.maximum_filter(area, 2 * _EDGE + 1) & known
        pixels = np.argwhere(edge)
        fit = _fitted_plane(pixels, nearness[edge], depth.tolerance / 2, _LEAST_BREADTH * max(area.shape))
        if _may_be_sky(area, colours, heights, None if fit is None else pixels[fit[1]]):
            consistent[area] = False
        elif fit is not None:
            nearness[area] = (np.argwhere(area) @ fit[0][:2] + fit[0][2]).clip(min=0)
            consistent[area] = certain[area] = True
    on_device = [torch.from_numpy(each).to(depth.nearness.device) for each in (nearness, consistent, certain)]
    return replace(depth, nearness=on_device[0], consistent=on_device[1], certain=on_device[2])


def _may_be_sky(area: np.ndarray, colours: np.ndarray, heights: np.ndarray, in_plane: np.ndarray | None) -> bool:
    """A sky of any colour lies above its roofline. A wall also goes on beneath a window or a picture in its plane."""
    if not area[0].any():
        return False
    red, green, blue = colours[:, area].mean(1)
    if green > 0.8 or is_sky_blue(red, blue):
        return True
    if not is_high(heights[area]):
        return False
    has_area_beneath = np.logical_or.accumulate(area[::-1])[::-1]
    return in_plane is None or has_area_beneath[tuple(in_plane.T)].mean() < _LEAST_OVERHANG


def _fitted_plane(
    pixels: np.ndarray, nearness: np.ndarray, tolerance: float, least_breadth: float
) -> tuple[np.ndarray, np.ndarray] | None:
    """Nearness as a linear function of row, column and 1, by RANSAC, and which pixels agree with it."""
    if len(pixels) < _TRIALS:
        return None
    rows = np.column_stack([pixels, np.ones(len(pixels))])
    triples = np.random.default_rng(0).integers(len(rows), size=(_TRIALS, 3))
    planes = (np.linalg.pinv(rows[triples]) @ nearness[triples, None])[..., 0]
    agree = np.abs(planes @ rows.T - nearness) < tolerance
    best = agree[agree.sum(1).argmax()]
    if best.mean() < _LEAST_AGREEMENT or np.linalg.eigvalsh(np.cov(pixels[best].T))[0] < least_breadth**2:
        return None
    return np.linalg.lstsq(rows[best], nearness[best], rcond=None)[0], best
