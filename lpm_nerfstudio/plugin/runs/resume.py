"""Continuing the run that `--load-dir` names. It keeps its settings, except where the user gives others."""

import json
import math
from copy import deepcopy
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from nerfstudio.data.dataparsers.base_dataparser import DataparserOutputs
from nerfstudio.engine.trainer import TrainerConfig

from lpm_nerfstudio.capture.scene import note
from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.plugin.compat import typed_flags
from lpm_nerfstudio.plugin.run_config import LpmTrainerConfig
from lpm_nerfstudio.plugin.runs.cameras import stored_parser
from lpm_nerfstudio.plugin.runs.checkpoints import (
    GAUSSIANS,
    Checkpoint,
    checkpoint_path,
    choose_step,
    read_checkpoint,
    saved_steps,
)
from lpm_nerfstudio.plugin.runs.files import CONFIG, FRAME, read_settings
from lpm_nerfstudio.plugin.runs.inventory import compare, digest_of
from lpm_nerfstudio.shell import command_line

if TYPE_CHECKING:
    from lpm_nerfstudio.plugin.runs.additions import Extension

_NOT_INHERITED = ("method_name", "output_dir", "timestamp", "start_paused", "load_dir", "load_step", "load_checkpoint")
_TRAINED_START = {"num_downscales": 0, "sh_degree_interval": 1}
_SHORTEST_EXTENSION, _STEPS_PER_NEW_VIEW = 0.15, 10
_MEANING_OF_GAUSSIANS = ("rasterize_mode", "background_color", "camera_optimizer", "use_bilateral_grid", "grid_shape")


@dataclass(frozen=True)
class Origin:
    """The earlier run."""

    folder: Path
    settings: LpmTrainerConfig | None
    """None if only the checkpoint was kept. Splatfacto's have only the fields that ours share with them."""
    file: Path | None
    """The checkpoint. None if it was stopped before its first."""
    is_latest: bool

    @cached_property
    def checkpoint(self) -> Checkpoint | None:
        return None if self.file is None else read_checkpoint(self.file)

    @property
    def is_splatfacto(self) -> bool:
        return self.checkpoint is not None and "format_version" not in self.checkpoint

    def require_steps_left(self, run_length: int) -> None:
        if self.checkpoint is not None and not self.is_splatfacto and self.checkpoint["step"] >= run_length:
            raise UserError(
                f"{self.folder} has done {self.checkpoint['step'] + 1:,} steps. --max-num-iterations is the length of "
                "the whole run: leave it out, or raise it to train longer."
            )

    def require_same_frame(self, outputs: DataparserOutputs) -> None:
        """The Gaussians are in the frame that their dataparser chose, and make no sense in another."""
        if not (self.folder / FRAME).exists():
            return
        frame = json.loads((self.folder / FRAME).read_text())
        theirs = torch.tensor(frame["transform"], dtype=torch.float64)
        same_scale = abs(outputs.dataparser_scale / frame["scale"] - 1) < 1e-3
        if not (same_scale and torch.allclose(outputs.dataparser_transform.double(), theirs, rtol=1e-4, atol=1e-3)):
            raise UserError(
                f"The cameras are not in the frame that {self.folder / FRAME} records, so the Gaussians would not "
                "line up with them. Give the capture that the run was trained on, and leave out dataparser options."
            )


def find_origin(given: Path, config: TrainerConfig) -> Origin:
    """Takes a run's folder, its config, its folder of checkpoints or one checkpoint."""
    path = given.expanduser().absolute()
    run = next((place for place in (path, *path.parents[:2]) if (place / CONFIG).is_file()), None)
    if run is None:
        return Origin(path.parent, None, _checkpoint_at(path, config.load_step), is_latest=False)
    settings = cast(LpmTrainerConfig, read_settings(run / CONFIG))
    models = run / settings.relative_model_dir
    path, steps = models if path in (run, run / CONFIG) else path, saved_steps(models)
    if path == models and not steps and config.load_step is None and settings.method_name == config.method_name:
        return Origin(run, settings, None, is_latest=True)
    file = _checkpoint_at(path, config.load_step)
    return Origin(run, settings, file, bool(steps) and file == checkpoint_path(models, steps[-1]))


