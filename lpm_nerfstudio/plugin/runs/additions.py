"""`--load-dir RUN --data MORE`: notices how a capture differs from the run's, and plans a branch that takes it in."""

import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from nerfstudio.data.dataparsers.base_dataparser import DataParser, DataparserOutputs

from lpm_nerfstudio.capture.additions import split_as_before, with_additions
from lpm_nerfstudio.capture.files import Finder, is_media
from lpm_nerfstudio.capture.images import read_header
from lpm_nerfstudio.capture.masks import mask_turns
from lpm_nerfstudio.capture.scene import OPENCV_TO_OPENGL, Capture, Photograph, note
from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.plugin.capture_outputs import outputs_of
from lpm_nerfstudio.plugin.compat import typed_flags
from lpm_nerfstudio.plugin.dataparser import CaptureParserConfig
from lpm_nerfstudio.plugin.dataset import PinholeDataset, videos_of, with_frames_restored
from lpm_nerfstudio.plugin.run_config import LpmTrainerConfig
from lpm_nerfstudio.plugin.runs.cameras import stored_parser
from lpm_nerfstudio.plugin.runs.inventory import Changes, compare, digest_of
from lpm_nerfstudio.plugin.runs.origin import Origin
from lpm_nerfstudio.plugin.runs.resume import TRAINED_START, without_derived
from lpm_nerfstudio.shell import command_line

_SHORTEST_EXTENSION, _STEPS_PER_NEW_VIEW = 0.27, 10


@dataclass(frozen=True)
class Extension:
    """An earlier run's views, with what has been added to its capture or changed in it."""

    splits: dict[str, DataparserOutputs]
    earlier_views: list[int]
    """For each training view, its index in the earlier run, or -1 if it is new or changed."""
    earlier_count: int
    notes: tuple[str, ...]
    seconds: float


def follow_capture(config: LpmTrainerConfig, origin: Origin, is_given: bool) -> None:
    """If the capture differs from the earlier run's, plans a branch that takes it in. That needs `--data`."""
    datamanager, earlier = config.pipeline.datamanager, origin.settings
    data = datamanager.dataparser.data
    if earlier is None or origin.checkpoint is None or not data.exists():
        return
    old = earlier.pipeline.datamanager.data or earlier.pipeline.datamanager.dataparser.data
    as_it_was = replace(datamanager.dataparser, data=old)
    if (parser := stored_parser(origin.folder, as_it_was)) is not None:
        changes = parser.changes_in(data)
    elif old.exists() and not old.samefile(data):
        parser = as_it_was.setup()
        paths = [path for split in ("train", "test") for path in parser.get_dataparser_outputs(split).image_filenames]
        changes = compare({path: digest_of(path) for path in paths}, {path: path for path in paths}, data, [])
        changes = replace(changes, is_exact=False)
    else:  # The capture is about to be read anew.
        return
    added = [path for path in changes.added if changes.is_exact or (is_given and is_media(path))]
    if not (changes.changed or added):
        return
    if not is_given:
        names = note("Changed", [p.name for p in changes.changed]) + note("Added", [p.name for p in added])
        command = command_line(["ns-train", config.method_name, "--load-dir", origin.folder, "--data", data])
        raise UserError(
            "\n".join([f"{data} is not as it was when {origin.folder} was trained.", *names])
            + f"\nPut it back as it was to resume. To train on with it as it is, in a new run: {command}"
        )
    if (extension := _extend(parser, data, changes)) is not None:
        if not origin.is_splatfacto:
            _plan_extension(config, earlier, origin.checkpoint["step"], extension)
        config.pipeline.datamanager.extension = extension


def _plan_extension(config: LpmTrainerConfig, earlier: LpmTrainerConfig, step: int, extension: Extension) -> None:
    """A short run of its own, at full resolution, in proportion to what is new."""
    typed, new_views = typed_flags(), extension.earlier_views.count(-1)
    has_limit = bool(typed & {"max_num_iterations", "max_minutes"}) or config.max_num_iterations != earlier.length
    if config.max_num_iterations is not None:
        unfitted = without_derived(config, config.method_defaults())
        config.pipeline, config.optimizers = unfitted.pipeline, unfitted.optimizers
    if not has_limit:
        share = max(_SHORTEST_EXTENSION, new_views / len(extension.earlier_views))
        steps = round(share * earlier.length), _STEPS_PER_NEW_VIEW * new_views, earlier.length - step
        config.max_num_iterations, config.max_minutes = max(*steps, 10), None
    for name, value in TRAINED_START.items():
        if f"pipeline.model.{name}" not in typed:
            setattr(config.pipeline.model, name, value)
    if "tracks" not in extension.splits["train"].metadata and config.pipeline.datamanager.matching.matcher == "tracks":
        config.pipeline.datamanager.matching.matcher = "auto"


