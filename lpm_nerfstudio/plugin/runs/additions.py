"""`--load-dir RUN --data MORE`: brings new or changed photographs into the coordinates of an earlier run."""

import time
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from nerfstudio.data.dataparsers.base_dataparser import DataParser, DataParserConfig, DataparserOutputs
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation
from torch import Tensor

from lpm_nerfstudio.capture.files import Finder
from lpm_nerfstudio.capture.images import IMAGE_SUFFIXES, read_header
from lpm_nerfstudio.capture.layout import open_capture
from lpm_nerfstudio.capture.masks import mask_turns
from lpm_nerfstudio.capture.poses.posing import posed
from lpm_nerfstudio.capture.scene import OPENCV_TO_OPENGL, Capture, Photograph, note
from lpm_nerfstudio.capture.splits import split
from lpm_nerfstudio.capture.unposed import read_folder
from lpm_nerfstudio.density.seeding import has_points
from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.plugin.capture_outputs import outputs_of
from lpm_nerfstudio.plugin.dataparser import CaptureParserConfig
from lpm_nerfstudio.plugin.dataset import PinholeDataset, with_frames_restored
from lpm_nerfstudio.plugin.pipeline import LpmPipeline
from lpm_nerfstudio.plugin.runs.checkpoints import GAUSSIANS
from lpm_nerfstudio.plugin.runs.inventory import Changes, digest_of
from lpm_nerfstudio.views import Views

_SAME_POSE = 0.005
"""In radians and in the run's units, in which the cameras are about 1 from the scene."""
_ALIGNED_WITHIN = 0.05
_BARE_BEYOND = 3  # standard deviations


@dataclass(frozen=True)
class Extension:
    """An earlier run's views, with what has been added to its capture or changed in it."""

    splits: dict[str, DataparserOutputs]
    earlier_views: list[int]
    """For each training view, its index in the earlier run, or -1 if it is new or changed."""
    earlier_count: int
    notes: tuple[str, ...]
    seconds: float

    def parser(self, config: DataParserConfig) -> DataParserConfig:
        """A config whose `setup` gives these views."""
        splits = self.splits | {"val": self.splits["test"]}
        parser = SimpleNamespace(includes_time=False, get_dataparser_outputs=lambda split: splits[split])
        return replace(config, _target=lambda _: parser)  # type: ignore[arg-type]

    def load(self, pipeline: LpmPipeline, state: dict[str, Tensor]) -> None:
        """Gives the pipeline the earlier run's state, and keeps those of its own seeds that fill new places."""
        views, own = torch.tensor(self.earlier_views), pipeline.state_dict()
        state = dict(state)
        has_seeds = has_points(pipeline.model.seed_points) or pipeline.model.strategy.lpm is not None
        new_views = pipeline.training_views().to("cpu")[(views < 0) & has_seeds]
        kept = _in_bare_places(own[f"{GAUSSIANS}means"].cpu(), own[f"{GAUSSIANS}scales"].cpu(), state, new_views)
        for name in own.keys() & state.keys():
            ours, theirs = own[name].cpu(), state[name]
            if name.startswith(GAUSSIANS):
                state[name] = torch.cat([theirs, ours[kept]]) if ours.shape[1:] == theirs.shape[1:] else theirs
            elif (ours.shape[:1], theirs.shape[:1]) == ((len(views),), (self.earlier_count,)):
                state[name] = ours.index_put((views >= 0,), theirs[views[views >= 0]])
        pipeline.load_pipeline(state, 0)


