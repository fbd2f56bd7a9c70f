"""Runs pycolmap's mappers. In their models an image's name is its index, and its id one more."""

import tempfile
from collections import Counter
from collections.abc import Collection, Sequence
from copy import copy
from pathlib import Path

import numpy as np
import pycolmap
import torch

from lpm_nerfstudio.capture.checks import MIN_IMAGES
from lpm_nerfstudio.capture.poses.features import Keypoints, has_exif_focal
from lpm_nerfstudio.capture.poses.matches import FEWEST_INLIERS, Matches, PosedKeypoints
from lpm_nerfstudio.capture.poses.pairs import Pair
from lpm_nerfstudio.capture.progress import counting

FEW_IMAGES = 30
"""Among fewer, much of the scene is seen by only two, so their points are kept too."""
LEAST_POINT_ANGLE = 0.5
"""Degrees between the rays to a point. At COLMAP's 1.5 a forward walk loses what lies ahead, and breaks."""
ENOUGH_FOR_FULL_LENS = 10
"""Fewer photographs from one camera pin down no more than a focal length and one term of distortion."""
MOST_OBLONG = 0.01


def incremental(
    images: Sequence[Keypoints], cameras: Sequence[pycolmap.Camera], matches: Matches, trust_exif: bool = True
) -> pycolmap.Reconstruction:
    """The largest model that placing one camera after another gives. It may be empty.

    Lenses that EXIF gives are held and the others refined or, without `trust_exif`, the other way round. A forward
    walk cannot tell the focal length, and EXIF is wrong after a crop.
    """
    options = _options(len(images))
    options.constant_cameras = {each.camera_id for each in cameras if has_exif_focal(each) == trust_exif}
    with tempfile.TemporaryDirectory() as folder, counting("Placing the cameras", len(images)) as advance:
        path = Path(folder, "database.db")
        with pycolmap.Database.open(path) as database:
            _write(database, images, cameras, _geometries(matches))
        return _largest(pycolmap.incremental_mapping(path, folder, folder, options, next_image_callback=advance))


def all_at_once(
    images: Sequence[Keypoints], cameras: Sequence[pycolmap.Camera], matches: Matches
) -> pycolmap.Reconstruction:
    """The global mapper. It is slower, but closes long loops, and estimates the focal lengths from all the pairs."""
    two_views = pycolmap.TwoViewGeometryOptions(ransac={"random_seed": 0, "min_num_trials": 20, "max_num_trials": 100})
    geometries = {
        (i, j): pycolmap.estimate_two_view_geometry(
            cameras[i], images[i].pixels, cameras[j], images[j].pixels, rows, two_views
        )
        for (i, j), rows in matches.items()
    }
    options = pycolmap.GlobalPipelineOptions(num_threads=torch.get_num_threads(), random_seed=0)
    options.mapper.ba_num_iterations = 2
    if all(map(has_exif_focal, cameras)):
        options.mapper.bundle_adjustment.mergedict({"refine_focal_length": False, "refine_extra_params": False})
    options.mapper.retriangulation.ignore_two_view_tracks = len(images) >= FEW_IMAGES
    options.mapper.track_required_tracks_per_view = 200
    options.mapper.bundle_adjustment.ceres.solver_options.max_num_iterations = 25
    with tempfile.TemporaryDirectory() as folder, counting(f"Placing {len(images)} cameras at once", None):
        path = Path(folder, "database.db")
        with pycolmap.Database.open(path) as database:
            _write(database, images, cameras, geometries)
        pycolmap.calibrate_view_graph(path, pycolmap.ViewGraphCalibrationOptions(random_seed=0))
        return _largest(pycolmap.global_mapping(path, folder, folder, options))


