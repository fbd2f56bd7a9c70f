"""The flags of `ns-train`: their ranges, the combinations that are refused, and their help."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal, cast, get_args, get_origin, get_type_hints

import torch
from nerfstudio.plugins.types import MethodSpecification

from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.plugin import compat
from lpm_nerfstudio.plugin.model_config import DecayConfig

if TYPE_CHECKING:
    from lpm_nerfstudio.plugin.run_config import LpmMachineConfig, LpmTrainerConfig


@dataclass(frozen=True)
class Range:
    low: float = 0
    high: float = math.inf
    above: bool = False
    """Whether `low` itself is excluded."""
    below: bool = False

    def __contains__(self, value: float) -> bool:
        is_excluded = (self.above and value == self.low) or (self.below and value == self.high)
        return self.low <= value <= self.high and value != math.inf and not is_excluded

    def __str__(self) -> str:
        lower = f"above {self.low}" if self.above else f"{self.low} or more"
        return lower if self.high == math.inf else f"{lower} and {'below' if self.below else 'at most'} {self.high}"


_RANGES = {
    Range(1): "max_num_iterations steps_per_log max_buffer_size num_machines refine_every relocate_every "
    "resolution_schedule sh_degree_interval reset_alpha_every max_gauss_ratio views_per_round reset_views "
    "neighbours fps_reset_every downscale_factor max_instants max_steps eval_interval",
    Range(1, 256): "num_devices grid_shape",
    Range(10): "max_gs_num",
    Range(10, 10**8): "num_random",
    Range(0, 10**6, above=True): "max_minutes",
    Range(0, 4, above=True): "camera_res_scale_factor",
    Range(above=True): "camera_frustum_scale random_scale max_angular_size "
    "cull_scale_thresh cull_screen_size eps max_norm lr_final decay scale_factor scene_scale",
    Range(0, 1): "ssim_lambda most_densified redundant_share",
    Range(0, 1, above=True): "train_split_fraction",
    Range(0, 1, below=True): "patch_share max_dropout beta1 beta2",
    Range(0, 1, above=True, below=True): "error_quantile reset_opacity",
    Range(0, 0.5, below=True): "cull_alpha_thresh",  # An opacity reset leaves twice this.
    Range(0, 0.01): "least_weight",  # Well below the opacity that LPM's reset leaves, so that Gaussians can recover.
    Range(0, 4): "sh_degree num_downscales",
    Range(0, 100): "jpeg_quality free_space_resets",
    Range(0, 65535): "websocket_port websocket_port_default",
    Range(0, 2**32 - 1): "seed train_cameras_sampling_seed",
    Range(-1): "max_num_display_images",
}
RANGES = {name: allowed for allowed, names in _RANGES.items() for name in names.split()}
"""By the last part of a flag's name. Any other number must be finite and not negative."""

_RATES = ("lr", "lr_final", "noise_lr")
_WITHOUT_EFFECT = re.compile(
    r"_target|settings_version|longest_run\w*|method_name|prompt|load_scheduler|mixed_precision|use_grad_scaler|"
    r"gradient_accumulation|num_rays_per_chunk|relative_log_filename|_on_gpu|eval_num_|eval_image_indices|"
    r"cache_images_type|max_thread_workers|collider|loss_coefficients|n_split_samples|camera_optimizer\.(optimizer|scheduler)|"
    r"dataloader_num_workers|prefetch_factor|cache_compressed_images|mcmc_(opacity|scale)_reg"
)
"""Nerfstudio's flags for other models. They are accepted, so that its commands can be pasted, but not listed."""

_HELP = """\
{description}

Examples:
  ns-train {method} --data photos/              (or a video, a COLMAP project, a transforms.json)
  ns-train {method} --data photos/ --max-minutes 10 capture --downscale-factor 2
  ns-train {method} --load-dir RUN              (resumes a run)
  ns-train {method} --load-dir RUN --data more/ (adds photographs to it)

Common flags:
  --data PATH                           The capture. Nothing is written into it.
  --output-dir PATH                     Where runs go. Default: outputs.
  --max-num-iterations N                The length of the run. Default: {length}.
  --max-minutes N                       Fits the run into that time.
  --load-dir RUN                        Resumes a run, or goes on from one of Splatfacto.
  --vis viewer|tensorboard|wandb        Default: viewer, at http://127.0.0.1:7007.
  --machine.num-devices N               Trains on several GPUs.
  --machine.seed N                      Default: 42.
  --pipeline.model.max-gs-num N         The most Gaussians there may be.
  --pipeline.model.strategy NAME        The growth rule: sampled, default (Splatfacto's) or mcmc.
  --pipeline.model.lpm.enabled False    Trains without LPM, and matches nothing.

Last on the line, after the word capture:
  --downscale-factor N                  Shrinks the images. Default: to at most 1600 pixels.
  --eval-mode all                       Trains on every image. Default: every eighth is held out.

Every flag: ns-train {method} --help-all"""


@dataclass(frozen=True)
class Setting:
    """One value in a tree of configs."""

    path: str
    owner: object
    """The config or dictionary that holds it."""

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def value(self) -> object:
        return self.owner[self.name] if isinstance(self.owner, dict) else getattr(self.owner, self.name)

    @property
    def flag(self) -> str:
        """A dataparser is a subcommand, whose flags have no prefix."""
        return "--" + self.path.rpartition("dataparser.")[2].replace("_", "-")

    @property
    def has_effect(self) -> bool:
        return not _WITHOUT_EFFECT.search(self.path)