def _checkpoint_at(path: Path, step: int | None) -> Path:
    return path if path.is_file() else checkpoint_path(path, choose_step(path, step))


def inherit_settings(config: LpmTrainerConfig, origin: Origin) -> None:
    defaults = config.method_defaults()
    earlier = _repair_settings(origin, defaults) if origin.is_splatfacto else origin.settings
    if earlier is None:
        return
    if earlier.method_name != config.method_name:
        raise UserError(
            f"{origin.folder} is a run of {earlier.method_name}. Resume it with ns-train {earlier.method_name}."
        )
    merged = _merged(config, defaults, earlier, typed_flags())
    if earlier.max_num_iterations is not None and (merged.max_minutes or _fitted_to(merged) != _fitted_to(earlier)):
        unfitted = _unfitted(earlier, defaults)
        # A new limit of either kind replaces both of the earlier run's.
        if (merged.max_num_iterations, merged.max_minutes) != (earlier.max_num_iterations, earlier.max_minutes):
            unfitted.max_num_iterations = defaults.max_num_iterations
            unfitted.max_minutes = unfitted.longest_run = None
        merged = _merged(config, defaults, unfitted, typed_flags())
    # This may be another machine.
    devices = merged if config.machine.device_type == earlier.machine.device_type else config
    merged.machine = replace(config.machine, seed=merged.machine.seed, num_devices=devices.machine.num_devices)
    for field in fields(config):
        if field.name not in _NOT_INHERITED:
            setattr(config, field.name, getattr(merged, field.name))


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
    added = changes.added if changes.is_exact or is_given else []
    if not (changes.changed or added):
        return
    if not is_given:
        names = note("Changed", [p.name for p in changes.changed]) + note("Added", [p.name for p in added])
        command = command_line(["ns-train", config.method_name, "--load-dir", origin.folder, "--data", data])
        raise UserError(
            "\n".join([f"{data} is not as it was when {origin.folder} was trained.", *names])
            + f"\nPut it back as it was to resume. To train on with it as it is, in a new run: {command}"
        )
    from lpm_nerfstudio.plugin.runs.additions import extend

    if (extension := extend(parser, data, changes)) is not None:
        if not origin.is_splatfacto:
            _plan_extension(config, earlier, origin.checkpoint["step"], extension)
        config.pipeline.datamanager.extension = extension


def _plan_extension(config: LpmTrainerConfig, earlier: LpmTrainerConfig, step: int, extension: "Extension") -> None:
    """A short run of its own, at full resolution, in proportion to what is new."""
    typed, new_views = typed_flags(), extension.earlier_views.count(-1)
    has_limit = bool(typed & {"max_num_iterations", "max_minutes"}) or config.max_num_iterations != earlier.length
    if config.max_num_iterations is not None:
        unfitted = _unfitted(config, config.method_defaults())
        config.pipeline, config.optimizers = unfitted.pipeline, unfitted.optimizers
    if not has_limit:
        share = max(_SHORTEST_EXTENSION, new_views / len(extension.earlier_views))
        steps = round(share * earlier.length), _STEPS_PER_NEW_VIEW * new_views, earlier.length - step
        config.max_num_iterations, config.max_minutes = max(*steps, 10), None
    for name, value in _TRAINED_START.items():
        if f"pipeline.model.{name}" not in typed:
            setattr(config.pipeline.model, name, value)
    if "tracks" not in extension.splits["train"].metadata and config.pipeline.datamanager.matching.matcher == "tracks":
        config.pipeline.datamanager.matching.matcher = "auto"


