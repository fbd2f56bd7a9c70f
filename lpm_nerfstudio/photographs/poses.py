"""Adjusts inexact cameras on the features that the training views share, with COLMAP's bundle adjuster."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from jaxtyping import Float
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn import functional

from lpm_nerfstudio.matching.geometry import LEAST_PARALLAX
from lpm_nerfstudio.matching.images import LONGEST_SIDE
from lpm_nerfstudio.photographs.prediction import predicted
from lpm_nerfstudio.views import Tracks, Views

if TYPE_CHECKING:
    import pycolmap

_EXACT = 0.4
"""Pixels, at the size that is matched. Cameras whose features all lie closer than this are not worth adjusting."""
_SIGHTINGS_PER_VIEW, _FEWEST_SIGHTINGS = 500, 20
_CLEARLY, _CLEARLY_ZOOMED = 1.3, 1.07
"""The factors by which new poses, and then new focal lengths, must lower the error. Fitting noise does less."""
_MOST_MOVED = 4
"""Times the error. Noisy cameras move by under twice theirs: any further, and the tracks are too weak to hold them."""


@dataclass(frozen=True)
class Adjustment:
    before: Views
    after: Views
    depth: float
    """The scene's typical one."""
    errors: tuple[float, float]
    """The median reprojection error in pixels, before and after."""

    @property
    def moved(self) -> Float[Tensor, " views"]:
        """How many pixels the picture has shifted, on average over its corners."""
        before, after = self.before[:, None], self.after[:, None]
        corners = torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]]) * before.sizes
        seen = after.to_camera(before.centres + self.depth * before.directions(before.to_plane(corners)))
        return (after.to_pixels(seen[..., :2] / seen[..., 2:]) - corners).norm(dim=-1).mean(-1)

    def carried(self, others: Views) -> Views:
        """Other cameras of the capture, corrected as far as the training cameras near them agree on a correction."""
        shifts = (_handles(self.after, self.depth) - _handles(self.before, self.depth)).flatten(1)
        zooms = (self.after.focal_lengths / self.before.focal_lengths).log()
        shifts, zooms = predicted(torch.cat([shifts, zooms], dim=1), self.before, others, self.depth).split([9, 2], 1)
        centres, targets, belows = (_handles(others, self.depth) + shifts.view(-1, 3, 3)).unbind(1)
        forward = functional.normalize(targets - centres)
        right = functional.normalize(torch.linalg.cross(belows - targets, forward))
        rotations = torch.stack([right, torch.linalg.cross(forward, right), forward], dim=1)
        return _with(others, rotations, centres, others.focal_lengths * zooms.exp())


def adjust(views: Views, tracks: Tracks) -> Adjustment | None:
    """None if the cameras are good as they are, or the tracks too few to tell."""
    tracks = _thinned(tracks, len(views))
    tracks = _only(tracks, tracks.views.bincount()[tracks.views] >= _FEWEST_SIGHTINGS)
    tracks = _only(tracks, _triangulated(views, tracks)[1][tracks.point_ids])
    if not len(tracks.views):
        return None
    pixels, points = views[tracks.views].to_pixels(tracks.points), _triangulated(views, tracks)[0]
    given, given_by_view = _errors(views, tracks, pixels)
    is_placed = given_by_view > 0
    if given_by_view.max() < _EXACT or is_placed.sum() < 3:
        return None
    posed = _bundle_adjusted(views, tracks, pixels, zoom=False)
    zoomed = _bundle_adjusted(posed, tracks, pixels, zoom=True)
    zoom = _CLEARLY_ZOOMED * _errors(zoomed, tracks, pixels)[0] < _errors(posed, tracks, pixels)[0]
    error, by_view = _errors(zoomed if zoom else posed, tracks, pixels)
    if not (given > _CLEARLY * error or (given_by_view > 2 * by_view + _EXACT).any()):
        return None
    depth = float(views[tracks.views].to_camera(points[tracks.point_ids])[:, 2].median())
    best = _aligned(zoomed if zoom else posed, views, depth, is_placed)
    # Features alone let a long chain of cameras bend. The given positions, however noisy, hold it straight.
    best = _aligned(_bundle_adjusted(best, tracks, pixels, zoom=zoom, near=views.centres), views, depth, is_placed)
    poses, intrinsics = (
        new.where(is_placed.view(-1, 1, 1), old)
        for new, old in ((best.world_to_camera, views.world_to_camera), (best.intrinsics, views.intrinsics))
    )
    adjustment = Adjustment(views, Views(poses, intrinsics, views.sizes), depth, (given, error))
    moved = adjustment.moved * _reduction(views)
    return adjustment if zoom or moved.median() < _MOST_MOVED * given else None


