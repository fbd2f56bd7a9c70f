"""The report's plots and pictures, each as a data URI."""

import io
import json
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Bool, Float
from matplotlib import colormaps, colors
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from nerfstudio.models.splatfacto import SH2RGB
from torch import Tensor
from torch.nn import functional

from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.plugin.pictures import data_uri, embedded, resized, ringed
from lpm_nerfstudio.plugin.stored_run import StoredRun
from lpm_nerfstudio.render.loss import Image
from lpm_nerfstudio.render.types import Gaussians
from lpm_nerfstudio.report.places import Place
from lpm_nerfstudio.report.survey import Comparison, Survey

History = list[dict[str, float]]

SMALL_SIDE = 400
FULL_ERROR = 0.2
"""The error that gets the brightest colour. It is the same in every map, so that they can be compared."""

_CURVES = {"loss": "Loss", "psnr": "PSNR of the view being trained (dB)", "gaussian_count": "Gaussians"}
_GREY = "#80858f"  # legible on a light page and on a dark one
_THIN, _CAMERA, _SUSPECT, _MARK, _RING = (1.0, 0.1, 0.6), "#00e5ff", "#ff4040", "#ffd369", (0, 229, 255)
_CLOSE_UP = 0.2  # of the longer side
_MOST_POINTS, _SOLID = 30_000, 0.2


def read_history(path: Path) -> History:
    """A resumed run repeats the steps since its checkpoint, and a live one may be in the middle of a line."""
    if not path.exists():
        return []
    try:
        rows = {row["step"]: row for row in map(json.loads, path.read_bytes().split(b"\n")[:-1])}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error}). Remove it to get a report without that run's curves.") from None
    return [rows[step] for step in sorted(rows)]


def run_colour(run: int) -> str:
    return colors.to_hex(colormaps["tab10"](run % 10))


def plot_curves(histories: list[History]) -> dict[str, str]:
    """By title. The page has the legend, so that the runs' names stay text."""
    return {title: _plot(histories, name) for name, title in _CURVES.items()} if any(histories) else {}


def _plot(histories: list[History], name: str) -> str:
    figure, file = Figure((4, 2.5), layout="constrained"), io.BytesIO()
    axes = figure.subplots()
    for run, history in enumerate(histories):
        rows = [row for row in history if name in row]
        axes.plot([row["step"] for row in rows], [row[name] for row in rows], color=run_colour(run), linewidth=1.3)
    if name == "gaussian_count":
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlabel("step", color=_GREY)
    axes.tick_params(colors=_GREY, length=0)
    axes.grid(color=_GREY, alpha=0.25)
    axes.spines[:].set_visible(False)
    figure.savefig(file, format="svg", transparent=True, metadata={"Date": None})
    return data_uri("image/svg+xml", file.getvalue())


def map_from_above(gaussians: Gaussians, survey: Survey, marks: list[int], suspects: list[int]) -> str:
    """The scene's points and the training cameras, with the marked views numbered and the suspect ones in red."""
    centres, headings = survey.views.centres.numpy(), survey.views.rotations[:, 2].numpy()
    solid = gaussians[gaussians.opacities > _SOLID]
    solid = solid[:: 1 + len(solid) // _MOST_POINTS]
    points, colours = solid.means.cpu(), SH2RGB(solid.base_colours).clamp(0, 1).cpu()
    kept = survey.sees(points) & (points[:, 2] <= max(centres[:, 2].max(), points[:, 2].nanmedian()))  # no ceiling
    order = points[kept, 2].argsort()  # so that the highest are drawn last
    points, colours, thin = points[kept][order], colours[kept][order], survey.surfaces[survey.thin]
    bulk = np.quantile(points.numpy(), [0.04, 0.96], axis=0) if len(points) else centres
    low, high = np.quantile(np.concatenate([bulk, centres])[:, :2], [0, 1], axis=0)
    reach = 0.56 * max((high - low).max(), 1e-6)

    figure, file = Figure((5, 5), dpi=160, facecolor="#16181d"), io.BytesIO()
    axes = figure.add_axes((0, 0, 1, 1), frameon=False, xticks=[], yticks=[])
    axes.scatter(points[:, 0], points[:, 1], c=colours.numpy(), s=3, linewidths=0)
    x, y = thin[:: 1 + len(thin) // _MOST_POINTS, :2].T
    axes.scatter(x, y, color=_THIN, s=2, linewidths=0)
    tints = [_SUSPECT if view in suspects else _CAMERA for view in survey.view_ids]
    axes.quiver(*centres[:, :2].T, *headings[:, :2].T, color=tints, scale=28, width=0.003, headwidth=4)
    axes.scatter(centres[:, 0], centres[:, 1], c=tints, s=12, edgecolors="black", linewidths=0.5)
    for number, view in enumerate(marks, start=1):
        disc, place = {"boxstyle": "circle", "facecolor": _MARK}, centres[survey.view_ids.index(view)]
        axes.text(place[0], place[1], str(number), bbox=disc, ha="center", va="center", size=11, weight="bold")
    x, y = (low + high) / 2
    axes.set(xlim=(x - reach, x + reach), ylim=(y - reach, y + reach))
    figure.savefig(file, format="jpeg", pil_kwargs={"quality": 88, "subsampling": 0})
    return data_uri("image/jpeg", file.getvalue())


def heat_map(errors: Float[Tensor, "height width"]) -> Image:
    return torch.from_numpy(colormaps["inferno"](errors.numpy() / FULL_ERROR)[..., :3])


def heat_scale() -> str:
    return embedded(heat_map(torch.linspace(0, FULL_ERROR, 128).expand(8, -1)), 128)


def tinted(image: Image, cells: Bool[Tensor, "rows columns"]) -> str:
    marked = functional.interpolate(cells[None, None].float().cpu(), image.shape[:2], mode="nearest-exact")[0, 0]
    return embedded(image.lerp(torch.tensor(_THIN), 0.5 * marked[..., None]), SMALL_SIDE)


def close_ups(place: Place, run: StoredRun) -> list[str]:
    """The whole photograph, a close-up of it and the same of the rendering, each with the zone ringed."""
    camera, view = run.training.views[place.worst_view].to("cpu"), Comparison.of(run, place.worst_view)
    local, (height, width) = camera.to_camera(place.centre), view.photograph.shape[:2]
    centre = camera.to_pixels(local[:2] / local[2])
    side = min(height, width, max(16, round(_CLOSE_UP * max(height, width))))
    radius = float((camera.focal_lengths.max() * place.radius / local[2]).clamp(0.15 * side, 0.45 * side))
    left, top = np.clip(centre.numpy() - side / 2, 0, (width - side, height - side)).astype(int)
    window = slice(top, top + side), slice(left, left + side)

    def with_ring(image: Image, middle: Tensor) -> str:
        scale = SMALL_SIDE / max(image.shape[:2])
        return embedded(ringed(resized(image, SMALL_SIDE), scale * middle, scale * radius, _RING), SMALL_SIDE)

    cropped = (
        with_ring(image[window], centre - torch.tensor([left, top])) for image in (view.photograph, view.rendered)
    )
    return [with_ring(view.photograph, centre), *cropped]