def extend(
    model: pycolmap.Reconstruction,
    images: Sequence[Keypoints],
    cameras: Sequence[pycolmap.Camera],
    matches: Matches,
    fixed: Collection[int] = (),
) -> None:
    """Adds the points and the images that `matches` allow. The images whose ids are `fixed` keep their cameras."""
    options = _options(len(images))
    options.fix_existing_frames = bool(fixed)
    options.constant_cameras = {model.image(i).camera_id for i in fixed or model.reg_image_ids()}
    mapping, triangulation = options.get_mapper(), options.get_triangulation()
    mapper = pycolmap.IncrementalMapper(_cache(images, cameras, matches))
    mapper.begin_reconstruction(model)
    for image_id in sorted(model.reg_image_ids()):
        mapper.triangulate_image(triangulation, image_id)
    mapper.complete_and_merge_tracks(triangulation)
    mapper.filter_points(mapping)
    while image_id := next(
        (i for i in mapper.find_next_images(mapping, False) if mapper.register_next_image(mapping, i)), 0
    ):
        mapper.triangulate_image(triangulation, image_id)
        mapper.iterative_local_refinement(
            2, 1e-3, mapping, options.get_local_bundle_adjustment(), triangulation, image_id
        )
    mapper.end_reconstruction(False)


def polished(model: pycolmap.Reconstruction) -> pycolmap.Reconstruction:
    """Everything adjusted together, with the full lens model for cameras that took enough photographs.

    If the pixels then come out oblong for little gain, the views do not pin the lens down, and it stays simple.
    """
    full = copy(model)
    add_lens_terms(full)
    adjust(full)
    cameras = [camera for camera in full.cameras.values() if camera.model_name == "OPENCV"]
    if all(abs(camera.focal_length_x / camera.focal_length_y - 1) < MOST_OBLONG for camera in cameras):
        return full
    adjust(model, refine_lenses=not all(map(has_exif_focal, model.cameras.values())))
    return full if full.compute_mean_reprojection_error() < 0.75 * model.compute_mean_reprojection_error() else model


def adjust(model: pycolmap.Reconstruction, fixed: Collection[int] = (), refine_lenses: bool = True) -> None:
    """Bundle adjustment. The images whose ids are `fixed` keep their poses and lenses."""
    options = pycolmap.BundleAdjustmentOptions(
        print_summary=False, refine_focal_length=refine_lenses, refine_extra_params=refine_lenses
    )
    config = pycolmap.BundleAdjustmentConfig()
    # Under a milder loss, a few wrong matches drag a weakly matched camera away.
    options.ceres.loss_function_type = pycolmap.LossFunctionType.CAUCHY
    limits = {"max_num_iterations": 30, "function_tolerance": 1e-4, "num_threads": torch.get_num_threads()}
    options.ceres.solver_options.mergedict(limits)
    for image_id in model.reg_image_ids():
        config.add_image(image_id)
    for image in map(model.image, fixed):
        config.set_constant_rig_from_world_pose(image.frame_id)
        config.set_constant_cam_intrinsics(image.camera_id)
    if not fixed:
        config.fix_gauge(pycolmap.BundleAdjustmentGauge.TWO_CAMS_FROM_WORLD)
    pycolmap.create_default_bundle_adjuster(options, config, model).solve()
    pycolmap.ObservationManager(model).filter_all_points3D(4, LEAST_POINT_ANGLE)
    model.update_point_3d_errors()


def posed_keypoints(model: pycolmap.Reconstruction, images: Sequence[Keypoints]) -> dict[int, PosedKeypoints]:
    """Of the placed images, by index, with the points that three views or more agree on."""
    points = {i: np.full((len(images[i - 1].pixels), 3), np.nan) for i in sorted(model.reg_image_ids())}
    for point in model.points3D.values():
        if point.track.length() >= 3:
            for seen in point.track.elements:
                points[seen.image_id][seen.point2D_idx] = point.xyz
    poses = {i: model.image(i).cam_from_world().inverse().matrix() for i in points}
    return {i - 1: PosedKeypoints.of(images[i - 1], model.image(i).camera, poses[i], points[i]) for i in points}


def remove(model: pycolmap.Reconstruction, indices: Collection[int]) -> None:
    for index in indices:
        model.deregister_frame(model.image(index + 1).frame_id)


def paint(model: pycolmap.Reconstruction, images: Sequence[Keypoints]) -> None:
    for point in model.points3D.values():
        first = point.track.elements[0]
        point.color = images[first.image_id - 1].colours[first.point2D_idx]


