"""The settings of a run that continues another. It keeps the earlier ones, except where the user gives others."""

import math
from copy import deepcopy
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import TypeVar, cast

from nerfstudio.engine.trainer import TrainerConfig

from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.plugin.compat import typed_flags
from lpm_nerfstudio.plugin.migration import has_former_resolution_schedule
from lpm_nerfstudio.plugin.run_config import LpmTrainerConfig
from lpm_nerfstudio.plugin.runs.checkpoints import (
    GAUSSIANS,
)
from lpm_nerfstudio.plugin.runs.origin import Origin

Part = TypeVar("Part")
_NOT_INHERITED = ("method_name", "output_dir", "timestamp", "start_paused", "load_dir", "load_step", "load_checkpoint")
TRAINED_START = {"num_downscales": 0, "sh_degree_interval": 1}
_MEANING_OF_GAUSSIANS = ("rasterize_mode", "background_color", "camera_optimizer", "use_bilateral_grid", "grid_shape")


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
        unfitted = without_derived(earlier, defaults)
        # A new limit of either kind replaces both of the earlier run's.
        if (merged.max_num_iterations, merged.max_minutes) != (earlier.max_num_iterations, earlier.max_minutes):
            unfitted.max_num_iterations = defaults.max_num_iterations
            unfitted.max_minutes = unfitted.longest_run = None
            unfitted.longest_run_follows_capture = False
        merged = _merged(config, defaults, unfitted, typed_flags())
    # This may be another machine.
    devices = merged if config.machine.device_type == earlier.machine.device_type else config
    merged.machine = replace(config.machine, seed=merged.machine.seed, num_devices=devices.machine.num_devices)
    for field in fields(config):
        if field.name not in _NOT_INHERITED:
            setattr(config, field.name, getattr(merged, field.name))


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


def _merged(given: Part, default: Part, fallback: Part, typed: frozenset[str], flag: str = "") -> Part:
    """`given` wherever it was typed or is not the default, and `fallback` elsewhere."""
    if is_dataclass(given) and not isinstance(given, type) and type(given) is type(fallback):
        default = default if type(default) is type(given) else type(given)()
        names = [field.name for field in fields(given)]
        return replace(given, **_merged_parts(names, vars(given), vars(default), vars(fallback), typed, flag))
    if (
        isinstance(given, dict)
        and isinstance(default, dict)
        and isinstance(fallback, dict)
        and given.keys() == default.keys()
    ):
        return cast(Part, _merged_parts(list(given), given, default, given | fallback, typed, flag))
    return given if given != default or flag in typed else fallback


def _merged_parts(names: list[str], given: dict, default: dict, fallback: dict, typed: frozenset, flag: str) -> dict:
    prefix = f"{flag}." if flag and not flag.endswith("dataparser") else ""  # A dataparser is a subcommand.
    return {name: _merged(given[name], default[name], fallback[name], typed, prefix + name) for name in names}


def _fitted_to(config: LpmTrainerConfig) -> tuple[int | None, str]:
    return config.max_num_iterations, config.pipeline.model.strategy


def without_derived(earlier: LpmTrainerConfig, defaults: LpmTrainerConfig) -> LpmTrainerConfig:
    """The earlier settings without those that were derived from the run's length and its growth rule."""
    unset = deepcopy(defaults)
    unset.machine, unset.pipeline.model.strategy = earlier.machine, earlier.pipeline.model.strategy
    unset.max_num_iterations = earlier.max_num_iterations
    fitted = deepcopy(unset)
    fitted.fit_schedules(earlier.length)
    if has_former_resolution_schedule(earlier):
        fitted.pipeline.model.resolution_schedule = earlier.pipeline.model.resolution_schedule
    return _merged(earlier, fitted, unset, frozenset())


def _repair_settings(origin: Origin, defaults: LpmTrainerConfig) -> LpmTrainerConfig:
    """Our defaults, with Splatfacto's cameras. Its Gaussians are trained, so they start at full resolution."""
    assert origin.checkpoint is not None
    settings, theirs = deepcopy(defaults), origin.settings
    model, datamanager = settings.pipeline.model, settings.pipeline.datamanager
    model.sh_degree = math.isqrt(origin.checkpoint["pipeline"][f"{GAUSSIANS}features_rest"].shape[1] + 1) - 1
    vars(model).update(TRAINED_START)
    if theirs is not None:
        settings.experiment_name = theirs.experiment_name
        for name in "data", "dataparser", "camera_res_scale_factor":
            setattr(datamanager, name, getattr(theirs.pipeline.datamanager, name))
        for name in _MEANING_OF_GAUSSIANS:
            setattr(model, name, getattr(theirs.pipeline.model, name))
        if defaults.pipeline.model.rasterize_mode == "antialiased":  # The host draws in no other way.
            model.rasterize_mode = "antialiased"
    return settings
