"""Splatfacto, drawn by a host on either device, and grown by a rule that holds LPM."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from nerfstudio.cameras.cameras import Cameras
from nerfstudio.data.scene_box import OrientedBox
from nerfstudio.engine.callbacks import TrainingCallback, TrainingCallbackAttributes, TrainingCallbackLocation
from nerfstudio.model_components import renderers
from nerfstudio.model_components.lib_bilagrid import BilateralGrid, color_correct, total_variation_loss
from nerfstudio.models.splatfacto import RGB2SH, SplatfactoModel
from nerfstudio.utils.colors import get_color
from torch import Tensor

from lpm_nerfstudio.density.dome import Dome
from lpm_nerfstudio.density.lpm import Lpm
from lpm_nerfstudio.density.population import Population
from lpm_nerfstudio.density.priors import decay_harmonics, limit_angular_size, limit_colours, with_dropout
from lpm_nerfstudio.density.rig import Rig
from lpm_nerfstudio.density.seeding import has_points, initial_gaussians
from lpm_nerfstudio.density.visibility import MANY_VIEWS, BlockIndex, frustum, share_in_view
from lpm_nerfstudio.hosts.host import Params, Rows
from lpm_nerfstudio.matching.depths import typical_depth
from lpm_nerfstudio.matching.images import ImageReader
from lpm_nerfstudio.matching.points import matched_points
from lpm_nerfstudio.photographs.cells import Comparison
from lpm_nerfstudio.photographs.corrections import Corrections
from lpm_nerfstudio.photographs.sky import find_sky
from lpm_nerfstudio.plugin.cameras import Pinhole, to_views, world_to_camera
from lpm_nerfstudio.plugin.model_config import LpmModelConfig
from lpm_nerfstudio.plugin.panoramas import is_pinhole, render_panorama
from lpm_nerfstudio.plugin.pyramid import Pyramid
from lpm_nerfstudio.plugin.scores import image_scores, psnr
from lpm_nerfstudio.render.adam import FusedAdam
from lpm_nerfstudio.render.loss import photometric_loss
from lpm_nerfstudio.render.types import NEAR_PLANE, Gaussians, Rendering
from lpm_nerfstudio.schedule import dropout_share
from lpm_nerfstudio.views import Matches, Views

_VIEWER_BACKGROUND = (0.1490, 0.1647, 0.2157)  # what Splatfacto shows behind a scene trained on random backgrounds
_STEPS_PER_PSNR = 10
_FEWEST_STEPS_PER_PRIOR, _MOST_PRIORS = 20, 240  # Each touches every Gaussian, however few are in view.
_NEAR_SHARE = 0.05
_RARELY_SEEN = 1 / 8  # of the views
_MOST_SEEDS_AT_FIRST = 500_000  # before the budget is known


class LpmModel(SplatfactoModel):
    """Splatfacto with a replaceable renderer and growth rule, LPM, and corrections for the photographs."""

    config: LpmModelConfig

    def populate_modules(self) -> None:
        config = self.config
        self.host, self.strategy = config.host.setup(), config.rule(**config.rule_settings())
        self.strategy_state = self.strategy.initialize_state(scene_scale=1.0)
        self.gauss_params = torch.nn.ParameterDict()
        self._seed("cpu")
        self.camera_optimizer = config.camera_optimizer.setup(num_cameras=self.num_train_data, device="cpu")
        self.corrections = Corrections(config.photographs, self.num_train_data)
        self.dome = Dome(config.photographs.sky)
        if config.use_bilateral_grid:
            self.bil_grids = BilateralGrid(self.num_train_data, *config.grid_shape)
        is_random = config.background_color == "random"
        self.background_color = torch.tensor(_VIEWER_BACKGROUND) if is_random else get_color(config.background_color)
        self.step, self.crop_box, self._pyramid = 0, None, Pyramid()
        self.scene_depth = 1.0
        """How far away the views see the scene."""
        self.share_in_view = 1.0
        """The share of the training views that see a typical place."""
        self.view_pixels = 1.0
        """The mean size of a training view."""
        self.rig: Rig | None = None
        self._still_index: BlockIndex | None = None
        self.block_index: BlockIndex | None = None
        self.harmonics_optimizer: FusedAdam | None = None
        """`Stepper` sets these two during its steps. With them, `gauss_params` do not get all their gradients."""

    def _seed(self, device: torch.device | str, rows: Rows | None = None) -> None:
        """Without `rows`, from the capture's points or else a random cube."""
        config, points = self.config, self.seed_points
        if rows is None:
            if points is None or config.random_init or not has_points(points):
                points = (torch.rand(config.num_random, 3) - 0.5) * config.random_scale, torch.empty(0, 3)
            rows = initial_gaussians(*points, config.sh_degree, self.strategy.max_gaussians or _MOST_SEEDS_AT_FIRST)
        for name, values in self.host.with_own_parameters(rows).items():
            self.gauss_params[name] = torch.nn.Parameter(values.to(device))

    def use_capture(self, cameras: Cameras, matches: Matches | None, photographs: ImageReader | None = None) -> None:
        """Takes the training cameras and their matches. It may replace the Gaussians, so it comes before optimisers."""
        config, strategy, self._cameras = self.config, self.strategy, cameras.to(self.device)
        views, lpm, rows = to_views(self._cameras), None, None
        strategy.use_views(views)
        if matches is not None:
            lpm = strategy.lpm = Lpm(views, matches.to(self.device), config.lpm, self.host, photographs)
        known = self.seed_points if has_points(self.seed_points) or lpm is None else matched_points(lpm.matches, views)
        self.scene_depth = (known and typical_depth(views, known[0])) or 1.0
        self.share_in_view = share_in_view(views, self.scene_depth)
        self.view_pixels = views.mean_pixels
        self.host.use_views(views, self.scene_depth)
        budget = strategy.max_gaussians = config.max_gs_num or strategy.default_budget(views, self.share_in_view)
        if lpm is not None and config.lpm.seed and not config.random_init:
            rows = lpm.seed_gaussians(self.seed_points, config.sh_degree, budget)
        if rows is not None or self.num_points > budget or self.num_points == _MOST_SEEDS_AT_FIRST:
            self._seed(self.device, rows)
        if lpm is not None:
            self.host.use_matches(self.gauss_params, lpm.matches)
        if config.photographs.sky and photographs is not None and known is not None:
            self._add_sky(views, photographs, known[0], budget)

    @torch.no_grad()
    def _add_sky(self, views: Views, photographs: ImageReader, points: Tensor, budget: int) -> None:
        if (sky := find_sky(views, photographs, points)) is None:
            return
        print(f"Found sky in {int(sky.pixels.flatten(1).any(1).sum()):,} training views, and put it far away.")
        rows = self.host.from_checkpoint(self.dome.build(sky, views, self.scene_depth, budget, self.config.sh_degree))
        kept = torch.randperm(self.num_points)[: budget - len(rows["means"])].sort().values.to(self.device)
        for name, values in rows.items():
            self.gauss_params[name] = torch.nn.Parameter(torch.cat([self.gauss_params[name][kept], values]))
        self.strategy.dome = self.dome

    @property
    def near_plane(self) -> float:
        """gsplat's, unless the scene is small for its units."""
        return min(NEAR_PLANE, _NEAR_SHARE * self.scene_depth) if self.rig is None else self.rig.near_plane

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.scene_depth, dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        self.scene_depth = float(state)

    def follow_schedules(self, ranks: int = 1) -> None:
        """For when the config has been fitted to another length during the run."""
        vars(self.strategy).update(self.config.rule_settings())
        self.strategy.use_views(self.host.views, ranks)

    @property
    def population(self) -> Population:
        return Population(self.gauss_params, self.optimizers, self.strategy_state)

    def get_training_callbacks(
        self, training_callback_attributes: TrainingCallbackAttributes
    ) -> list[TrainingCallback]:
        before, after = TrainingCallbackLocation.BEFORE_TRAIN_ITERATION, TrainingCallbackLocation.AFTER_TRAIN_ITERATION
        callbacks = super().get_training_callbacks(training_callback_attributes)  # ends with `step_post_backward`
        callbacks += [TrainingCallback([after], self.run_lpm), TrainingCallback([after], self.on_step_end)]
        if self.config.camera_optimizer.mode != "off":
            callbacks.append(TrainingCallback([before], self._follow_poses))
        return callbacks

    def step_post_backward(self, step: int) -> None:
        self.strategy.refine(self.population, step, self.info)

    def run_lpm(self, step: int) -> None:
        self.strategy.run_lpm(self.population, step)

    @torch.no_grad()
    def on_step_end(self, step: int) -> None:
        self.strategy.end_step(self.population, step)
        self._apply_priors(step)
        self.strategy.reset_free_space(self.population, step, self.config.stop_priors_at or 0)
        self.host.on_step_end(self.gauss_params, step)

    @torch.no_grad()
    def _follow_poses(self, step: int) -> None:
        """Tells LPM where pose refinement has moved the training cameras."""
        if self.strategy.lpm is not None and step % self.strategy.refine_every == 0:
            corrections = self.camera_optimizer.get_correction_matrices().to(self.device)
            self.strategy.lpm.views = to_views(self._cameras, corrections)

    def _apply_priors(self, step: int) -> None:
        config, stop = self.config, self.config.stop_priors_at or 0
        turn, wait = divmod(step, interval := max(_FEWEST_STEPS_PER_PRIOR, stop // _MOST_PRIORS))
        if wait:
            return
        if config.max_angular_size is not None:
            limit_angular_size(self.gauss_params, self._cameras.camera_to_worlds[..., 3], config.max_angular_size, turn)
        if config.harmonic_decay and 0 < step < stop:
            decay_harmonics(self.gauss_params, config.harmonic_decay * interval / stop)
        if config.limit_colours and config.sh_degree:
            limit_colours(self.gauss_params)
        if self.rig is not None:
            self.rig.clear_near_plane(self.gauss_params)
        self.dome.restore_unseen(self.gauss_params)

    @property
    def _checks_geometry(self) -> bool:
        """Every other step, because drawing depth takes time."""
        return self.step % 2 == 0 and self.step < (self.config.stop_priors_at or 0)

    @property
    def _dropout_share(self) -> float:
        views_of_a_place = self.num_train_data * self.share_in_view
        return dropout_share(self._visits, self.view_pixels, views_of_a_place, self.config.max_dropout)

    @property
    def _visits(self) -> float:
        """To each training view, so far."""
        return self.step * self.strategy.views_per_step / self.num_train_data

    @property
    def _hides_sky(self) -> bool:
        return self.training and self.dome.is_trained and self._checks_geometry

    @property
    def _is_anchored(self) -> bool:
        return self.strategy.lpm is not None and self.config.lpm.anchor_weight > 0 and self._checks_geometry

    @property
    def num_points(self) -> int:
        return len(self.gauss_params["means"])

    # `ns-export` writes these four, so they are as the host draws them. Training reads `gauss_params`.

    @property
    def means(self) -> Tensor:
        return self.host.shapes(self.gauss_params)["means"]

    @property
    def quats(self) -> Tensor:
        return self.host.shapes(self.gauss_params)["quats"]

    @property
    def scales(self) -> Tensor:
        return self.host.shapes(self.gauss_params)["scales"].log()

    @property
    def opacities(self) -> Tensor:
        return self.host.shapes(self.gauss_params)["opacities"].logit(eps=1e-7)[:, None]

    def update_to_step(self, step: int) -> None:
        self.step = step

    def load_state_dict(self, state: dict[str, Tensor], **kwargs: Any) -> None:  # type: ignore[override]
        step, prefix = self.step, "gauss_params."
        rows = {name.removeprefix(prefix): values for name, values in state.items() if name.startswith(prefix)}
        state = state | {prefix + name: values for name, values in self.host.from_checkpoint(rows).items()}
        state.setdefault("_extra_state", self.get_extra_state())  # which Splatfacto and format 1 lack
        super().load_state_dict(self.dome.state_of_none("dome.") | state, **kwargs)
        self.step = step  # Splatfacto pretends to be at 30,000, which would switch on untrained harmonics

    def _pinhole(self, camera: Cameras) -> Pinhole:
        pinhole = (camera.metadata or {}).get("pinhole") or Pinhole.of(camera, self.device)
        if not self.training:
            return pinhole
        if self.config.camera_optimizer.mode != "off":
            refined = world_to_camera(self.camera_optimizer.apply_to_camera(camera)[0])
            pinhole = dataclasses.replace(pinhole, world_to_camera=refined)
        if self.config.stride_at(self.step, pinhole) > 1:
            view = camera.metadata["cam_idx"]  # type: ignore[index]
            if not self.corrections.is_blurred(view):  # Blurring takes every pixel.
                return pinhole.subsampled(view + int(self._visits))
        return pinhole.reduced(self._get_downscale_factor())

    def _get_downscale_factor(self) -> int:
        return self.config.downscale_at(self.step) if self.training else 1

    def get_gaussian_param_groups(self) -> dict[str, list[torch.nn.Parameter]]:
        return {name: [values] for name, values in self.gauss_params.items()}

    def _gaussians(self, time: Tensor | None, params: Params | None = None) -> Gaussians:
        params = params or self.gauss_params
        shapes = self.host.shapes(params, time)
        if self.crop_box is not None and not self.training:
            shapes["opacities"] = shapes["opacities"] * self.crop_box.within(shapes["means"]).reshape(-1)
        colours = params["features_dc"]  # a logit if there are no other harmonics
        colours = colours if self.config.sh_degree else RGB2SH(colours.sigmoid())
        return Gaussians(**shapes, base_colours=colours, harmonics=params["features_rest"])

    def _selection(self, pinhole: Pinhole) -> tuple[Params, Tensor | None]:
        """The parameters that this view is drawn from and, unless they are all, their rows."""
        if (index := self.block_index or self._still_index) is None:
            return self.gauss_params, None
        planes = frustum(pinhole.world_to_camera.detach(), pinhole.intrinsics, pinhole.width, pinhole.height)
        rows = index.in_view(self.gauss_params, planes)
        if index is self._still_index:
            return {name: values.index_select(0, rows) for name, values in self.gauss_params.items()}, rows
        return {name: self.optimizers[name].select(rows) for name in self.gauss_params}, rows

    @property
    def steps_are_local(self) -> bool:
        """Whether so few views see a place that a step should be of the Gaussians in view alone."""
        return self.strategy.UPDATES_VISIBLE_ONLY and not self.host.moves and self.share_in_view < _RARELY_SEEN

    @contextmanager
    def drawing_every_view(self) -> Iterator[None]:
        """For while no Gaussian changes. Each view of a long capture then costs what it sees, not the whole scene."""
        is_long = self.steps_are_local or (self.num_train_data > MANY_VIEWS and not self.host.moves)
        self._still_index = BlockIndex() if is_long else None
        try:
            yield
        finally:
            self._still_index = None

    def draw(self, gaussians: Gaussians, *camera: Any, **options: Any) -> Rendering:
        """`rasterise`, by this run's host and with its near plane."""

        def draw(some: Gaussians, **changes: Any) -> Rendering:
            return self.host.draw(some, *camera, near_plane=self.near_plane, **options | changes)

        if self.dome.exists and options.get("with_depth") and not self.training:
            return self.dome.in_layers(gaussians, draw, options["background"])
        return draw(gaussians)

    def _render(self, gaussians: Gaussians, pinhole: Pinhole, background: Tensor, with_depth: bool) -> Rendering:
        return self.draw(
            gaussians,
            pinhole.world_to_camera,
            pinhole.intrinsics,
            pinhole.width,
            pinhole.height,
            background=background,
            sh_degree=min(self.step // (self.config.sh_degree_interval or 1), self.config.sh_degree),
            antialiased=self.config.rasterize_mode == "antialiased",
            with_depth=with_depth,
            stride=pinhole.stride,
            absgrad=self.strategy.absgrad and self.step < self.strategy.refine_stop_iter,
            harmonics_optimizer=self.harmonics_optimizer,
            least_weight=self.config.least_weight if self.training and torch.is_grad_enabled() else 0.0,
        )

    def comparison(self, pinhole: Pinhole, batch: dict, is_rough: bool = False) -> Comparison:
        """A training view for a survey, at the resolution being trained. If rough, it has as few pixels as a step."""
        factor = self._get_downscale_factor() * (self.config.stride_at(self.step, pinhole) if is_rough else 1)
        grey, pinhole = self.shs_0.new_full((3,), 0.5), pinhole.reduced(factor)
        gaussians = self._gaussians(pinhole.time, self._selection(pinhole)[0])
        rendering = self._render(self.dome.left_out_of(gaussians), pinhole, grey, with_depth=True)
        return Comparison.of(*self._pyramid.photograph(batch, factor, self.device), rendering)

    def _get_background_color(self) -> Tensor:
        """Splatfacto ignores the colour that `ns-render` asks for behind a crop."""
        asked = None if self.training else renderers.BACKGROUND_COLOR_OVERRIDE
        return super()._get_background_color() if asked is None else asked.to(self.device)

    def get_outputs_for_camera(self, camera: Cameras, obb_box: OrientedBox | None = None) -> dict[str, Tensor]:
        draw = partial(super().get_outputs_for_camera, obb_box=obb_box)
        return draw(camera) if is_pinhole(camera) else render_panorama(camera.to(self.device), draw)

    def get_outputs(self, camera: Any) -> dict[str, Any]:
        pinhole, background = self._pinhole(camera), self._get_background_color()
        if self.training:
            self.info: dict[str, Any] = {}  # so that the last step's memory can be used again
        shows_depth = self.config.output_depth_during_training or not self.training
        params, rows = self._selection(pinhole)
        gaussians = self._gaussians(pinhole.time, params)
        with_depth = shows_depth or self._is_anchored or self.host.needs_depth(self.step)
        shown = self.dome.left_out_of(gaussians) if self._hides_sky else gaussians
        if self.training and (dropped := self._dropout_share):
            shown = dataclasses.replace(shown, opacities=with_dropout(shown.opacities, dropped))
        rendering = self._render(shown, pinhole, background, with_depth)
        colour = rendering.colour
        if self.training:  # the viewer renders between steps, and must leave these alone
            self.info, self._trained_view = rendering.info, pinhole
            self.info |= {"params": params, "rows": rows}
            if self.config.use_bilateral_grid:
                colour = self._apply_bilateral_grid(colour[None], camera.metadata["cam_idx"], *colour.shape[:2])[0]
        else:
            background = background.expand_as(colour)
        outputs: dict[str, Any] = {"rgb": colour, "depth": rendering.depth, "accumulation": rendering.alpha}
        if self.training:
            outputs["penalties"] = self.host.losses(rendering, pinhole.intrinsics, self.step)
            if gaussians.opacities.requires_grad:
                outputs["penalties"] |= self.strategy.penalties(params, gaussians.opacities, self.host.axes)
        else:
            outputs |= self.host.outputs(rendering, pinhole.world_to_camera)
        if shows_depth and not (self.training and self._is_anchored):
            outputs["depth"] = outputs["depth"].where(rendering.alpha > 0, outputs["depth"].detach().max())
        return outputs | {"background": background}

    def _compared(self, outputs: dict, batch: dict) -> tuple[Tensor, Tensor, Tensor | None]:
        """The rendering and the photograph, made alike in all but the scene, and the pixels that count."""
        view, rendered, background = batch["image_idx"], outputs["rgb"], outputs["background"]
        # A held-out view must not make training's pyramid drop the level that it holds.
        pyramid, pixels = (self._pyramid, self._trained_view.pixels) if self.training else (Pyramid(), ())
        photograph, mask = pyramid.photograph(batch, self._get_downscale_factor(), self.device, pixels)
        if self.training:
            rendered, photograph, mask = self.corrections.correct(view, rendered, photograph, mask)
            if self._hides_sky:
                mask = self.dome.below_skyline(view, *rendered.shape[:2]) * (1 if mask is None else mask)
        elif self.config.photographs.exposure:
            rendered = self.corrections.held_out_exposure(view).apply(rendered, outputs["accumulation"], background)
        return rendered, self.composite_with_background(photograph, background), mask

    @torch.no_grad()
    def get_metrics_dict(self, outputs: dict, batch: dict) -> dict[str, Any]:
        metrics: dict[str, Any] = {"gaussian_count": self.num_points}
        metrics["gaussian_budget"] = self.strategy.budget(self.strategy_state)
        metrics |= {f"lpm_{name}": count for name, count in self.strategy_state["last_round"].items()}
        if not self.training or self.step % _STEPS_PER_PSNR == 0:
            metrics["psnr"] = psnr(*self._compared(outputs, batch)[:2])
            self.camera_optimizer.get_metrics_dict(metrics)
        return metrics

    def get_loss_dict(self, outputs: dict, batch: dict, metrics_dict: dict | None = None) -> dict[str, Tensor]:
        rendered, photograph, mask = self._compared(outputs, batch)
        if self.training:
            view = batch["image_idx"], self._trained_view.world_to_camera, self._trained_view.intrinsics
            self.strategy.observe(self.strategy_state, self.step, *view, rendered, photograph, mask)
        if mask is not None:
            rendered, photograph = rendered * mask, photograph * mask
        weights = self.config.ssim_lambda, self.config.large_error_weight
        losses = {"main_loss": photometric_loss(rendered, photograph, *weights)}
        return losses | self._penalties(outputs, batch["image_idx"]) if self.training else losses

    def _penalties(self, outputs: dict, view: int) -> dict[str, Tensor]:
        config, losses = self.config, dict(outputs["penalties"])
        if self.strategy.lpm is not None and self._is_anchored:
            losses["anchor_loss"] = self.strategy.lpm.anchor_loss(view, outputs["depth"], outputs["accumulation"])
        if self._hides_sky:
            losses["haze_loss"] = self.dome.haze(view, outputs["accumulation"])
        if config.use_scale_regularization and self.step % 10 == 0:
            scales = self.info["params"]["scales"][:, : self.host.axes]
            ratios = (scales.amax(dim=-1) - scales.amin(dim=-1)).exp()
            losses["scale_reg"] = 0.1 * (ratios - config.max_gauss_ratio).clamp(min=0).mean()
        if config.use_bilateral_grid:
            losses["tv_loss"] = 10 * total_variation_loss(self.bil_grids.grids)
        self.camera_optimizer.get_loss_dict(losses)
        return losses

    def get_image_metrics_and_images(self, outputs: dict, batch: dict) -> tuple[dict[str, float], dict[str, Tensor]]:
        rendered, photograph, mask = self._compared(outputs, batch)
        scores = image_scores(rendered, photograph, mask)
        if self.config.color_corrected_metrics:
            corrected = image_scores(color_correct(rendered, photograph), photograph, mask)
            scores |= {f"cc_{name}": score for name, score in corrected.items()}
        return scores, {"img": torch.cat([photograph, rendered], dim=1)}
