"""COLMAP projects."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pycolmap

from lpm_nerfstudio.capture.colmap_files import Model, ModelImage, is_model, load_model
from lpm_nerfstudio.capture.files import IMAGES_FOLDER, NOT_PHOTOGRAPHS, REDUCED_IMAGES, Finder, visible, with_slashes
from lpm_nerfstudio.capture.images import read_header, same_shape, thumbnail
from lpm_nerfstudio.capture.lens import Lens
from lpm_nerfstudio.capture.point_cloud import with_point_cloud_from
from lpm_nerfstudio.capture.scene import Capture, Photograph, evenly, note, skipped_note, without

# COLMAP's world tends to have y down and nerfstudio's has z up. Its own parser makes the same turn.
COLMAP_TO_WORLD = np.array([[1.0, 0, 0, 0], [0, 0, 1, 0], [0, -1, 0, 0], [0, 0, 0, 1]])
_NO_LENS = Lens("SIMPLE_PINHOLE", 1, 1, (1, 0, 0))


def find_models(folder: Path) -> list[Path]:
    """Those of a project, or of its `sparse` folder, or the model that the folder is itself."""
    for place in (folder / "sparse", folder / "colmap/sparse", folder / "colmap", folder):
        numbered = [path for path in visible(place) if path.name.isdigit()]
        if models := [path for path in (*numbered, place) if is_model(path)]:
            return models
    return []


def model_folders(project: Path) -> list[Path]:
    """Where a model usually lies, whether or not one does."""
    return [project / name for name in ("sparse/0", "sparse", "colmap/sparse/0")]


def read_project(folders: list[Path], finder: Finder) -> Capture:
    """The model with the most images, or of equals the first."""
    models = {folder: load_model(folder) for folder in folders}
    folder = max(models, key=lambda folder: len(models[folder].images))
    model = models[folder]
    paths = _find_images(folder, model, finder)
    capture = capture_of(model, folder, paths)
    kind = "COLMAP model" if len(models) == 1 else f"the largest of {len(models)} COLMAP models"
    absent = sorted(image.name for image in model.images if image.name not in paths)
    capture = replace(capture, kind=kind, notes=skipped_note(absent) + capture.notes)
    return with_point_cloud_from(capture, [folder, *_up_to_project(folder)[1:-1]], COLMAP_TO_WORLD)


def _up_to_project(model: Path) -> list[Path]:
    """The model's folder and those above it, as far as the project's."""
    folders = [model]
    while len(folders) < 4 and (folders[-1].name.isdigit() or folders[-1].name in ("sparse", "colmap", "distorted")):
        folders.append(folders[-1].parent)
    return folders


def _find_images(folder: Path, model: Model, finder: Finder) -> dict[str, Path]:
    """A model does not record where its images are, and a project may hold them distorted, undistorted and reduced."""
    found: dict[Path, dict[str, Path]] = {}
    likely, sample = list(_likely_places(folder)), evenly(model.images, 30)
    promising = [(root, prefix) for root, prefix in likely if any(finder.listed(root, prefix + i.name) for i in sample)]
    for project, prefix in promising or likely[:12]:
        paths = {each.name: path for each in model.images if (path := finder.listed(project, prefix + each.name))}
        if paths and paths not in found.values():
            found[project / prefix] = paths
    most = max(map(len, found.values()), default=0)
    places = [place for place, paths in found.items() if len(paths) >= most / 2]
    if len(places) < 2:
        return found[places[0]] if places else {}
    fits = {place: _fit(model, found[place]) for place in places}
    places = [place for place in places if fits[place].has_shape] or places
    least = min(fits[place].colour_error for place in places)

    def merit(place: Path) -> tuple[bool, bool, bool, int]:
        is_trusted = least > 0 or bool(IMAGES_FOLDER.fullmatch(place.name))  # Without colours, a depth map fits too.
        return not REDUCED_IMAGES.fullmatch(place.name), is_trusted, fits[place].has_size, len(found[place])

    return found[max((place for place in places if fits[place].colour_error <= 1.25 * least + 2), key=merit)]


def _likely_places(model: Path) -> Iterator[tuple[Path, str]]:
    """Projects and folders in them, the likeliest first. Above the project only the usual names count."""
    for project in (model, *model.parents[:3]):
        yield from ((project, prefix) for prefix in ("images/", "input/", ""))
    for project in _up_to_project(model):
        others = (path for path in visible(project) if path.is_dir() and not NOT_PHOTOGRAPHS.fullmatch(path.name))
        for path in list(others)[:20]:
            yield from ((project, f"{path.name}/"), (path, "images/"))


class _Fit(NamedTuple):
    has_shape: bool
    has_size: bool
    colour_error: float
    """Between the points and the pixels that observe them. 0 if the model cannot tell."""


def _fit(model: Model, paths: Mapping[str, Path]) -> _Fit:
    shape, size, errors = True, True, []
    for image in evenly([each for each in model.images if each.name in paths and each.camera_id in model.lenses], 3):
        lens, header = model.lenses[image.camera_id], read_header(paths[image.name])
        shape &= same_shape(header.size, lens.size) or same_shape(header.stored_size, lens.size)
        size &= lens.size in (header.size, header.stored_size)
        rows, exists = _rows_of(image, model.points["id"])
        if len(np.unique(model.points["rgb"][rows[exists]], axis=0)) > 1:
            pixels = thumbnail(paths[image.name], (128, 128), upright=not same_shape(header.stored_size, lens.size))
            x, y = np.nan_to_num(128 * image.keypoints["xy"][exists] / lens.size).clip(0, 127).astype(int).T
            errors.append(np.abs(pixels[y, x] - model.points["rgb"][rows[exists]]).mean())
    return _Fit(shape, size, float(np.mean(errors)) if errors else 0)


@np.errstate(all="ignore")  # Cameras and points that are not finite are left out later.
def capture_of(model: Model, source: Path, paths: Mapping[str, Path]) -> Capture:
    """With those of the model's images that `paths` names."""
    ids = np.ascontiguousarray(model.points["id"])
    images = [image for image in model.images if image.name in paths]
    firsts = {paths[image.name]: image for image in reversed(images)}
    repeated = [image.name for image in images if firsts[paths[image.name]] is not image]
    images = [image for image in images if firsts[paths[image.name]] is image]
    capture = Capture(
        source=source,
        kind="COLMAP model",
        photographs=[
            _photograph(image, model.lenses.get(image.camera_id, _NO_LENS), paths[image.name], ids) for image in images
        ],
        points=model.points["xyz"] @ COLMAP_TO_WORLD[:3, :3].T,
        colours=model.points["rgb"].copy(),
        input_to_world=COLMAP_TO_WORLD,
        notes=note("Taken as first listed, because they are listed more than once", repeated),
    )
    lacking = [with_slashes(image.name) for image in images if image.camera_id not in model.lenses]
    return without(capture, dict.fromkeys(lacking, "the model has no such camera, and may be cut short"))


def _rows_of(image: ModelImage, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The row of each observed point, and whether it exists. People thin out the points, or swap them for a scan."""
    wanted = image.keypoints["point_id"]
    rows = np.searchsorted(ids, wanted).clip(max=len(ids) - 1)
    return rows, ids[rows] == wanted if len(ids) else np.zeros(len(wanted), bool)


def _photograph(image: ModelImage, lens: Lens, path: Path, ids: np.ndarray) -> Photograph:
    w, x, y, z, *translation = image.pose
    rotation = pycolmap.Rotation3d(np.divide((x, y, z, w), np.linalg.norm((x, y, z, w)))).matrix()
    pose = COLMAP_TO_WORLD @ np.vstack([np.column_stack([rotation.T, -rotation.T @ translation]), (0, 0, 0, 1)])
    rows, exists = _rows_of(image, ids)
    rays = lens.rays(image.keypoints["xy"][exists])
    return Photograph(with_slashes(image.name), path, lens, pose, point_ids=rows[exists], rays=rays)
