"""Runs the rasteriser's kernels in order, as one autograd function."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lpm_nerfstudio.render.adam import FusedAdam
from lpm_nerfstudio.render.cpu import (  # noqa: F401  They register their parts.
    adam,
    binning,
    blending,
    geometry,
    harmonics,
    layout,
    projection,
    surfel_blending,
    surfel_projection,
)
from lpm_nerfstudio.render.cpu.jit import Context, array, use_threads
from lpm_nerfstudio.render.cpu.layout import Images, Parameters, Settings, Sums, SurfelSettings, Tiles
from lpm_nerfstudio.render.scratch import borrow, borrow_zeros
from lpm_nerfstudio.render.types import Gaussians, Info, Rendering, Request, Surface

_NO_IMAGE, _NO_PLANES = np.empty((0, 1), np.float32), np.empty((0, 0, 1), np.float32)


@dataclass(frozen=True)
class _Frame:
    """A forward pass, with all that the backward pass needs."""

    gaussians: Parameters
    settings: Settings
    splats: np.ndarray
    radii: np.ndarray
    tiles: Tiles
    images: Images


def _parameters(tensors: tuple[Tensor, ...] | list[Tensor]) -> Parameters:
    """The kernels check no bounds, so every shape is checked here."""
    count, widths = len(tensors[0]), (3, 4, 3, 1, 3, tensors[5].shape[1] * 3)
    return Parameters(*(array(tensor).reshape(count, width) for tensor, width in zip(tensors, widths, strict=True)))


def _draw(gaussians: Parameters, settings: Settings) -> _Frame:
    threads, count = use_threads(), len(gaussians.means)
    fields, planes = (32, blending.MOST_PLANES) if isinstance(settings, SurfelSettings) else (16, 1)
    rows, columns = -(-settings.height // layout.TILE), -(-settings.width // layout.TILE)
    splats, radii = borrow("splats", count, fields), borrow("radii", count, dtype=np.int32)
    counts = np.zeros((threads, rows + 1, columns + 1), np.int32)
    projection.project(gaussians, settings, splats, radii, counts)

    entries, lists = int(counts.sum(dtype=np.int64)), rows * columns
    if entries + 1 >= 2**32:
        raise MemoryError(f"{count} Gaussians overlap {entries} tiles, which is more than the rasteriser can list")
    tiles = Tiles(
        np.empty(lists + 1, np.int64),
        borrow("entries", entries, dtype=np.int64),
        borrow("blocks", entries, dtype=np.uint16),
        np.empty(lists, np.int64),
    )
    binning.fill(splats, radii, counts, tiles)

    pixels = settings.width * settings.height
    depth = borrow("planes", planes, pixels, 1) if settings.with_depth else _NO_PLANES
    images = Images(borrow("colour", pixels, 3), borrow("alpha", pixels, 1), depth)
    blending.blend(threads, splats, tiles, settings, images)
    return _Frame(gaussians, settings, splats, radii, tiles, images)


def _camera_gradient(world_to_camera: Tensor, shares: np.ndarray) -> Tensor:
    d_rotation, d_translation, d_centre = torch.from_numpy(shares).sum(0).split([9, 3, 3])
    camera_to_world = world_to_camera.inverse()
    gradient = -torch.outer(d_centre @ camera_to_world[:3], camera_to_world[:, 3])
    gradient[:3] += torch.cat([d_rotation.view(3, 3), d_translation[:, None]], dim=1)
    return gradient


def _report(screen: Tensor, info: Info) -> None:
    info["means2d"].grad, info["means2d"].absgrad = screen[:2].T[None], screen[2:4].T[None]
    if "coverage" in info:
        info["coverage"].copy_(screen[4])


class _Rasterise(torch.autograd.Function):
    """Ties a frame that has been drawn to the tensors it was drawn from."""

    @staticmethod
    def forward(
        ctx: Context, frame: _Frame, info: Info, optimizer: FusedAdam | None, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        size = frame.settings.height, frame.settings.width
        images = tuple(torch.from_numpy(x.reshape(*x.shape[:-2], *size, x.shape[-1])) for x in frame.images)
        ctx.frame, ctx.info, ctx.optimizer = frame, info, optimizer
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs, *images)  # so that autograd notices if they change in place
        return images

    @staticmethod
    def backward(
        ctx: Context, d_colour: Tensor | None, d_alpha: Tensor | None, d_planes: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        frame, (world_to_camera, *parameters, colour, _, _) = ctx.frame, ctx.saved_tensors
        threads, entries = use_threads(), len(frame.tiles.entries)
        gradients = Images(
            array((torch.zeros_like(colour) if d_colour is None else d_colour).flatten(0, 1)),
            _NO_IMAGE if d_alpha is None else array(d_alpha.flatten(0, 1)),
            _NO_PLANES if d_planes is None else array(d_planes.flatten(1, 2)),
        )
        fields = frame.splats.shape[1] if len(gradients.planes) else 16
        sums = Sums(borrow("sums", entries + 1, fields), borrow_zeros("written", entries + 1, dtype=np.uint8))
        sums.rows[0] = 0
        blending.blend_backward(threads, frame.splats, frame.tiles, frame.settings, frame.images, gradients, sums)

        return None, None, None, *_chain(ctx, threads, sums, world_to_camera, parameters)


def _chain(
    ctx: Context, threads: int, sums: Sums, world_to_camera: Tensor, parameters: list[Tensor]
) -> list[Tensor | None]:
    """From the tiles' sums to the gradients of the pose and of each parameter."""
    frame, ctx.frame = ctx.frame, None
    count, moves_camera = len(frame.splats), ctx.needs_input_grad[3]
    steps_harmonics = ctx.optimizer is not None
    shapes = {name: rows.shape for name, rows in frame.gaussians._asdict().items()}
    if steps_harmonics:
        shapes["harmonics"] = threads * layout.BATCH, shapes["harmonics"][1]
    gradients = Parameters(*(borrow(name, *shape) for name, shape in shapes.items()))
    screen = borrow("screen", 0 if isinstance(frame.settings, SurfelSettings) else 4 + ("coverage" in ctx.info), count)
    shares = borrow("camera", count if moves_camera else 0, 15)
    update = ctx.optimizer.begin_step(ctx.optimizer.parameter) if steps_harmonics else adam.NO_UPDATE
    inputs = frame.gaussians, frame.settings, frame.splats, frame.radii, sums
    projection.project_backward(threads, *inputs, gradients, screen, shares, update)
    if len(screen):
        _report(torch.from_numpy(screen), ctx.info)
    pairs = zip(gradients[:-1] if steps_harmonics else gradients, parameters, strict=False)
    results = [torch.from_numpy(rows.reshape(like.shape)) for rows, like in pairs]
    return [_camera_gradient(world_to_camera, shares) if moves_camera else None, *results, *[None] * steps_harmonics]


