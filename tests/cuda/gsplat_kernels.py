"""Stand-ins for gsplat's compiled kernels on the pretend GPU. All of gsplat's Python runs above them, unchanged.

Like the kernels, they take only contiguous single-precision tensors on the device, and leave rubbish for the Gaussians
that they cull.
"""

import sys
from collections import defaultdict
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import patch

import torch
from dense_surfels import project_as_gsplat
from gsplat.cuda import _torch_impl
from pretend_gpu import OnGpu, held, placed, pretend_gpu
from test_gsplat_calls import blend, blend_gaussians, blend_surfels, project_gaussians
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map

from lpm_nerfstudio.render.loss import fused_loss, taps, unfused_loss
from reference.dense import pixel_grid

HAS_TRITON = find_spec("triton") is not None


def _where_drawn(drawn, values, otherwise):
    return values.where(drawn.view(*drawn.shape, *[1] * (values.dim() - drawn.dim())), otherwise)


def _gradients(function, inputs, cotangents):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    with torch.enable_grad():
        pairs = zip(function(*leaves), cotangents, strict=False)
        total = sum((output * cotangent).sum() for output, cotangent in pairs if cotangent is not None)
    return torch.autograd.grad(total, leaves, materialize_grads=True)


def _projection_gradients(project, shapes, poses, radii, cotangents):
    drawn = radii[0] > 0
    inputs, cotangents = [x[drawn] for x in shapes], [x if x is None else x[:, drawn] for x in cotangents]
    *of_drawn, of_poses = _gradients(lambda *leaves: project(*leaves)[1:], [*inputs, poses], cotangents)
    return *(torch.zeros_like(x).index_put((drawn,), part) for x, part in zip(shapes, of_drawn, strict=True)), of_poses


class Kernels:
    def quat_scale_to_covar_preci_fwd(*arguments):
        return _torch_impl._quat_scale_to_covar_preci(*arguments)

    def fully_fused_projection_fwd(means, covars, quats, scales, poses, lenses, width, height, blur, near, *options):
        camera = poses, lenses, width, height, blur, near, True
        radii, *others, compensations = project_gaussians(means, covars, quats, scales, *camera)
        unset = (_where_drawn(radii > 0, values, torch.nan) for values in others)
        return radii, *unset, _where_drawn(radii > 0, compensations, 0)

    def fully_fused_projection_bwd(means, _, quats, scales, poses, lenses, width, height, blur, __, radii, *rest):
        def project(means, quats, scales, poses):
            return project_gaussians(means, None, quats, scales, poses, lenses, width, height, blur, 0.0, True)

        of_means, *others = _projection_gradients(project, [means, quats, scales], poses, radii, rest[2:6])
        return of_means, None, *others

    def fully_fused_projection_fwd_2dgs(*arguments):
        radii, *others = project_as_gsplat(*arguments[:7])
        return radii, *(_where_drawn(radii > 0, values, torch.nan) for values in others)

    def fully_fused_projection_bwd_2dgs(means, quats, scales, poses, lenses, width, height, radii, _, *cotangents):
        def project(*leaves):
            return project_as_gsplat(*leaves, lenses, width, height)

        of_centres, of_depths, of_normals, of_matrices, _ = cotangents
        cotangents = of_centres, of_depths, of_matrices, of_normals
        *of_shapes, _ = _projection_gradients(project, [means, quats, scales], poses, radii, cotangents)
        return *of_shapes, torch.zeros_like(poses)

    def compute_sh_fwd(degree, directions, coefficients, masks):
        colours = _torch_impl._spherical_harmonics(degree, directions, coefficients)
        return colours if masks is None else _where_drawn(masks, colours, torch.nan)

    def compute_sh_bwd(_, degree, directions, coefficients, masks, cotangent, __):
        def shade(coefficients, directions):
            return [_torch_impl._spherical_harmonics(degree, directions, coefficients)]

        cotangent = cotangent if masks is None else _where_drawn(masks, cotangent, 0)
        return _gradients(shade, [coefficients, directions], [cotangent])

    def isect_tiles(_, radii, depths, *__):
        """The blending here needs no lists, so radii and depths travel in their place."""
        return radii, radii, torch.stack([radii, depths])

    def isect_offset_encode(_, cameras, columns, rows):
        return torch.zeros(cameras, rows, columns, dtype=torch.int32)

    def rasterize_to_pixels_fwd(means2d, conics, colours, opacities, _, __, width, height, tile, offsets, lists):
        return *blend_gaussians(means2d, conics, colours, opacities, width, height, tile, *lists), offsets

    def rasterize_to_pixels_bwd(means2d, conics, colours, opacities, _, __, width, height, ___, ____, lists, *rest):
        def draw(nudges, means2d, conics, colours, opacities):
            def spread(order, _, offsets):
                (a, b, c), (x, y) = conics[0, order].unbind(-1), (offsets - nudges[:, :, order]).unbind(-1)
                return a * x * x + 2 * b * x * y + c * y * y

            return blend(spread, means2d, colours, opacities, pixel_grid(width, height), *lists)[:2]

        nudges = torch.zeros(height, width, *means2d.shape[1:])  # of each centre, as each pixel sees it
        by_pixel, *gradients = _gradients(draw, [nudges, means2d, conics, colours, opacities], rest[2:4])
        return by_pixel.abs().sum((0, 1))[None], *gradients

    def rasterize_to_pixels_fwd_2dgs(*arguments):
        *splats, normals, _, _, width, height, tile, offsets, lists = arguments
        channels, alpha, normals, _, median = blend_surfels(*splats, normals, None, width, height, tile, *lists)
        return channels, alpha, normals, torch.zeros_like(alpha), median, offsets, offsets

    def rasterize_to_pixels_bwd_2dgs(*arguments):
        splats, (normals, densify, _, _, width, height, tile, _, lists) = arguments[:4], arguments[4:13]
        assert not any(unused.any() for unused in arguments[19:22]), "normals, distortion and median have no stand-in"

        def draw(*splats):
            return blend_surfels(*splats, normals, None, width, height, tile, *lists)[:2]

        return None, *_gradients(draw, splats, arguments[17:19]), torch.zeros_like(normals), torch.zeros_like(densify)


