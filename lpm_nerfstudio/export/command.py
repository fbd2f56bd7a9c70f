"""What `ns-lpm export` does, from a run to a scored file."""

import itertools
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.export.camera_paths import CameraPath, along, median_depth, route, turntable
from lpm_nerfstudio.export.cleaning import Selection, subject_of
from lpm_nerfstudio.export.coordinates import Z_UP_TO_Y_DOWN, Z_UP_TO_Y_UP, Placement, Similarity, write_place
from lpm_nerfstudio.export.formats import Y_DOWN, Codec, finest_spacing
from lpm_nerfstudio.export.page import make_page
from lpm_nerfstudio.export.shrink import Limits, shrink, tiled
from lpm_nerfstudio.export.sky import with_sky_in_range
from lpm_nerfstudio.plugin.output_file import output_file
from lpm_nerfstudio.plugin.refit import Objective, default_steps, viewers_differ
from lpm_nerfstudio.plugin.stored_run import StoredRun
from lpm_nerfstudio.render.types import Gaussians

_MOST_TILES = 500_000
_COARSEST_MIN_SCALE = 3
"""In spacings of positions, which makes it under half a pixel."""


@dataclass(frozen=True)
class Settings:
    selection: Selection = Selection()  # noqa: RUF009  It is frozen, like the next two.
    placement: Placement = Placement()  # noqa: RUF009
    limits: Limits = Limits()  # noqa: RUF009
    sh_degree: int = 3
    refit_steps: int | None = None
    title: str | None = None
    background: tuple[int, int, int] | None = None


@dataclass(frozen=True)
class Exported:
    selected: Gaussians
    """The run's own, after cropping and cleaning."""
    gaussians: Gaussians
    """Read back from the file, in training's coordinates."""
    antialiased: bool
    bytes: int


def export(run: StoredRun, path: Path, settings: Settings) -> Exported:
    suffix, limits = path.suffix.lower(), settings.limits
    with output_file(path) as file:
        selected = settings.selection.gaussians(run)
        if suffix == ".html":
            start = _opening_view(run, settings.selection, selected)
            to_page = Similarity(shift=-start.targets[0]).then(Z_UP_TO_Y_UP)
            codec = Codec(".sog", to_page, run.training.views, finest_spacing(selected, run.training.views))
            title, background = settings.title or path.stem, settings.background or background_of(run)
            page = partial(make_page, title=title, background=background, start=start, to_page=to_page)
            limits = replace(limits, bytes=(limits.bytes - len(page(b""))) * 3 / 4 - 3)  # as base64
        else:
            codec = _codec(run, selected, suffix, settings.placement)
        run, in_range, codec = with_sky_in_range(run, selected, codec)
        contents = codec.encode(_fitted(run, in_range, codec, replace(settings, limits=limits)))
        size = file.write(page(contents) if suffix == ".html" else contents)
    if suffix != ".html":
        write_place(run, codec.to_file, path)
    return Exported(selected, codec.decode(contents), codec.antialiased, size)


def frame_path(path: Path, frame: int) -> Path:
    return path.with_stem(f"{path.stem}_{frame:05}")


def remove_later_frames(path: Path, count: int) -> None:
    """Players would take the end of an earlier, longer sequence for part of this one."""
    for stale in itertools.takewhile(Path.is_file, (frame_path(path, frame) for frame in itertools.count(count))):
        stale.unlink()
        stale.with_name(stale.name + ".geojson").unlink(missing_ok=True)
        print(f"Removed {stale}, a frame of an earlier sequence.")


def background_of(run: StoredRun) -> tuple[int, int, int]:
    red, green, blue = (round(255 * value) for value in run.training.background.tolist())
    return red, green, blue