def add_lens_terms(model: pycolmap.Reconstruction) -> None:
    for camera_id, count in Counter(model.image(i).camera_id for i in model.reg_image_ids()).items():
        camera = model.camera(camera_id)
        if count >= ENOUGH_FOR_FULL_LENS and camera.model_name == "SIMPLE_RADIAL":
            camera.model, camera.params = "OPENCV", [camera.params[0], *camera.params, 0, 0, 0]
        elif count >= ENOUGH_FOR_FULL_LENS and camera.model_name == "SIMPLE_RADIAL_FISHEYE":
            camera.model, camera.params = "RADIAL_FISHEYE", [*camera.params, 0]


def model_of(
    images: Sequence[Keypoints], cameras: Sequence[pycolmap.Camera], camera_to_worlds: dict[int, np.ndarray]
) -> pycolmap.Reconstruction:
    """Without points, and with the images whose poses are given by index."""
    model = pycolmap.Reconstruction()
    model.load(_cache(images, cameras, {}))
    for index, pose in camera_to_worlds.items():
        frame = model.image(index + 1).frame
        frame.rig_from_world = pycolmap.Rigid3d(pose[:3]).inverse()
        model.register_frame(frame.frame_id)
    return model


def _cache(images: Sequence[Keypoints], cameras: Sequence[pycolmap.Camera], matches: Matches) -> pycolmap.DatabaseCache:
    with pycolmap.Database.open(":memory:") as database:
        _write(database, images, cameras, _geometries(matches))
        return pycolmap.DatabaseCache.create(database, pycolmap.DatabaseCacheOptions(load_all_images=True))


def _options(count: int) -> pycolmap.IncrementalPipelineOptions:
    """The mapper adjusts less often than by default, and stops when little changes."""
    options = pycolmap.IncrementalPipelineOptions(
        num_threads=torch.get_num_threads(),
        random_seed=0,
        extract_colors=False,
        min_model_size=MIN_IMAGES,
        init_num_trials=30,
        ba_global_frames_ratio=1.5,
        ba_global_points_ratio=1.5,
        ba_global_max_refinements=2,
        ba_global_function_tolerance=1e-4,
        ba_local_max_refinements=1,
        ba_local_max_num_iterations=8,
        ba_local_function_tolerance=1e-3,
    )
    # A walk down a street has only forward motion, and small angles.
    options.mapper.init_max_forward_motion, options.mapper.init_min_tri_angle = 1, 4
    # Few matches are asked for, but they must fit well. With no points at all, a camera could slide along its path.
    options.mapper.abs_pose_min_num_inliers, options.mapper.abs_pose_max_error = FEWEST_INLIERS, 6
    options.structure_less_registration_fallback = False
    options.mapper.ba_global_ignore_redundant_points3D = True
    options.mapper.filter_min_tri_angle = options.triangulation.min_angle = LEAST_POINT_ANGLE
    options.triangulation.ignore_two_view_tracks = count >= FEW_IMAGES
    return options


def _largest(models: dict[int, pycolmap.Reconstruction]) -> pycolmap.Reconstruction:
    return max(models.values(), key=pycolmap.Reconstruction.num_reg_images, default=pycolmap.Reconstruction())


def _geometries(matches: Matches) -> dict[Pair, pycolmap.TwoViewGeometry]:
    """The incremental mapper reads only the inliers."""
    kind = pycolmap.TwoViewGeometryConfiguration.UNCALIBRATED
    return {pair: pycolmap.TwoViewGeometry(config=kind, inlier_matches=rows) for pair, rows in matches.items()}


def _write(
    database: pycolmap.Database,
    images: Sequence[Keypoints],
    cameras: Sequence[pycolmap.Camera],
    geometries: dict[Pair, pycolmap.TwoViewGeometry],
) -> None:
    with pycolmap.DatabaseTransaction(database):
        for camera in {camera.camera_id: camera for camera in cameras}.values():
            database.write_camera(camera, use_camera_id=True)
        for index, (image, camera) in enumerate(zip(images, cameras, strict=True)):
            entry = pycolmap.Image(name=str(index), camera_id=camera.camera_id, image_id=index + 1)
            database.write_image(entry, use_image_id=True)
            database.write_keypoints(index + 1, image.pixels.astype(np.float32))
        for (i, j), geometry in geometries.items():
            database.write_matches(i + 1, j + 1, geometry.inlier_matches)
            database.write_two_view_geometry(i + 1, j + 1, geometry)