def _only(tracks: Tracks, chosen: Tensor) -> Tracks:
    """With the points numbered from 0."""
    return Tracks(tracks.point_ids[chosen].unique(return_inverse=True)[1], tracks.views[chosen], tracks.points[chosen])


def _thinned(tracks: Tracks, view_count: int) -> Tracks:
    """A random choice of points that leaves each view about as many sightings as settle its pose."""
    tracks = _only(tracks, torch.ones_like(tracks.views, dtype=torch.bool))
    lengths = tracks.point_ids.bincount()
    shared = lengths[tracks.point_ids] > 2  # A false match between two views often fits some pose.
    wanted = _SIGHTINGS_PER_VIEW / tracks.views[shared].bincount(minlength=view_count)
    lots = torch.rand(len(lengths), generator=torch.Generator().manual_seed(0))
    chances = torch.zeros_like(lots).scatter_reduce_(0, tracks.point_ids, wanted[tracks.views], "amax")
    return _only(tracks, shared & (lots < chances)[tracks.point_ids])


def _triangulated(views: Views, tracks: Tracks) -> tuple[Float[Tensor, "points 3"], Tensor]:
    """The point nearest to each track's rays, and whether they meet there at a usable angle, in front."""
    seers, lengths = views[tracks.views], tracks.point_ids.bincount()
    rays = functional.normalize(seers.directions(tracks.points).double())
    across = torch.eye(3) - rays[:, :, None] * rays[:, None]
    normal = across.new_zeros(len(lengths), 3, 3).index_add_(0, tracks.point_ids, across)
    sums = rays.new_zeros(len(lengths), 3).index_add_(0, tracks.point_ids, (across * seers.centres[:, None]).sum(-1))
    points = torch.linalg.solve(normal + 1e-12 * torch.eye(3), sums).float()
    is_usable = torch.linalg.eigvalsh(normal)[:, 0] > lengths * (LEAST_PARALLAX / 2) ** 2
    is_usable[tracks.point_ids[seers.to_camera(points[tracks.point_ids])[:, 2] <= 1e-6]] = False
    return points, is_usable


def _reduction(views: Views) -> Float[Tensor, " views"]:
    return (LONGEST_SIDE / views.sizes.amax(-1)).clamp(max=1)


def _errors(views: Views, tracks: Tracks, pixels: Tensor) -> tuple[float, Float[Tensor, " views"]]:
    """The median reprojection error, and each view's: 0 for one with too few sightings to be judged or adjusted."""
    seers = views[tracks.views]
    seen = seers.to_camera(_triangulated(views, replace(tracks, points=seers.to_plane(pixels)))[0][tracks.point_ids])
    errors = (seers.to_pixels(seen[:, :2] / seen[:, 2:]) - pixels).norm(dim=-1)
    errors *= _reduction(seers)
    by_view = (errors[rows] for rows in tracks.rows_by_view(len(views)))
    medians = [float(each.median()) if len(each) >= _FEWEST_SIGHTINGS else 0.0 for each in by_view]
    return float(errors.median()), torch.tensor(medians)


def _bundle_adjusted(views: Views, tracks: Tracks, pixels: Tensor, *, zoom: bool, near: Tensor | None = None) -> Views:
    """`zoom` frees the focal lengths. `near` are positions that the cameras are drawn to."""
    import pycolmap

    model, config = _colmap_model(views, tracks, pixels), pycolmap.BundleAdjustmentConfig()
    placed = [view for view in range(len(views)) if model.image(view).num_points3D]
    for view in placed:
        config.add_image(view)
    options = pycolmap.BundleAdjustmentOptions(print_summary=False, refine_focal_length=zoom)
    options.ceres.loss_function_type = pycolmap.LossFunctionType.CAUCHY
    # One thread, so that every rank and every run finds the same cameras.
    options.ceres.solver_options.mergedict({"max_num_iterations": 30, "function_tolerance": 1e-3, "num_threads": 1})
    if near is None:
        config.fix_gauge(pycolmap.BundleAdjustmentGauge.TWO_CAMS_FROM_WORLD)
        pycolmap.create_default_bundle_adjuster(options, config, model).solve()
    else:
        miss = float((near - views.centres)[placed].norm(dim=-1).median()) + 1e-9
        drawn = pycolmap.PosePriorBundleAdjustmentOptions(prior_position_fallback_stddev=miss)
        drawn.alignment_ransac.mergedict({"max_error": 5 * miss, "random_seed": 0})
        drawn.ceres.prior_position_loss_function_type = pycolmap.LossFunctionType.CAUCHY
        priors = [pycolmap.PosePrior(corr_data_id=model.image(i).data_id, position=near[i].numpy()) for i in placed]
        pycolmap.create_pose_prior_bundle_adjuster(options, drawn, config, priors, model).solve()
    images = [model.image(view) for view in range(len(views))]
    rotations = np.array([image.cam_from_world().rotation.matrix() for image in images])
    centres = np.array([image.projection_center() for image in images])
    focal_lengths = np.array([image.camera.params[:2] for image in images])
    return _with(views, *map(torch.from_numpy, (rotations, centres, focal_lengths)))