def describe(run: StoredRun, path: Path, exported: Exported) -> str:
    size, gaussians = exported.bytes, exported.gaussians
    when = "" if run.time is None else f" at time {run.time:.4g}"
    return (
        f"Wrote {path}{when}: {size / 1e6:.2f} MB ({size:,} bytes), {len(gaussians):,} of the run's "
        f"{len(run.gaussians):,} Gaussians, harmonics of degree {gaussians.sh_degree}."
    )


def describe_scores(run: StoredRun, exported: Exported, is_cropped: bool) -> str:
    """A crop is scored on the pixels that it covers, and the run on the same ones."""
    within = exported.selected if is_cropped else None
    try:
        written = run.scores(exported.gaussians, antialiased=exported.antialiased, within=within)
        trained = run.scores(run.gaussians, by_host=True, within=within)
    except UserError as error:  # The file is good without its photographs.
        return f"Not scored. {error}"
    if not written:
        return f"Not scored: the run holds out no view of {'it' if run.time is None else 'this instant'}."
    views = f"{len(run.scored)} {'held-out' if run.holds_out else 'training'} views"
    return (
        f"On {'what the crop covers in ' if is_cropped else ''}{views}, as written: PSNR {written['psnr']:.2f} dB, "
        f"SSIM {written['ssim']:.4f}. The run itself: {trained['psnr']:.2f} dB, {trained['ssim']:.4f}."
    )


def _codec(run: StoredRun, gaussians: Gaussians, suffix: str, placement: Placement) -> Codec:
    to_file = placement.to_file(run, Z_UP_TO_Y_DOWN if suffix in Y_DOWN else Z_UP_TO_Y_UP)
    views, spacing = run.training.views, finest_spacing(gaussians, run.training.views)
    middle = to_file.points(gaussians.means.median(0, keepdim=True).values)[0].cpu().numpy()
    codec = Codec(suffix, to_file, views, spacing, run.training.antialiased and suffix == ".spz")
    placement.require_detail(middle, codec.reach / 2)
    if codec.scale_range[0] > _COARSEST_MIN_SCALE * spacing:
        raise _out_of_range("small", placement.scale * 1000)
    return codec


def _fitted(run: StoredRun, selected: Gaussians, codec: Codec, settings: Settings) -> Gaussians:
    """Gaussians that the format can hold, that a viewer draws as the run does, and that are within the limits."""
    gaussians = selected.up_to_degree(settings.sh_degree)
    if is_too_large := bool(selected.scales.max() > codec.scale_range[1]):
        tiles = tiled(gaussians, codec.scale_range[1], len(selected) + _MOST_TILES)
        if tiles is None:
            raise _out_of_range("large", settings.placement.scale / 1000)
        gaussians = tiles
    if shrinks := gaussians.sh_degree < selected.sh_degree or not settings.limits.admit(gaussians, codec):
        task = f"Shrinking {len(gaussians):,} Gaussians"
    elif is_too_large:
        task = "Splitting the Gaussians that are too large for an .spz at this --scale"
    elif viewers_differ(run, selected, codec.antialiased):
        task = "Converting the Gaussians to those that viewers draw"
    else:
        return gaussians
    steps = default_steps(run) if settings.refit_steps is None else settings.refit_steps
    print(f"{task}, with a refit of {steps:,} steps.", flush=True)
    # The photographs show what a crop leaves out.
    if shrinks and settings.selection.box is None:
        objective = Objective.photographs(run, codec.antialiased)
    else:
        objective = Objective.renderings(run, selected, codec.antialiased)
    return shrink(gaussians, objective, codec, settings.limits, steps)


def _out_of_range(how: str, scale: float) -> UserError:
    return UserError(
        f"In these units the Gaussians are too {how} for an .spz. Export with --scale {scale:g}, or as a .sog or .ply."
    )


def _opening_view(run: StoredRun, selection: Selection, selected: Gaussians) -> CameraPath:
    views = run.training.views
    if box := selection.box or subject_of(run):
        return turntable(box, views, 1, selected if selection.box else None)
    return along(route(views, median_depth(run.dome.left_out_of(selected), run.training)), np.array([0.5]))