def _in_bare_places(seeds: Tensor, log_scales: Tensor, trained: dict[str, Tensor], views: Views) -> Tensor:
    """Which seeds lie in one of the views and well away from every trained Gaussian."""
    finite = trained[f"{GAUSSIANS}means"].isfinite().all(1)
    distances, nearest = KDTree(trained[f"{GAUSSIANS}means"][finite].numpy()).query(seeds.numpy())
    sizes = torch.maximum(log_scales.amax(1), trained[f"{GAUSSIANS}scales"][finite].amax(1)[nearest]).exp()
    bare = (torch.from_numpy(distances) > _BARE_BEYOND * sizes).nonzero()[:, 0]
    kept = torch.zeros(len(seeds), dtype=torch.bool)
    for view in (views[index] for index in range(len(views))):
        local = view.to_camera(seeds[bare])
        pixels = view.to_pixels(local[:, :2] / local[:, 2:])
        kept[bare] |= (local[:, 2] > 0) & ((pixels >= 0) & (pixels <= view.sizes)).all(1)
    return kept


def extend(earlier: DataParser, data: Path, changes: Changes) -> Extension | None:
    """None if `data` holds nothing that the run has not had."""
    started, config = time.perf_counter(), earlier.config
    options = config if isinstance(config, CaptureParserConfig) else CaptureParserConfig()
    factor = getattr(config, "downscale_factor", None)
    training, held_out = (PinholeDataset(earlier.get_dataparser_outputs(name)) for name in ("train", "test"))
    if training.cameras.times is not None:
        raise UserError(f"{data} is not the run's capture, and a capture with times cannot be added to. Train anew.")
    outputs, before = training._dataparser_outputs, _capture_of(training, held_out, factor)
    places = {each.path: _found_again(each.path, changes) for each in before.photographs}
    known = [_moved(each, path, data) for each in before.photographs if (path := places[each.path])]
    try:
        capture = _with_new_photographs(replace(before, photographs=known), before, data, options, changes)
    except UserError:
        if changes.is_exact or changes.changed or not places.keys() <= changes.places.keys():
            raise
        return None  # What seemed to be new had been left out of the run too.

    masked = {places[each.path]: each.mask is not None for each in before.photographs}
    new = [each for each in capture.photographs if each.path not in masked]
    remasked = [each for each in capture.photographs if masked.get(each.path, bool(each.mask)) != bool(each.mask)]
    lost = [path.name for path, place in places.items() if place is None]
    if not (new or remasked or lost or changes.changed):
        return None
    sides = _sides(capture, new, before, holds_out=options.eval_mode != "all")
    splits = {name: _in_frame_of(outputs, capture, sides[name], factor) for name in sides}
    first_views = {places[path]: index for index, path in reversed(list(enumerate(outputs.image_filenames)))}
    paths = splits["train"].image_filenames  # A panorama gives several views.
    starts = {path: index for index, path in reversed(list(enumerate(paths)))}
    views = [first_views[path] + i - starts[path] if path in first_views else -1 for i, path in enumerate(paths)]
    notes = note("New or changed photographs", [each.name for each in new]) + note("No longer there", lost)
    return Extension(splits, views, len(training), capture.notes + notes, time.perf_counter() - started)