def _launch(device, kernel, *arguments):
    for tensor in filter(torch.is_tensor, arguments):
        assert isinstance(tensor, OnGpu) and tensor.is_contiguous(), f"{kernel.__name__} needs contiguous CUDA tensors"
        assert tensor.dtype in (torch.float32, torch.int32, torch.bool)
    if kernel is Kernels.isect_tiles:  # It reads back how many entries there are.
        device.wait()
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        results = kernel(*held(arguments))
        results = placed(tree_map(lambda result: result if result is None else result.contiguous(), results))
        device.count(kernel.__name__, (arguments, results))
        return results


def _triton_loss(rendered, photograph, _, __, gradient, losses, height, width, l1_weight, ___, huber_weight, ____):
    """The real one is checked in Triton's interpreter."""
    weights = {"ssim_weight": 1 - l1_weight * height * width * 3, "huber_weight": huber_weight * height * width * 3}
    loss_of = partial(unfused_loss, photograph=photograph, **weights)
    losses.fill_(loss_of(rendered.detach()) / len(losses))
    gradient.copy_(*_gradients(lambda image: [loss_of(image)], [rendered], [1]))


@contextmanager
def gpu_with_gsplat():
    name = "gsplat.cuda._backend"  # Importing the real one would start its build.
    with pretend_gpu() as device:
        kernels = {key: partial(_launch, device, kernel) for key, kernel in vars(Kernels).items() if callable(kernel)}
        sys.modules[name] = SimpleNamespace(_C=SimpleNamespace(**kernels, PINHOLE=0, CameraModelType=None))
        by_grid = defaultdict(lambda: lambda *arguments, **_: _launch(device, _triton_loss, *arguments))
        try:
            with patch("lpm_nerfstudio.render.triton_loss.loss_kernel", by_grid) if HAS_TRITON else nullcontext():
                yield device
        finally:
            fused_loss.cache_clear()
            taps.cache_clear()
            del sys.modules[name]