def _colmap_model(views: Views, tracks: Tracks, pixels: Tensor) -> "pycolmap.Reconstruction":
    """An image's id is its view's index. Views with the same intrinsics share a camera."""
    import pycolmap

    model = pycolmap.Reconstruction()
    settings = torch.cat([views.sizes, views.focal_lengths, views.intrinsics[:, :2, 2]], dim=1)
    lenses, lens_ids = (each.tolist() for each in settings.unique(dim=0, return_inverse=True))
    for lens, (width, height, *params) in enumerate(lenses):
        camera = pycolmap.Camera(camera_id=lens, model="PINHOLE", width=int(width), height=int(height), params=params)
        model.add_camera_with_trivial_rig(camera)
    points = _triangulated(views, replace(tracks, points=views[tracks.views].to_plane(pixels)))[0]
    sightings = [pycolmap.Track() for _ in points]
    for view, rows in enumerate(tracks.rows_by_view(len(views))):
        image = pycolmap.Image(str(view), pixels[rows].double().numpy(), lens_ids[view], view)
        model.add_image_with_trivial_frame(image, pycolmap.Rigid3d(views.world_to_camera[view, :3].double().numpy()))
        for keypoint, point in enumerate(tracks.point_ids[rows].tolist()):
            sightings[point].add_element(view, keypoint)
    for point, track in zip(points.double().numpy(), sightings, strict=True):
        model.add_point3D(point, track)
    return model


def _with(views: Views, rotations: Tensor, centres: Tensor, focal_lengths: Tensor) -> Views:
    world_to_camera, intrinsics = views.world_to_camera.clone(), views.intrinsics.clone()
    world_to_camera[:, :3] = torch.cat([rotations, -rotations @ centres[..., None]], dim=-1)
    intrinsics.diagonal(dim1=1, dim2=2)[:, :2] = focal_lengths
    return replace(views, world_to_camera=world_to_camera, intrinsics=intrinsics)


def _handles(views: Views, depth: float) -> Float[Tensor, "views 3 3"]:
    """Three points that fix a pose: the centre, the place looked at, and one below that."""
    targets = views.centres + depth * views.rotations[:, 2]
    return torch.stack([views.centres, targets, targets + depth * views.rotations[:, 1]], dim=1)


def _aligned(views: Views, given: Views, depth: float, chosen: Tensor) -> Views:
    """Back in the frame of the given cameras, going most by whichever of their handles were most exact."""
    centres = views.centres * (given.centres[chosen].std(0).norm() / views.centres[chosen].std(0).norm())
    views = _with(views, views.rotations, centres, views.focal_lengths)
    ours, theirs = (_handles(each[chosen], depth).flatten(0, 1).double() for each in (views, given))
    weights = torch.ones_like(ours[:, 0])
    for _ in range(5):
        our_middle, their_middle = (weights @ handles / weights.sum() for handles in (ours, theirs))
        found = Rotation.align_vectors(theirs - their_middle, ours - our_middle, weights)[0]
        turn = torch.from_numpy(found.as_matrix())
        misses = ((ours - our_middle) @ turn.T + their_middle - theirs).square().sum(-1).view(-1, 3)
        weights = (1 / (misses + 2 * misses.median(0).values + (1e-4 * depth) ** 2)).flatten()
    centres = (centres.double() - our_middle) @ turn.T + their_middle
    return _with(views, views.rotations.double() @ turn.T, centres, views.focal_lengths)