def _capture_of(training: PinholeDataset, held_out: PinholeDataset, downscale_factor: int | None) -> Capture:
    """A run's views as photographs again, in the run's coordinates."""
    photographs: dict[Path, Photograph] = {}
    for side, dataset in ("train", training), ("test", held_out):
        metadata, tracks = dataset.metadata, dataset.metadata.get("tracks")
        dataset.image_filenames[:] = with_frames_restored(dataset.image_filenames, metadata)
        videos = metadata.get("videos") or [metadata.get("video", {}).get("path")] * len(dataset)
        poses = dataset._dataparser_outputs.cameras.camera_to_worlds.double().numpy() @ OPENCV_TO_OPENGL
        for view, (path, source) in enumerate(zip(dataset.image_filenames, dataset.sources, strict=True)):
            pose, turn = np.vstack([poses[view], (0, 0, 0, 1)]), source.pinhole.rotation
            pose[:3, :3] = pose[:3, :3] @ turn.T
            first = Photograph(
                path.as_posix(),
                path,
                source.lens,
                pose,
                source.upright,
                reduced_by=max(1, (downscale_factor or 1) // source.reduction),
                mask=Path(source.mask) if source.mask else None,
                mask_turns=source.mask_turns,
                video=Path(videos[view]) if videos[view] else None,
            )
            photograph = photographs.get(path, first)
            photographs[path] = replace(photograph, splits=photograph.splits | {side})
            if tracks is not None and side == "train":
                seen = tracks.views == view
                rays = np.column_stack([tracks.points[seen].numpy(), np.ones(int(seen.sum()))]) @ turn.T
                photographs[path] = _also_seeing(photographs[path], tracks.point_ids[seen].numpy(), rays)
    capture = Capture(Path(), "run", list(photographs.values()))
    if "tracks" not in training.metadata:
        return capture
    points, colours = (training.metadata[name].numpy() for name in ("points3D_xyz", "points3D_rgb"))
    return replace(capture, points=points.astype(float), colours=colours)


def _also_seeing(photograph: Photograph, point_ids: np.ndarray, rays: np.ndarray) -> Photograph:
    all_ids = np.concatenate([photograph.point_ids, point_ids])
    return replace(photograph, point_ids=all_ids, rays=np.vstack([photograph.rays, rays]))


def _found_again(path: Path, changes: Changes) -> Path | None:
    """Where a photograph of the run now lies unchanged: in the new capture, or else where it was."""
    if path in changes.places:
        return changes.places[path]
    digest = changes.digests.get(path)
    return path if path.exists() and digest in (None, digest_of(path)) else None


def _moved(photograph: Photograph, path: Path, data: Path) -> Photograph:
    """Inside `data` it has the name and the mask that it would have in a new run."""
    mask = photograph.mask if photograph.mask and photograph.mask.exists() else None
    if not (data.is_dir() and path.is_relative_to(data)):
        return replace(photograph, path=path, mask=mask)
    turns = photograph.mask_turns
    if found := Finder().mask(path, data):
        mask, turns = found, turns if mask else mask_turns(found, read_header(path), not photograph.upright)
    return replace(photograph, name=path.relative_to(data).as_posix(), path=path, mask=mask, mask_turns=turns)


def _with_new_photographs(
    known: Capture, before: Capture, data: Path, options: CaptureParserConfig, changes: Changes
) -> Capture:
    """Takes the poses that `data` brings if they can be aligned with the run's, and finds the others."""

    def fixed(capture: Capture) -> list[Photograph]:
        return [replace(each, point_ids=each.point_ids[:0], rays=each.rays[:0]) for each in capture.photographs]

    found = open_capture(data, options.downscale_factor, options.lens, None, options.check_masks)
    aligned = _aligned(found, known.photographs, "path") or _aligned(found, before.photographs, "file name")
    if aligned is None:
        return _merged(known, read_folder(data if data.is_dir() else data.parent, options.lens, fixed(known)))
    capture = _merged(known, aligned)
    # Photographs that were put beside those of a COLMAP project are not in its model.
    used = {path for each in capture.photographs for path in (each.path, each.mask)}
    folders = {each.path.parent for each in capture.photographs}
    beside = [path for path in changes.added if path.parent in folders and path not in used]
    unposed = {path.name: path for path in beside if path.suffix.lower() in IMAGE_SUFFIXES}
    if unposed and changes.has_poses:
        capture = _merged(capture, posed(data, unposed, data, options.lens, fixed(capture)))
    return capture


def _aligned(capture: Capture, anchors: list[Photograph], by: str) -> Capture | None:
    """The capture in the coordinates of those `anchors` that it also has. None if too few of them agree."""

    def key(photograph: Photograph) -> object:
        return photograph.path if by == "path" else photograph.path.name

    targets = {key(each): each.camera_to_world for each in anchors}
    pairs = [(each.camera_to_world, targets[key(each)]) for each in capture.photographs if key(each) in targets]
    if len(pairs) < 3:
        return None
    theirs, ours = np.array(pairs).swapaxes(0, 1)
    turn = Rotation.from_matrix(ours[:, :3, :3] @ theirs[:, :3, :3].swapaxes(1, 2)).mean().as_matrix()
    source, target = theirs[:, :3, 3] @ turn.T, ours[:, :3, 3]
    spreads = [np.median(np.linalg.norm(each - each.mean(0), axis=1)) for each in (source, target)]
    scale = spreads[1] / spreads[0]
    shift = np.median(target - scale * source, axis=0)
    if not np.median(np.linalg.norm(scale * source + shift - target, axis=1)) < _ALIGNED_WITHIN * spreads[1]:
        return None

    def moved(photograph: Photograph) -> Photograph:
        pose = np.eye(4)
        pose[:3, :3], pose[:3, 3] = turn @ photograph.camera_to_world[:3, :3], scale * turn @ photograph.centre + shift
        return replace(photograph, camera_to_world=pose)

    points = scale * capture.points @ turn.T + shift
    return replace(capture, photographs=list(map(moved, capture.photographs)), points=points)


def _merged(first: Capture, second: Capture) -> Capture:
    """Both are in the same coordinates. A photograph that both have keeps its side, and takes the second's camera."""
    photographs = {each.path: each for each in first.photographs}
    for each in second.photographs:
        each = replace(each, point_ids=each.point_ids + len(first.points))
        if old := photographs.get(each.path):
            each = replace(each, splits=old.splits, video=each.video or old.video)
            each = _also_seeing(each, old.point_ids, old.rays)
        photographs[each.path] = each
    return replace(
        second,
        photographs=list(photographs.values()),
        points=np.vstack([first.points, second.points]),
        colours=np.vstack([first.colours, second.colours]),
        notes=first.notes + second.notes,
    )


def _sides(capture: Capture, new: list[Photograph], before: Capture, holds_out: bool) -> dict[str, list[Photograph]]:
    """The run's photographs keep their side, as do copies and edits of them. Others are split as in a new run."""
    new_paths = {each.path for each in new}
    unmarked = [each if each.path in new_paths else replace(each, splits=frozenset()) for each in capture.photographs]
    training, held_out = ({each.path for each in side} for side in split(replace(capture, photographs=unmarked)))
    if not new_paths & training:
        training, held_out = new_paths, set()
    earlier, superseded = KDTree([_pose_key(each) for each in before.photographs]), set()

    def sides_of(photograph: Photograph) -> frozenset[str]:
        if photograph.path not in new_paths:
            return photograph.splits
        distance, nearest = earlier.query(_pose_key(photograph))
        if distance < _SAME_POSE:
            twin = before.photographs[nearest]
            superseded.update([twin.path] if twin.path.name == photograph.path.name else [])
            return twin.splits
        return frozenset(["test" if photograph.path in held_out else "train"] if holds_out else ["train", "test"])

    sides = [(each, sides_of(each)) for each in capture.photographs]
    sides = [(each, its) for each, its in sides if each.path in new_paths or each.path not in superseded]
    return {side: [each for each, its in sides if side in its] for side in ("train", "test")}


def _pose_key(photograph: Photograph) -> np.ndarray:
    return np.concatenate([photograph.centre, photograph.camera_to_world[:3, 2]])


def _in_frame_of(
    earlier: DataparserOutputs, capture: Capture, photographs: list[Photograph], downscale_factor: int | None
) -> DataparserOutputs:
    """The capture is already in the run's coordinates, whose way back to the first capture's must be kept."""
    outputs = outputs_of(replace(capture, georeference=None), photographs, downscale_factor, (np.eye(4)[:3], 1.0))
    place = {"georeference": earlier.metadata["georeference"]} if "georeference" in earlier.metadata else {}
    outputs.dataparser_transform, outputs.dataparser_scale = earlier.dataparser_transform, earlier.dataparser_scale
    return replace(outputs, metadata=outputs.metadata | place, alpha_color=earlier.alpha_color)
