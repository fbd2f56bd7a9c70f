"""COLMAP projects."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import pycolmap

from lpm_nerfstudio.capture.colmap_files import is_model, load_model
from lpm_nerfstudio.capture.files import Finder, visible, with_slashes
from lpm_nerfstudio.capture.images import IMAGE_SUFFIXES
from lpm_nerfstudio.capture.lens import Lens
from lpm_nerfstudio.capture.scene import Capture, Photograph, note, skipped_note

# COLMAP's world tends to have y down and nerfstudio's has z up. Its own parser makes the same turn.
COLMAP_TO_WORLD = np.array([[1.0, 0, 0, 0], [0, 0, 1, 0], [0, -1, 0, 0], [0, 0, 0, 1]])


def find_models(folder: Path) -> list[Path]:
    """Those of a project, or of its `sparse` folder, or the model that the folder is itself."""
    for place in (folder / "sparse", folder / "colmap/sparse", folder / "colmap", folder):
        numbered = [path for path in visible(place) if path.name.isdigit()]
        if models := [path for path in (*numbered, place) if is_model(path)]:
            return models
    return []


def read_project(folders: list[Path], finder: Finder) -> Capture:
    """The model with the most images, or of equals the first."""
    models = {folder: load_model(folder) for folder in folders}
    folder = max(models, key=lambda folder: models[folder].num_reg_images())
    names = sorted(image.name for image in models[folder].images.values())
    paths = _find_images(folder, names, finder)
    notes = skipped_note([name for name in names if name not in paths])
    notes += note("Left out, because the model has no pose for them", _others_beside(set(paths.values())))
    kind = "COLMAP model" if len(models) == 1 else f"the largest of {len(models)} COLMAP models"
    return replace(capture_of(models[folder], folder, paths), kind=kind, notes=notes)


def _find_images(model: Path, names: list[str], finder: Finder) -> dict[str, Path]:
    """A model does not record where its images are. They are in the nearest likely folder that has any."""
    for project in (model, *model.parents[:3]):
        for prefix in ("images/", "input/", ""):
            if paths := {name: path for name in names if (path := finder.listed(project, prefix + name))}:
                return paths
    return {}


def _others_beside(images: set[Path]) -> list[str]:
    folders = sorted({image.parent for image in images})
    beside = (path for folder in folders for path in visible(folder) if path.suffix.lower() in IMAGE_SUFFIXES)
    return [path.name for path in beside if path not in images]


def capture_of(model: pycolmap.Reconstruction, source: Path, paths: Mapping[str, Path]) -> Capture:
    """With those of the model's images that `paths` names."""
    ids = np.array(sorted(model.point3D_ids()), np.int64)
    points = [model.point3D(i) for i in ids.tolist()]
    images = [model.image(i) for i in model.reg_image_ids()]
    lenses = {camera_id: Lens.of(camera) for camera_id, camera in model.cameras.items()}
    return Capture(
        source=source,
        kind="COLMAP model",
        photographs=[
            _photograph(image, lenses[image.camera_id], paths[image.name], ids)
            for image in images
            if image.name in paths
        ],
        points=np.array([point.xyz for point in points]).reshape(-1, 3) @ COLMAP_TO_WORLD[:3, :3].T,
        colours=np.array([point.color for point in points], np.uint8).reshape(-1, 3),
        input_to_world=COLMAP_TO_WORLD,
    )


def _photograph(image: pycolmap.Image, lens: Lens, path: Path, ids: np.ndarray) -> Photograph:
    seen = image.get_observation_points2D()
    pose = np.vstack([image.cam_from_world().inverse().matrix(), (0, 0, 0, 1)])
    wanted = np.array([point.point3D_id for point in seen], np.int64)
    rows = np.searchsorted(ids, wanted)
    exists = np.append(ids, -1)[rows] == wanted  # People thin out the points, or swap them for a scan.
    return Photograph(
        name=with_slashes(image.name),
        path=path,
        lens=lens,
        camera_to_world=COLMAP_TO_WORLD @ pose,
        point_ids=rows[exists],
        rays=lens.rays(np.array([point.xy for point in seen])[exists]),
    )
