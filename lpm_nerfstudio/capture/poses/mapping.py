"""Runs pycolmap's mappers. In their models an image's name is its index, and its id one more."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pycolmap
import torch

from lpm_nerfstudio.capture.checks import MIN_IMAGES
from lpm_nerfstudio.capture.poses.graph import Graph
from lpm_nerfstudio.capture.poses.keypoints import Keypoints
from lpm_nerfstudio.capture.progress import counting

Mapper = Callable[[Path, int], dict[int, pycolmap.Reconstruction]]
"""From a database and the number of images in it to models."""

_FEW_IMAGES = 30
"""Among fewer, much of the scene is seen by only two, so their points are kept too."""


def reconstruct(
    images: Sequence[Keypoints], cameras: Sequence[pycolmap.Camera], graph: Graph, mapper: Mapper
) -> pycolmap.Reconstruction:
    """The largest model, which may be empty."""
    with tempfile.TemporaryDirectory() as folder:
        _write_database(Path(folder, "database.db"), images, cameras, graph)
        models = mapper(Path(folder, "database.db"), len(images))
    model = max(models.values(), key=pycolmap.Reconstruction.num_reg_images, default=pycolmap.Reconstruction())
    if model.num_reg_images() >= MIN_IMAGES:
        _polish(model)
    for point in model.points3D.values():
        first = point.track.elements[0]
        point.color = images[first.image_id - 1].colours[first.point2D_idx]
    return model


def one_by_one(database: Path, count: int) -> dict[int, pycolmap.Reconstruction]:
    """The incremental mapper. It adjusts less often than by default, and stops when little changes."""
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
    options.mapper.ba_global_ignore_redundant_points3D = True
    options.triangulation.ignore_two_view_tracks = count >= _FEW_IMAGES
    with counting("Placing the cameras", count) as advance:
        return pycolmap.incremental_mapping(
            database, database.parent, database.parent, options, next_image_callback=advance
        )


def all_at_once(database: Path, count: int) -> dict[int, pycolmap.Reconstruction]:
    """The global mapper, which first estimates the focal lengths from all the pairs."""
    options = pycolmap.GlobalPipelineOptions(num_threads=torch.get_num_threads(), random_seed=0)
    options.mapper.ba_num_iterations = 2
    options.mapper.retriangulation.ignore_two_view_tracks = count >= _FEW_IMAGES
    options.mapper.track_required_tracks_per_view = 200
    options.mapper.bundle_adjustment.ceres.solver_options.max_num_iterations = 25
    with counting(f"Placing {count} cameras at once", None):
        pycolmap.calibrate_view_graph(database, pycolmap.ViewGraphCalibrationOptions(random_seed=0))
        return pycolmap.global_mapping(database, database.parent, database.parent, options)


def _polish(model: pycolmap.Reconstruction) -> None:
    """The mappers stop adjusting while the focal length still creeps."""
    options, config = pycolmap.BundleAdjustmentOptions(print_summary=False), pycolmap.BundleAdjustmentConfig()
    options.ceres.loss_function_type = pycolmap.LossFunctionType.SOFT_L1
    limits = {"max_num_iterations": 30, "function_tolerance": 1e-5, "num_threads": torch.get_num_threads()}
    options.ceres.solver_options.mergedict(limits)
    for image_id in model.reg_image_ids():
        config.add_image(image_id)
    config.fix_gauge(pycolmap.BundleAdjustmentGauge.TWO_CAMS_FROM_WORLD)
    pycolmap.create_default_bundle_adjuster(options, config, model).solve()
    model.update_point_3d_errors()


def _write_database(path: Path, images: Sequence[Keypoints], cameras: Sequence[pycolmap.Camera], graph: Graph) -> None:
    with pycolmap.Database.open(path) as database, pycolmap.DatabaseTransaction(database):
        for camera in {camera.camera_id: camera for camera in cameras}.values():
            database.write_camera(camera, use_camera_id=True)
        for index, (image, camera) in enumerate(zip(images, cameras, strict=True)):
            entry = pycolmap.Image(name=str(index), camera_id=camera.camera_id, image_id=index + 1)
            database.write_image(entry, use_image_id=True)
            database.write_keypoints(index + 1, image.pixels.astype(np.float32))
        for (i, j), geometry in graph.items():
            database.write_matches(i + 1, j + 1, geometry.inlier_matches)
            database.write_two_view_geometry(i + 1, j + 1, geometry)