def continues_in_place(config: LpmTrainerConfig, origin: Origin) -> bool:
    """Whether this is the same run going on, and not a branch that must leave the earlier checkpoints alone."""
    earlier = origin.settings
    if origin.is_splatfacto or earlier is None or not origin.is_latest or config.pipeline.datamanager.extension:
        return False
    return what_is_trained(config) == what_is_trained(earlier) and not _names_another_folder(
        config, earlier, origin.folder
    )


def what_is_trained(config: LpmTrainerConfig) -> tuple:
    datamanager = config.pipeline.datamanager
    anywhere = replace(datamanager, data=None, dataparser=replace(datamanager.dataparser, data=Path()))
    return config.max_num_iterations, config.optimizers, config.pipeline.model, anywhere


def _names_another_folder(config: LpmTrainerConfig, earlier: LpmTrainerConfig, folder: Path) -> bool:
    timestamp = earlier.timestamp if config.has_automatic_timestamp else config.timestamp
    if (config.experiment_name, timestamp) != (earlier.experiment_name, earlier.timestamp):
        return True
    names_output = config.output_dir != TrainerConfig.output_dir or "output_dir" in typed_flags()
    return names_output and not folder.resolve().is_relative_to(config.output_dir.resolve())


def _merged(given: Any, default: Any, fallback: Any, typed: frozenset[str], flag: str = "") -> Any:
    """`given` wherever it was typed or is not the default, and `fallback` elsewhere."""
    if is_dataclass(type(given)) and type(given) is type(fallback):
        default = default if type(default) is type(given) else type(given)()
        names = [field.name for field in fields(given)]
        return replace(given, **_merged_parts(names, vars(given), vars(default), vars(fallback), typed, flag))
    if isinstance(given, dict) and isinstance(fallback, dict) and given.keys() == default.keys():
        return _merged_parts(list(given), given, default, given | fallback, typed, flag)
    return given if given != default or flag in typed else fallback


def _merged_parts(names: list[str], given: dict, default: dict, fallback: dict, typed: frozenset, flag: str) -> dict:
    prefix = f"{flag}." if flag and not flag.endswith("dataparser") else ""  # A dataparser is a subcommand.
    return {name: _merged(given[name], default[name], fallback[name], typed, prefix + name) for name in names}


def _fitted_to(config: LpmTrainerConfig) -> tuple[int | None, str]:
    return config.max_num_iterations, config.pipeline.model.strategy


def _unfitted(earlier: LpmTrainerConfig, defaults: LpmTrainerConfig) -> LpmTrainerConfig:
    """The earlier settings without those that were derived from the run's length and its growth rule."""
    unset = deepcopy(defaults)
    unset.machine, unset.pipeline.model.strategy = earlier.machine, earlier.pipeline.model.strategy
    unset.max_num_iterations = earlier.max_num_iterations
    fitted = deepcopy(unset)
    fitted.fit_schedules(earlier.length)
    return _merged(earlier, fitted, unset, frozenset())


def _repair_settings(origin: Origin, defaults: LpmTrainerConfig) -> LpmTrainerConfig:
    """Our defaults, with Splatfacto's cameras. Its Gaussians are trained, so they start at full resolution."""
    assert origin.checkpoint is not None
    settings, theirs = deepcopy(defaults), origin.settings
    model, datamanager = settings.pipeline.model, settings.pipeline.datamanager
    model.sh_degree = math.isqrt(origin.checkpoint["pipeline"][f"{GAUSSIANS}features_rest"].shape[1] + 1) - 1
    vars(model).update(_TRAINED_START)
    if theirs is not None:
        settings.experiment_name = theirs.experiment_name
        for name in "data", "dataparser", "camera_res_scale_factor":
            setattr(datamanager, name, getattr(theirs.pipeline.datamanager, name))
        for name in _MEANING_OF_GAUSSIANS:
            setattr(model, name, getattr(theirs.pipeline.model, name))
        if defaults.pipeline.model.rasterize_mode == "antialiased":  # The host draws in no other way.
            model.rasterize_mode = "antialiased"
    return settings