def _extend(earlier: DataParser, data: Path, changes: Changes) -> Extension | None:
    """None if `data` holds nothing that the run has not had."""
    started, config = time.perf_counter(), earlier.config
    options = config if isinstance(config, CaptureParserConfig) else CaptureParserConfig()
    factor = getattr(config, "downscale_factor", None)
    training, held_out = (PinholeDataset(earlier.get_dataparser_outputs(name)) for name in ("train", "test"))
    # Without a list of the run's files, all that it left out seems to be new.
    seems_unchanged = not (changes.is_exact or changes.changed)
    if training.cameras.times is not None:
        if seems_unchanged:
            return None
        raise UserError(f"{data} is not the run's capture, and a capture with times cannot be added to. Train anew.")
    outputs, before = training._dataparser_outputs, _capture_of(training, held_out, factor)
    places = {each.path: _found_again(each.path, changes) for each in before.photographs}
    known = replace(before, photographs=[_moved(p, path, data) for p in before.photographs if (path := places[p.path])])
    has_all_earlier = places.keys() <= changes.places.keys()
    try:
        capture = with_additions(known, before, data, changes.added, factor, options.lens, options.check_masks)
    except UserError:
        if seems_unchanged and has_all_earlier:
            return None
        raise

    masked = {places[each.path]: each.mask is not None for each in before.photographs}
    new = {each.path: each.name for each in capture.photographs if each.path not in masked}
    remasked = [each for each in capture.photographs if masked.get(each.path, bool(each.mask)) != bool(each.mask)]
    lost = [path.name for path, place in places.items() if place is None]
    if not (new or remasked or lost or changes.changed):
        if not has_all_earlier and capture.notes:
            raise UserError("\n".join([f"Nothing in {data} could be added to the run.", *capture.notes]))
        print(*capture.notes, f"{data} adds nothing to the run.", sep="\n")
        return None
    sides = split_as_before(capture, new, before, holds_out=options.eval_mode != "all")
    splits = {
        name: _in_frame_of(outputs, capture, side, factor) for name, side in zip(("train", "test"), sides, strict=True)
    }
    first_views = {places[path]: index for index, path in reversed(list(enumerate(outputs.image_filenames)))}
    paths = splits["train"].image_filenames  # A panorama gives several views.
    starts = {path: index for index, path in reversed(list(enumerate(paths)))}
    views = [first_views[path] + i - starts[path] if path in first_views else -1 for i, path in enumerate(paths)]
    notes = note("New or changed photographs", list(new.values())) + note("No longer there", lost)
    return Extension(splits, views, len(training), capture.notes + notes, time.perf_counter() - started)


def _capture_of(training: PinholeDataset, held_out: PinholeDataset, downscale_factor: int | None) -> Capture:
    """A run's views as photographs again, in the run's coordinates."""
    photographs: dict[Path, Photograph] = {}
    for side, dataset in ("train", training), ("test", held_out):
        metadata, cameras = dataset.metadata, dataset._dataparser_outputs.cameras
        tracks = metadata.get("tracks") if side == "train" else None
        sightings = [] if tracks is None else tracks.rows_by_view(len(dataset))
        dataset.image_filenames[:] = with_frames_restored(dataset.image_filenames, metadata)
        videos = videos_of(metadata, len(dataset))
        poses = cameras.camera_to_worlds.double().numpy() @ OPENCV_TO_OPENGL
        for view, (path, source) in enumerate(zip(dataset.image_filenames, dataset.sources, strict=True)):
            pose, turn = np.vstack([poses[view], (0, 0, 0, 1)]), source.pinhole.rotation
            pose[:3, :3] = pose[:3, :3] @ turn.T
            first = Photograph(
                path.as_posix(),
                path,
                source.lens_with(float(cameras.fx[view]), float(cameras.fy[view])),  # as the run adjusted them
                pose,
                source.upright,
                reduced_by=max(1, (downscale_factor or 1) // source.reduction),
                mask=Path(source.mask) if source.mask else None,
                mask_turns=source.mask_turns,
                video=Path(video) if (video := videos[view]) else None,
            )
            photograph = photographs.get(path, first)
            photographs[path] = replace(photograph, splits=photograph.splits | {side})
            if tracks is not None:
                seen = sightings[view]
                rays = np.column_stack([tracks.points[seen].numpy(), np.ones(len(seen))]) @ turn.T
                photographs[path] = photographs[path].also_seeing(tracks.point_ids[seen].numpy(), rays)
    capture = Capture(Path(), "run", list(photographs.values()))
    if "tracks" not in training.metadata:
        return capture
    points, colours = (training.metadata[name].numpy() for name in ("points3D_xyz", "points3D_rgb"))
    return replace(capture, points=points.astype(float), colours=colours)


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


def _in_frame_of(
    earlier: DataparserOutputs, capture: Capture, photographs: list[Photograph], downscale_factor: int | None
) -> DataparserOutputs:
    """The capture is already in the run's coordinates, whose way back to the first capture's must be kept."""
    outputs = outputs_of(replace(capture, georeference=None), photographs, downscale_factor, (np.eye(4)[:3], 1.0))
    place = {"georeference": earlier.metadata["georeference"]} if "georeference" in earlier.metadata else {}
    outputs.dataparser_transform, outputs.dataparser_scale = earlier.dataparser_transform, earlier.dataparser_scale
    return replace(outputs, metadata=outputs.metadata | place, alpha_color=earlier.alpha_color)
