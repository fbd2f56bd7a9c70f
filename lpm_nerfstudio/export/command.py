"""What `ns-lpm export` does, from a run to a scored file."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.export.coordinates import Similarity, to_capture
from lpm_nerfstudio.export.formats import FORMATS, MAX_DEGREE, POSITION_BITS, Codec, Format, finest_spacing
from lpm_nerfstudio.export.refit import Objective
from lpm_nerfstudio.export.shrink import Limits, shrink
from lpm_nerfstudio.export.splats import Splats
from lpm_nerfstudio.plugin.output_file import output_file
from lpm_nerfstudio.plugin.stored_run import StoredRun

_FAINTEST_DRAWN = 1 / 255
_REFIT_SHARE = 1 / 3
_LONGEST_REFIT = 5000

Point = tuple[float, float, float]


@dataclass(frozen=True)
class Exported:
    splats: Splats
    """Read back from the file, in training's coordinates."""
    bytes: int


def export(
    run: StoredRun,
    path: Path,
    limits: Limits,
    *,
    coordinates: Literal["upright", "capture", "nerfstudio"] = "upright",
    origin: Point = (0, 0, 0),
    sh_degree: int = MAX_DEGREE,
    refit_steps: int | None = None,
) -> Exported:
    trained = Splats.of(run.gaussians)
    splats = trained[run.gaussians.opacities >= _FAINTEST_DRAWN].up_to_degree(sh_degree)
    if not len(splats):
        raise UserError(f"{run.folder} has no Gaussian that is opaque enough to draw. Train it for longer.")
    file_format = FORMATS[path.suffix.lower()]
    frame, spacing = _frame(run, file_format, coordinates, origin), finest_spacing(splats, run.training.views)
    _require_room(path, frame, splats, spacing, origin)
    with output_file(path) as file:
        codec = Codec(path.suffix.lower(), frame, spacing, run.training.antialiased)
        if splats.degree < trained.degree or not limits.admit(splats, codec):
            steps = min(round(_REFIT_SHARE * run.steps), _LONGEST_REFIT) if refit_steps is None else refit_steps
            print(f"Shrinking {len(splats):,} Gaussians, with a refit of {steps:,} steps.", flush=True)
            splats = shrink(splats, Objective.of(run), codec, limits, steps)
        file.write(contents := codec.encode(splats))
    return Exported(codec.decode(contents).to(splats.means.device), len(contents))


def describe(run: StoredRun, path: Path, exported: Exported) -> str:
    size, splats = exported.bytes, exported.splats
    when = "" if run.time is None else f" at time {run.time:.4g}"
    return (
        f"Wrote {path}{when}: {size / 1e6:.2f} MB ({size:,} bytes), {len(splats):,} of the run's "
        f"{len(run.gaussians.means):,} Gaussians, harmonics of degree {splats.degree}."
    )


def describe_scores(run: StoredRun, exported: Exported) -> str:
    try:
        written, trained = run.scores(exported.splats.activated()), run.scores(run.gaussians, by_host=True)
    except UserError as error:  # The file is good without its photographs.
        return f"Not scored. {error}"
    if not written:
        return f"Not scored: the run holds out no view{'' if run.time is None else ' of this instant'}."
    kind = "held-out" if run.holds_out else "training"
    return (
        f"On {len(run.scored)} {kind} views, as written: PSNR {written['psnr']:.2f} dB, "
        f"SSIM {written['ssim']:.4f}. The run itself: {trained['psnr']:.2f} dB, {trained['ssim']:.4f}."
    )


def _frame(run: StoredRun, file_format: Format, coordinates: str, origin: Point) -> Similarity:
    frame = file_format.upright if coordinates == "upright" else Similarity()
    if coordinates == "capture":
        frame = to_capture(run)
    return replace(frame, shift=frame.shift - np.array(origin))


def _require_room(path: Path, frame: Similarity, splats: Splats, spacing: float, origin: Point) -> None:
    """Far from zero, as georeferenced scenes are, neither format has the digits to tell Gaussians apart."""
    middle = frame.points(splats.means.median(0, keepdim=True).values)[0].cpu().numpy()
    if np.abs(middle).max() > 2 ** (POSITION_BITS - 2) * spacing * frame.scale:
        nearer = " ".join(f"{value:.0f}" for value in middle + origin)
        raise UserError(
            f"The scene would lie too far from zero for {path} to keep its detail. Export with --origin {nearer}, "
            "and place the file at that point."
        )