def _render(gaussians: Gaussians, request: Request, kind: type[Settings]) -> tuple[Tensor, Tensor, Tensor, Info]:
    world_to_camera, degree, size = request.world_to_camera, request.sh_degree, (request.width, request.height)
    if not 0 <= degree <= harmonics.MAX_DEGREE or gaussians.harmonics.shape[1] < degree * (degree + 2):
        raise ValueError(f"{gaussians.harmonics.shape[1]} coefficients cannot be drawn at degree {degree}")
    tensors = tuple(vars(gaussians).values())
    camera = geometry.pack_camera(request)
    background = array(request.background.float()).reshape(3)
    options = request.antialiased, request.with_depth, request.with_coverage, request.absgrad
    least_weight = np.float32(request.least_weight)
    frame = _draw(_parameters(tensors), kind(camera, *size, background, degree, *options, least_weight))

    is_trained = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (world_to_camera, *tensors))
    first = layout.LOW_PASS_X if kind is SurfelSettings else layout.X
    info = {
        "means2d": torch.from_numpy(frame.splats[None, :, first : first + 2]).requires_grad_(is_trained),
        "radii": torch.from_numpy(frame.radii[None]),
        "depths": torch.from_numpy(frame.splats[None, :, layout.DEPTH]),
        "width": request.width,
        "height": request.height,
        "n_cameras": 1,
        "gaussian_ids": None,
    }
    if request.with_coverage:
        info["coverage"] = torch.zeros(1, len(frame.splats))
    optimizer = request.harmonics_optimizer
    if optimizer and not (optimizer.has_own_kernel and optimizer.parameter is gaussians.harmonics):
        optimizer = None
    colour, alpha, planes = _Rasterise.apply(frame, info, optimizer, world_to_camera, *tensors)
    return colour, alpha, planes, info


def draw_gaussians(gaussians: Gaussians, request: Request) -> Rendering:
    colour, alpha, planes, info = _render(gaussians, request, Settings)
    return Rendering(colour, alpha, planes.squeeze(0) / alpha.clamp(min=1e-10) if request.with_depth else None, info)


def draw_surfels(gaussians: Gaussians, request: Request) -> Rendering:
    colour, alpha, planes, info = _render(gaussians, request, SurfelSettings)
    if not request.with_depth:
        return Rendering(colour, alpha, None, info)
    surface = Surface(*planes.squeeze(-1))
    return Rendering(colour, alpha, None, info, surface._replace(median_nearness=surface.median_nearness.detach()))
