"""The settings of the model and of its optimisers.

A run's `config.yml` names these classes, so they stay in this module. Every nerfstudio command imports it, so whatever
is slow to import waits until `setup`.
"""

from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Literal

import torch
from nerfstudio.engine.optimizers import AdamOptimizerConfig
from nerfstudio.engine.schedulers import ExponentialDecaySchedulerConfig, SchedulerConfig
from nerfstudio.models.splatfacto import SplatfactoModelConfig

import lpm_nerfstudio
from lpm_nerfstudio import schedule
from lpm_nerfstudio.density.config import LpmConfig
from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.hosts.config import HostConfig
from lpm_nerfstudio.photographs.config import PhotographsConfig

if TYPE_CHECKING:
    from lpm_nerfstudio.density.growth import GrowthRule
    from lpm_nerfstudio.plugin.cameras import Pinhole
    from lpm_nerfstudio.plugin.model import LpmModel

RuleName = Literal["default", "mcmc", "sampled"]
_RULES: dict[RuleName, str] = {"default": "ThresholdStrategy", "mcmc": "McmcStrategy", "sampled": "SampledStrategy"}
_RULE_SETTINGS = {
    "cull_alpha_thresh": "prune_opa",
    "cull_scale_thresh": "prune_scale3d",
    "cull_screen_size": "prune_scale2d",
    "densify_grad_thresh": "grow_grad2d",
    "densify_size_thresh": "grow_scale3d",
    "split_screen_size": "grow_scale2d",
    "stop_screen_size_at": "refine_scale2d_stop_iter",
    "warmup_length": "refine_start_iter",
    "stop_split_at": "refine_stop_iter",
    "reset_alpha_every": "refinements_per_reset",
    "use_absgrad": "absgrad",
    "max_gs_num": "max_gaussians",
} | {
    name: name
    for name in ("refine_every", "relocate_every", "growth_share", "noise_lr", "opacity_penalty", "scale_penalty")
}
"""Splatfacto's flags, and the growth rules' names for them, which are gsplat's."""
_SHORTEST_INTERVAL = 10


