"""A painted wall of Gaussians whose true pictures and matches are known, and a plain gsplat-style loop to train it."""

import math

import torch

from lpm_nerfstudio.density.config import LpmConfig
from lpm_nerfstudio.density.growth import GrowthRule
from lpm_nerfstudio.density.lpm import Lpm
from lpm_nerfstudio.density.operations import colour_features
from lpm_nerfstudio.density.population import Population
from lpm_nerfstudio.density.strategy import ThresholdStrategy
from lpm_nerfstudio.render.adam import FusedAdam
from lpm_nerfstudio.render.loss import photometric_loss
from lpm_nerfstudio.render.rasterise import rasterise
from lpm_nerfstudio.render.types import Gaussians
from lpm_nerfstudio.views import Matches, Views

SIDE, FOCAL, DISTANCE = 96, 150.0, 3.0
RATES = {"means": 2e-4, "quats": 1e-3, "scales": 5e-3, "opacities": 0.05, "features_dc": 2.5e-3, "features_rest": 1e-4}


def cameras(degrees=(-30, -18, -6, 6, 18, 30)):
    """On an arc around the origin. The wall is the plane z = 0."""
    poses = torch.eye(4).repeat(len(degrees), 1, 1)
    for pose, angle in zip(poses, map(math.radians, degrees), strict=True):
        pose[:3, :3] = torch.tensor(
            [[math.cos(angle), 0, math.sin(angle)], [0, 1, 0], [-math.sin(angle), 0, math.cos(angle)]]
        )
        pose[2, 3] = DISTANCE
    intrinsics = torch.tensor([[FOCAL, 0, SIDE / 2], [0, FOCAL, SIDE / 2], [0, 0, 1]]).repeat(len(degrees), 1, 1)
    return Views(poses, intrinsics, torch.full((len(degrees), 2), SIDE))


def wall_points(count):
    steps = torch.linspace(-1.5, 1.5, count)
    return torch.nn.functional.pad(torch.cartesian_prod(steps, steps), (0, 1))


def matches_of(views, points=None):
    """Exact ones, between views two apart."""
    points, pairs, ends = wall_points(45) if points is None else points, [], []
    for first in range(len(views) - 2):
        pair = views[torch.tensor([first, first + 2])]
        local = pair.to_camera(points[:, None])
        plane = local[..., :2] / local[..., 2:]
        ends.append(plane[(plane.abs() < SIDE / 2 / FOCAL).flatten(1).all(1)])
        pairs.append(torch.tensor([first, first + 2]).expand(len(ends[-1]), 2))
    return Matches(torch.cat(pairs), torch.cat(ends))


def blobs(means, size, colours, opacity=0.95):
    count = len(means)
    return {
        "means": means,
        "quats": torch.tensor([1.0, 0, 0, 0]).repeat(count, 1),
        "scales": torch.tensor(size).log().expand(count, 3).clone(),
        "opacities": torch.full((count, 1), opacity).logit(),
        "features_dc": colour_features(colours, has_harmonics=True),
        "features_rest": torch.zeros(count, 3, 3),
    }


def painted_wall():
    points = wall_points(50)
    return blobs(
        points, [0.045, 0.045, 0.005], 0.6 + 0.3 * (points @ torch.tensor([[5.0, 2, -3], [1, -4, 4], [0, 0, 0]])).sin()
    )


def joined(*parts):
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def without(rows, removed):
    return {name: values[~removed] for name, values in rows.items()}


def draw(rows, view, with_depth=False):
    gaussians = Gaussians(
        rows["means"],
        rows["quats"],
        rows["scales"].exp(),
        rows["opacities"].sigmoid()[:, 0],
        rows["features_dc"],
        rows["features_rest"],
    )
    camera = view.world_to_camera, view.intrinsics, SIDE, SIDE
    return rasterise(gaussians, *camera, background=torch.zeros(3), sh_degree=0, with_depth=with_depth)


class Training:
    def __init__(self, start, kind=ThresholdStrategy, lpm=None, truth=None, **settings):
        torch.manual_seed(0)
        self.views, self.step = cameras(), 1
        self.photographs = [draw(truth or painted_wall(), self.views[i]).colour for i in range(len(self.views))]
        self.params = {name: torch.nn.Parameter(values.clone()) for name, values in start.items()}
        self.optimizers = {name: FusedAdam([self.params[name]], rate, eps=1e-15) for name, rate in RATES.items()}
        settings = {"refine_start_iter": 0, "refine_every": 12, "absgrad": True, "grow_grad2d": 0.01} | settings
        if issubclass(kind, GrowthRule) and (config := LpmConfig(**lpm or {})).enabled:
            settings["lpm"] = Lpm(self.views, matches_of(self.views), config)
        self.strategy = kind(**settings)
        self.state = self.strategy.initialize_state()

    @property
    def population(self):
        return Population(self.params, self.optimizers, self.state)

    def run(self, steps):
        for step in range(self.step, self.step + steps):
            index = step % len(self.views)
            view, photograph = self.views[index], self.photographs[index]
            rendering = draw(self.params, view)
            if isinstance(self.strategy, GrowthRule):
                self.strategy.observe(
                    self.state, step, index, view.world_to_camera, view.intrinsics, rendering.colour, photograph
                )
            photometric_loss(rendering.colour, photograph, 0.2).backward()
            for optimizer in self.optimizers.values():
                optimizer.step()
            self.strategy.step_post_backward(self.params, self.optimizers, self.state, step, rendering.info)
            for optimizer in self.optimizers.values():
                optimizer.zero_grad()
        self.step += steps
        return self

    @torch.no_grad()
    def error(self):
        """From a viewpoint that is not trained on."""
        view = cameras([0])[0]
        return float((draw(self.params, view).colour - draw(painted_wall(), view).colour).square().mean())
