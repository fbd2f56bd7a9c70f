"""What `ns-render` and `ns-export` do with our runs, where they were written for methods that trace rays."""

from typing import TYPE_CHECKING

from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.plugin.compat import allow_whole_crop_angles, running_subcommand
from lpm_nerfstudio.shell import command_line

if TYPE_CHECKING:
    from lpm_nerfstudio.plugin.pipeline import LpmPipeline

_REPLACEMENTS = {  # by nerfstudio's class: the command, what to have instead, and our subcommand and file for it
    "SpiralRender": ("ns-render spiral", "a turntable or a fly-through", "render", "film.mp4"),
    "ExportPointCloud": ("ns-export pointcloud", "coloured points on the surface, as a mesh's", "mesh", "mesh.ply"),
    "ExportTSDFMesh": ("ns-export tsdf", "a mesh", "mesh", "mesh.ply"),
    "ExportPoissonMesh": ("ns-export poisson", "a mesh", "mesh", "mesh.ply"),
    "ExportMarchingCubesMesh": ("ns-export marching-cubes", "a mesh", "mesh", "mesh.ply"),
}


def adapt_stock_command(pipeline: "LpmPipeline") -> None:
    """Called once the pipeline has its checkpoint. It does nothing unless one of those commands opened it."""
    if (command := running_subcommand()) is None:
        return
    kind = type(command).__name__
    if kind in _REPLACEMENTS:
        name, result, subcommand, file = _REPLACEMENTS[kind]
        ours = command_line(["ns-lpm", subcommand, "--load-config", command.load_config, "--output-path", file])
        raise UserError(f"{name} needs a method that traces rays, and this run has Gaussians. For {result}:\n{ours}")
    if getattr(command, "render_nearest_camera", False):
        raise UserError("--render-nearest-camera needs a method that traces rays. Leave it out.")
    if kind == "RenderCameraPath":
        allow_whole_crop_angles(command)
    if kind == "ExportGaussianSplat":
        from lpm_nerfstudio.plugin.refit import convert_for_viewers
        from lpm_nerfstudio.plugin.stored_run import StoredRun

        convert_for_viewers(StoredRun(command.load_config, pipeline))
