"""Opens the settings that earlier releases stored in a run's `config.yml`."""

from dataclasses import MISSING, fields, is_dataclass
from typing import TYPE_CHECKING, Any

import yaml

from lpm_nerfstudio.hosts.config import SpacetimeConfig
from lpm_nerfstudio.plugin.model_config import LpmModelConfig
from lpm_nerfstudio.schedule import scaled

if TYPE_CHECKING:
    from lpm_nerfstudio.plugin.run_config import LpmTrainerConfig

SETTINGS_VERSION = 2
"""Settings that name no version are of format 1."""


def migrate(config: "LpmTrainerConfig") -> None:
    """Brings settings that have just been read up to date."""
    version = vars(config).get("settings_version", 1)
    _add_newer_fields(config)  # which also sets the version
    if version == 1:
        model = config.pipeline.model
        for flag in model.flags_without_effect():  # Format 1 stored every rule's settings, and ignored most.
            setattr(model, flag, None)
        if model.strategy != "default":
            model.reset_alpha_every = model.cull_scale_thresh = model.cull_screen_size = None
        model.n_split_samples = 2


def has_former_resolution_schedule(config: "LpmTrainerConfig") -> bool:
    """Before subsampling, `sampled` stayed a sixth of the run at each resolution. That was no choice of the user's."""
    model = config.pipeline.model
    is_sixth = model.resolution_schedule == scaled(5_000, config.length)
    return model.strategy == "sampled" and not model.stop_subsampling_at and is_sixth


def _add_newer_fields(config: object) -> None:
    """They take their classes' defaults, so a new feature must be off by default in its class."""
    if is_dataclass(config) and not isinstance(config, type):
        for each in fields(config):
            if each.name not in vars(config):
                vars(config)[each.name] = each.default if each.default_factory is MISSING else each.default_factory()
        config = vars(config)
    for part in config.values() if isinstance(config, dict) else ():
        _add_newer_fields(part)


def _format_1_spacetime(loader: Any, node: yaml.MappingNode) -> LpmModelConfig:
    """SpaceTimeGS had a model class of its own. It is now a host."""
    model = LpmModelConfig.__new__(LpmModelConfig)
    vars(model).update(loader.construct_mapping(node, deep=True), host=SpacetimeConfig())
    return model


# Nerfstudio reads `config.yml` with this loader, after it has imported our entry points.
yaml.Loader.add_constructor(
    "tag:yaml.org,2002:python/object:lpm_nerfstudio.plugin.spacetime.config.SpacetimeModelConfig", _format_1_spacetime
)