@dataclass
class LpmModelConfig(SplatfactoModelConfig):
    """Splatfacto with Localized Points Management."""

    host: HostConfig = field(default_factory=HostConfig)
    """How Gaussians become an image."""
    lpm: LpmConfig = field(default_factory=LpmConfig)
    """How error is traced to zones, and what is done there."""
    photographs: PhotographsConfig = field(default_factory=PhotographsConfig)
    """Which faults of single photographs are kept out of the scene."""
    strategy: RuleName = "default"
    """The growth rule: Splatfacto's threshold, gsplat's MCMC, or splits sampled by gradient."""
    max_gs_num: int | None = None
    """The most Gaussians there may ever be. None: what the device's memory and the capture's pixels allow."""
    growth_share: float | None = None
    """sampled: new Gaussians in a refinement, for each whose gradient is above densify-grad-thresh. None: 0.15."""
    noise_lr: float | None = None
    """mcmc: the noise on faint Gaussians' positions, as a multiple of their learning rate. None: 500,000."""
    relocate_every: int | None = None
    """mcmc: the steps between moving dead Gaussians and growing. None: 100 in 30,000, and at least 10."""
    cull_alpha_thresh: float | None = None  # type: ignore[assignment]
    """The opacity below which a Gaussian is removed. None: 0.1 for default, 0.005 for mcmc, 0.01 for sampled."""
    cull_scale_thresh: float | None = None  # type: ignore[assignment]
    """The size above which a Gaussian is removed. None: 0.5 for default, once it has reset; none for sampled."""
    cull_screen_size: float | None = None  # type: ignore[assignment]
    """The same for its share of the screen. None: 0.15 for default, once it has reset; none for sampled."""
    densify_size_thresh: float | None = None  # type: ignore[assignment]
    """default: the size above which a Gaussian is split and not cloned. None: 0.01."""
    split_screen_size: float | None = None  # type: ignore[assignment]
    """default: the share of the screen above which a Gaussian is split. None: 0.05."""
    stop_screen_size_at: int | None = None  # type: ignore[assignment]
    """default: the step at which size on screen stops splitting and culling Gaussians. None: 13% of the run."""
    reset_alpha_every: int | None = None  # type: ignore[assignment]
    """The refinements between global opacity resets. None: 30 for default; the other rules make none."""
    opacity_penalty: float | None = None
    """The weight of the mean opacity in the loss. None: 0 for default, else 0.01."""
    scale_penalty: float | None = None
    """The weight of the mean size in the loss. None: 0.01 for mcmc, else 0."""
    large_error_weight: float = 0.0
    """The weight of a Huber loss. Unlike L1 and SSIM, it pulls harder where the error is larger."""
    least_weight: float = 0.0
    """On a CPU, a step leaves a Gaussian out where its share in the pixels' colour is below this. Not in 2DGS."""
    harmonic_decay: float = 0.0
    """Weight decay on the higher SH bands: a total factor of exp(-this) by stop-priors-at."""
    limit_colours: bool = False
    """Keeps each Gaussian's mean colour between black and white."""
    max_dropout: float = 0.0
    """The largest share of the Gaussians that a step hides at random, in a run that is long for its capture."""
    max_angular_size: float | None = None
    """The largest standard deviation of a Gaussian, over its distance from the nearest camera. None: no limit."""
    refine_every: int | None = None  # type: ignore[assignment]
    """The steps between refinements. None: 100; for sampled a sixtieth of the run, and at least 20."""
    warmup_length: int | None = None  # type: ignore[assignment]
    """The step after which Gaussians are added and removed. None: a sixtieth of the run."""
    resolution_schedule: int | None = None  # type: ignore[assignment]
    """The steps between doublings of the training resolution. None: a tenth of the run; for sampled a twentieth."""
    stop_subsampling_at: int | None = 0
    """From the last doubling to this step, a quarter of the pixels is drawn. None: 80% of a short run, half a long."""
    sh_degree_interval: int | None = None  # type: ignore[assignment]
    """The steps between degrees of view-dependent colour. None: a thirtieth of the run."""
    stop_split_at: int | None = None  # type: ignore[assignment]
    """The step at which growth and LPM stop. None: half the run; for mcmc five sixths."""
    stop_priors_at: int | None = None
    """The step at which harmonics stop decaying and matches stop holding depth. None: four fifths of the run."""

    @property
    def rule(self) -> "type[GrowthRule]":
        return getattr(lpm_nerfstudio, _RULES[self.strategy])

    def flags_without_effect(self) -> list[str]:
        """Those that only other growth rules have."""
        settings = {each.name for each in fields(self.rule)}
        return [flag for flag, setting in _RULE_SETTINGS.items() if setting not in settings]

    def fit_to_run(self, run_length: int, ranks: int = 1) -> None:
        """Sets whatever follows from the run's length or the growth rule, unless the user has."""
        self._refuse_flags_without_effect()
        defaults, in_views = self.rule.defaults(run_length), self.rule.defaults(run_length * ranks)
        for interval in defaults.keys() & {"refine_every", "relocate_every"}:  # As many views lie between two.
            defaults[interval] = max(_SHORTEST_INTERVAL, round(in_views[interval] / ranks))
        values = {flag: defaults[setting] for flag, setting in _RULE_SETTINGS.items() if setting in defaults}
        values["resolution_schedule"] = schedule.scaled(self.rule.RESOLUTION_STEPS, run_length)
        for name, value in {**values, **schedule.milestones(run_length)}.items():
            if getattr(self, name) is None:
                setattr(self, name, value)
        if self.lpm.dense_views is None:
            self.lpm.dense_views = max(24, run_length * ranks // 30)
        self.host.fit_to_run(run_length)

    def downscale_at(self, step: int) -> int:
        return 2 ** max(self.num_downscales - step // (self.resolution_schedule or 1), 0)

    def stride_at(self, step: int, pinhole: "Pinhole") -> int:
        """Samples of a photograph cost as little as its half size, and keep all its detail."""
        is_due = self.num_downscales and self.downscale_at(step) == 1 and step < (self.stop_subsampling_at or 0)
        return schedule.STRIDE if is_due and schedule.is_worth_subsampling(pinhole.width, pinhole.height) else 1

    def rule_settings(self) -> dict[str, Any]:
        given = {setting: getattr(self, flag) for flag, setting in _RULE_SETTINGS.items()}
        return {setting: value for setting, value in given.items() if value is not None}

    def setup(self, **kwargs: Any) -> "LpmModel":
        from lpm_nerfstudio.plugin.model import LpmModel

        self.fit_to_run(schedule.FULL_RUN)
        return LpmModel(self, **kwargs)

    def _refuse_flags_without_effect(self) -> None:
        if self.n_split_samples != 2:
            raise UserError(
                "A split always gives two Gaussians, as in Splatfacto. Leave out --pipeline.model.n-split-samples."
            )
        for flag in self.flags_without_effect():
            if getattr(self, flag) is not None:
                owner = next(name for name in _RULES if flag not in replace(self, strategy=name).flags_without_effect())
                raise UserError(
                    f"--pipeline.model.{flag.replace('_', '-')} is a setting of the growth rule '{owner}', and this "
                    f"run grows by '{self.strategy}'. Leave it out, or add --pipeline.model.strategy {owner}."
                )


@dataclass
class FusedAdamConfig(AdamOptimizerConfig):
    """Adam, in one pass over memory."""

    eps: float = 1e-15
    """Added to the root of the second moment."""
    beta1: float = 0.9
    """The share of the momentum that each step keeps."""
    beta2: float = 0.999
    """The share of the second moment that each step keeps."""

    def setup(self, params: list[torch.nn.Parameter]) -> torch.optim.Optimizer:
        from lpm_nerfstudio.render.adam import FusedAdam

        return FusedAdam(params, self.lr, self.eps, self.weight_decay, (self.beta1, self.beta2))


@dataclass
class DecayConfig(ExponentialDecaySchedulerConfig):
    """A learning rate that decays exponentially over the run."""

    max_steps: int | None = None  # type: ignore[assignment]
    """The step at which the final rate is reached. None: the end of the run."""
    warmup_steps: int | None = None  # type: ignore[assignment]
    """The steps over which the rate first rises. None: a thirtieth of the run."""

    def fit_to_run(self, run_length: int) -> None:
        if self.max_steps is None:
            self.max_steps = run_length
        if self.warmup_steps is None:
            self.warmup_steps = schedule.rate_warmup(run_length)


@dataclass
class AnnealConfig(SchedulerConfig):
    """The rate is given for 3,000 steps and a scene depth of 1. It is rescaled to the run, and falls at its end."""

    decay: float = 1.0
    """A further factor, reached exponentially over the run."""
    max_steps: int | None = None
    """The step at which the rate is lowest. None: the end of the run."""

    def fit_to_run(self, run_length: int) -> None:
        if self.max_steps is None:
            self.max_steps = run_length

    def factor(self, views: int) -> float:
        return schedule.rate_for_length(self.max_steps or schedule.FULL_RUN, views)

    def setup(self, **kwargs: Any) -> "AnnealConfig":
        return self

    def get_scheduler(self, optimizer: torch.optim.Optimizer, lr_init: float) -> torch.optim.lr_scheduler.LambdaLR:
        length = self.max_steps or schedule.FULL_RUN
        return torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: self.decay ** min(1, step / length) * schedule.annealed_rate(step, length)
        )
