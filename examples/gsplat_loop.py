"""LPM in a plain gsplat training loop, without nerfstudio. The lines that mention LPM are all that it adds."""

import torch
from torch import Tensor

import lpm_nerfstudio as lpm_ns

RATES = dict(means=1.6e-4, quats=1e-3, scales=5e-3, opacities=0.05, features_dc=2.5e-3, features_rest=1.25e-4)


def train(views: lpm_ns.Views, images: Tensor, points: Tensor | None = None, steps: int = 30_000) -> tuple:
    """`views` are OpenCV pinholes, and `images` bytes, views × height × width × 3. All are on one device."""
    device, (_, height, width, _) = images.device, images.shape

    def photograph_of(view: int) -> tuple[Tensor, None]:
        return images[view].cpu(), None  # and its mask

    known = {"tracks": None, "seed_points": points, "device": device}
    matches = lpm_ns.match_views(views, photograph_of, lpm_ns.MatchingConfig(), **known).to(device)  # LPM
    lpm = lpm_ns.Lpm(views, matches, lpm_ns.LpmConfig(anchor_weight=0.2, dense_views=24), photographs=photograph_of)
    seeded = lpm.seed_gaussians(None if points is None else (points, torch.empty(0, 3)))  # LPM
    first = seeded or lpm_ns.initial_gaussians(points)

    extent = float((views.centres - views.centres.mean(0)).norm(dim=-1).max())
    params = {name: torch.nn.Parameter(values.to(device)) for name, values in first.items()}
    rates = RATES | {"means": RATES["means"] * extent}
    optimizers = {name: torch.optim.Adam([params[name]], rates[name], eps=1e-15) for name in params}
    # gsplat's DefaultStrategy, holding LPM. docs/method.md says what the other growth rules need.
    strategy = lpm_ns.ThresholdStrategy(refine_start_iter=steps // 60, refine_stop_iter=steps // 2, lpm=lpm)
    strategy.check_sanity(params, optimizers)
    state, black = strategy.initialize_state(scene_scale=extent), torch.zeros(3, device=device)

    for step in range(steps):
        view = int(torch.randint(len(views), ()))
        camera, photograph = (views.world_to_camera[view], views.intrinsics[view]), images[view] / 255
        shapes = params["means"], params["quats"], params["scales"].exp(), params["opacities"].sigmoid()[:, 0]
        gaussians = lpm_ns.Gaussians(*shapes, params["features_dc"], params["features_rest"])
        options = {"background": black, "sh_degree": min(3, 30 * step // steps), "with_depth": True}
        drawn = lpm_ns.rasterise(gaussians, *camera, width, height, **options)  # gsplat on CUDA, our kernels on a CPU
        strategy.observe(state, step, view, *camera, drawn.colour, photograph)  # LPM
        strategy.step_pre_backward(params, optimizers, state, step, drawn.info)
        loss = (drawn.colour - photograph).abs().mean()
        loss += lpm.anchor_loss(view, drawn.depth, drawn.alpha)  # LPM
        loss.backward()
        for optimizer in optimizers.values():
            optimizer.step()
            optimizer.zero_grad()
        strategy.step_post_backward(params, optimizers, state, step, drawn.info)
    return params, strategy