def settings_in(config: object, prefix: str = "") -> Iterator[Setting]:
    for name in config if isinstance(config, dict) else (each.name for each in fields(config)):  # type: ignore[arg-type]
        setting = Setting(prefix + name, config)
        if isinstance(setting.value, dict) or is_dataclass(type(setting.value)):
            yield from settings_in(setting.value, f"{setting.path}.")
        else:
            yield setting


def check_flags(config: LpmTrainerConfig) -> None:
    """Refuses, before anything is read or written, the settings that a run cannot honour."""
    for setting in settings_in(config):
        is_foreign = ".dataparser." in setting.path and not type(setting.owner).__module__.startswith("lpm_")
        if setting.has_effect and (setting.name in RANGES or not is_foreign):
            allowed = RANGES.get(setting.name, Range())
            for number in setting.value if isinstance(setting.value, tuple) else [setting.value]:
                if isinstance(number, int | float) and not isinstance(number, bool) and number not in allowed:
                    raise UserError(f"{setting.flag} is {number}. It must be a finite number, {allowed}.")
    for is_refused, message in *_refusals(config), *_refusals_of_machine(config.machine):
        if is_refused:
            raise UserError(message)


def _refusals(config: LpmTrainerConfig) -> Iterator[tuple[bool, str]]:
    yield (
        config.mixed_precision or config.use_grad_scaler or bool(config.gradient_accumulation_steps),
        "Growth depends on each step's own unscaled gradients. Leave out --mixed-precision, --use-grad-scaler and "
        "gradient accumulation.",
    )
    yield config.is_viewer_legacy_enabled(), "The legacy viewer cannot draw Gaussians. Use --vis viewer."
    for name, group in config.optimizers.items():
        yield (
            isinstance(group["scheduler"], DecayConfig) and group["optimizer"].lr == 0,
            f"--optimizers.{name.replace('_', '-')}.optimizer.lr decays exponentially, so it must be above 0.",
        )


def _refusals_of_machine(machine: LpmMachineConfig) -> Iterator[tuple[bool, str]]:
    address = re.fullmatch(r"tcp://[^/]+:([0-9]+)", machine.dist_url)
    is_place = 0 < int(address[1]) <= 65535 if address else machine.dist_url.startswith("file:///")
    yield (
        machine.device_type == "cuda" and not torch.cuda.is_available(),
        "--machine.device-type is cuda, but torch finds no GPU. Run ns-lpm doctor to learn why, or leave the option "
        "out to train on the CPU.",
    )
    yield (
        machine.device_type == "cuda" and machine.num_devices > max(1, torch.cuda.device_count()),
        f"--machine.num-devices is {machine.num_devices}, but torch finds {torch.cuda.device_count()} on this "
        "machine. Ask for no more GPUs than that, or check CUDA_VISIBLE_DEVICES.",
    )
    yield (
        machine.machine_rank >= machine.num_machines,
        f"--machine.machine-rank is {machine.machine_rank}. Number the machines from 0, and give how many there are "
        "as --machine.num-machines.",
    )
    yield (
        machine.num_machines > 1 and not is_place,
        f"Several machines cannot meet at {machine.dist_url}. Give each --machine.dist-url tcp://HOST:PORT, with a "
        "free port of the machine whose --machine.machine-rank is 0.",
    )


def raised_rates(config: LpmTrainerConfig) -> list[str]:
    """The flags of the learning rates that are above the method's own."""
    usual, given = (
        {each.flag: each.value for each in settings_in(tree) if each.name in _RATES and isinstance(each.value, float)}
        for tree in (config.method_defaults(), config)
    )
    return [flag for flag, rate in given.items() if usual.get(flag) and rate > usual[flag]]


def with_help(method: MethodSpecification) -> MethodSpecification:
    """Gives a method a short `--help` and a `--help-all`, in place of nerfstudio's listing of every field."""
    answers = dict.fromkeys(("-h", "--help"), partial(short_help, method)) | {"--help-all": partial(full_help, method)}
    compat.answer_help(str(method.config.method_name), answers)
    return method


def short_help(method: MethodSpecification) -> str:
    length = f"{steps:,}" if (steps := method.config.max_num_iterations) else "to suit the capture"
    return _HELP.format(description=method.description, method=method.config.method_name, length=length)


def full_help(method: MethodSpecification) -> str:
    config = cast("LpmTrainerConfig", method.config)
    unused = [f"pipeline.model.{name}" for name in config.pipeline.model.flags_without_effect()]
    listed = [each for each in settings_in(config) if each.has_effect and each.path not in unused]
    sections = {
        "Flags": [each for each in listed if not re.match(r"optimizers\.|.*\.dataparser\.", each.path)],
        f"Learning rates, as for means, of {', '.join(config.optimizers)}": [
            each for each in listed if each.path.startswith("optimizers.means.")
        ],
        "Last on the line, after the word capture": [each for each in listed if ".dataparser." in each.path],
    }
    texts = [f"{title}:\n" + "\n".join(map(_described, settings)) for title, settings in sections.items()]
    others = f"--pipeline.model.strategy can bring in: {', '.join(Setting(path, None).flag for path in unused)}."
    parsers = "Nerfstudio's dataparsers, such as colmap, can stand in place of capture. Each has its own --help."
    return "\n\n".join([short_help(method).rpartition("\n\n")[0], *texts, textwrap.fill(others, 100), parsers])


def _described(setting: Setting) -> str:
    owner, name = type(setting.owner), setting.name
    hint = get_type_hints(owner)[name]
    allowed = "|".join(get_args(hint)) if get_origin(hint) is Literal else RANGES.get(name, "")
    text = textwrap.fill(compat.field_help(owner, name), 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return f"  {setting.flag} (default {setting.value}{f'; {allowed}' if allowed else ''})\n{text}"
