"""The methods that `ns-train` offers: the targets of our entry points."""

from dataclasses import replace

from nerfstudio.plugins.types import MethodSpecification

from lpm_nerfstudio.density.config import LpmConfig
from lpm_nerfstudio.hosts.config import MipConfig, PixelConfig, SpacetimeConfig, SurfelConfig
from lpm_nerfstudio.photographs.config import PhotographsConfig
from lpm_nerfstudio.plugin.compat import quicken_list_of_methods
from lpm_nerfstudio.plugin.flags import with_help
from lpm_nerfstudio.plugin.model_config import AnnealConfig, DecayConfig, FusedAdamConfig, LpmModelConfig
from lpm_nerfstudio.plugin.run_config import LpmDatamanagerConfig, LpmPipelineConfig, LpmTrainerConfig
from lpm_nerfstudio.schedule import FULL_RUN

quicken_list_of_methods()


def _camera_optimizers() -> dict:
    decays = {"camera_opt": (1e-4, 5e-7), "bilateral_grid": (2e-3, 1e-4)}
    return {
        name: {"optimizer": FusedAdamConfig(lr=first), "scheduler": DecayConfig(lr_final=last, lr_pre_warmup=0)}
        for name, (first, last) in decays.items()
    }


def _splatfacto_optimizers() -> dict:
    rates = {"features_dc": 0.0025, "features_rest": 0.0025 / 20, "opacities": 0.05, "scales": 0.005, "quats": 0.001}
    means = {"optimizer": FusedAdamConfig(lr=1.6e-4), "scheduler": DecayConfig(lr_final=1.6e-6, warmup_steps=0)}
    others = {name: {"optimizer": FusedAdamConfig(lr=rate), "scheduler": None} for name, rate in rates.items()}
    return {"means": means, **others}


def _annealed(rate: float, decay: float = 1.0) -> dict:
    return {"optimizer": FusedAdamConfig(lr=rate, beta1=0.8, beta2=0.99), "scheduler": AnnealConfig(decay=decay)}


def annealed_optimizers() -> dict:
    rates = {"features_dc": 0.01, "features_rest": 0.0007, "opacities": 0.04, "scales": 0.016, "quats": 0.0065}
    return {"means": _annealed(5e-4, decay=0.05), **{name: _annealed(rate) for name, rate in rates.items()}}


def best_model() -> LpmModelConfig:
    zones: dict = {"error_quantile": 0.6, "patch_share": 0.5, "min_error": 0.08, "views_per_round": 4}
    rounds: dict = {"most_densified": 0.02, "redundant_share": 0.15, "reset_views": 1, "free_space_resets": 4}
    return LpmModelConfig(
        strategy="sampled",
        lpm=LpmConfig(seed=True, dense_views=None, anchor_weight=0.2, **zones, **rounds),
        photographs=PhotographsConfig(exposure=True, passers_by=True, blur=True, poses=True, sky=True),
        stop_subsampling_at=None,
        ssim_lambda=0.4,
        large_error_weight=1.2,
        least_weight=0.004,
        densify_grad_thresh=0.00105,
        harmonic_decay=1.2,
        limit_colours=True,
        max_dropout=0.3,
        max_angular_size=0.3,
    )


def method(
    name: str, description: str, model: LpmModelConfig, optimizers: dict, steps: int | None = None
) -> MethodSpecification:
    """With `steps` the run is laid out as Splatfacto's. Otherwise its length and order of views follow the capture."""
    datamanager = LpmDatamanagerConfig(train_cameras_sampling_strategy="random" if steps else "spread")
    config = LpmTrainerConfig(
        method_name=name,
        max_num_iterations=steps,
        steps_per_eval_image=500,
        steps_per_eval_batch=0,
        steps_per_eval_all_images=5000,
        steps_per_save=2000,
        pipeline=LpmPipelineConfig(datamanager=datamanager, model=model),
        optimizers=optimizers | _camera_optimizers(),
        vis="viewer",
    )
    return with_help(MethodSpecification(config, description))


splatfacto_lpm = method(
    "splatfacto-lpm",
    "Gaussian splatting that traces its errors to 3D zones and repairs them.",
    best_model(),
    annealed_optimizers(),
)
splatfacto_lpm_paper = method(
    "splatfacto-lpm-paper",
    "Splatfacto's own settings, plus the four operations of the LPM paper.",
    LpmModelConfig(),
    _splatfacto_optimizers(),
    FULL_RUN,
)
splatfacto_lpm_mip = method(
    "splatfacto-lpm-mip",
    "LPM on Mip-Splatting, for views much nearer or further than the photographs.",
    replace(best_model(), host=MipConfig(), rasterize_mode="antialiased"),
    # The filters have no gradient. Nerfstudio and gsplat want an optimiser for all that follows the Gaussians.
    annealed_optimizers() | {"filters": {"optimizer": FusedAdamConfig(lr=0.0), "scheduler": None}},
)
splatfacto_lpm_pixel = method(
    "splatfacto-lpm-pixel",
    "LPM on Pixel-GS, which weighs growth by the pixels covered.",
    replace(best_model(), host=PixelConfig()),
    annealed_optimizers(),
)
splatfacto_lpm_2dgs = method(
    "splatfacto-lpm-2dgs",
    "LPM on 2D Gaussian surfels, for depth, normals and meshes.",
    replace(best_model(), host=SurfelConfig(), stop_subsampling_at=0, use_absgrad=False, densify_grad_thresh=3.7e-4),
    annealed_optimizers(),
)
splatfacto_lpm_spacetime = method(
    "splatfacto-lpm-spacetime",
    "LPM on SpaceTimeGS, for scenes that move.",
    replace(best_model(), host=SpacetimeConfig()),
    annealed_optimizers()
    | {
        "times": _annealed(1e-4),
        "durations": _annealed(0.03),
        "motions": _annealed(0.0025, 0.05),
        "spins": _annealed(0.004),
    },
)
