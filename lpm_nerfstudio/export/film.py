"""What `ns-lpm render` does: a turntable or a fly-through, as an H.264 video."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, Literal

import av
import numpy as np
import torch

from lpm_nerfstudio.capture.progress import shown
from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.export.camera_paths import CameraPath, along, median_depth, route, route_length, turntable
from lpm_nerfstudio.export.cleaning import Selection, subject_of
from lpm_nerfstudio.plugin.output_file import output_file
from lpm_nerfstudio.plugin.stored_run import StoredRun
from lpm_nerfstudio.render.types import Gaussians

_TURNTABLE_SECONDS = 6
_SECONDS_PER_DEPTH, _FLIGHT_SECONDS = 2.0, (4, 120)
_BT709 = 1  # FFmpeg's number for the colours of HD video


def write_film(
    run: StoredRun,
    path: Path,
    selection: Selection,
    *,
    kind: Literal["turntable", "fly-through"] | None,
    size: tuple[int, int],
    seconds: float | None,
    fps: int,
    background: tuple[int, int, int],
) -> None:
    if run.time is not None and selection.clean and not selection.is_subject:
        raise UserError(f"The Gaussians of {run.folder} move, so each frame would need cleaning. Leave out --clean.")
    with output_file(path) as file:
        gaussians = selection.gaussians(run)
        box = selection.box or (None if kind == "fly-through" else subject_of(run))
        if kind == "turntable" and box is None:
            raise UserError(
                f"The cameras of {run.folder} do not look at one subject. Ask for --path fly-through, or give a box to "
                "go around with --obb-center, --obb-rotation and --obb-scale."
            )
        if kind == "fly-through" or box is None:
            kind, cameras = "fly-through", _flight(run, seconds, fps)
        else:
            frames = max(1, round(fps * (seconds or _TURNTABLE_SECONDS)))
            kind, cameras = (
                "turntable",
                turntable(box, run.training.views, frames, gaussians if selection.box else None),
            )
        pictures = _pictures(run, selection, gaussians, cameras, size, background)
        _encode(shown(pictures, "Rendering", len(cameras.positions)), file, size, fps)
    print(f"Wrote {path}: a {kind} of {len(cameras.positions) / fps:.1f} s, {path.stat().st_size / 1e6:.1f} MB.")


def _flight(run: StoredRun, seconds: float | None, fps: int) -> CameraPath:
    """It starts and ends at rest."""
    cameras = route(run.training.views, median_depth(run.dome.left_out_of(run.gaussians), run.training))
    seconds = seconds or float(np.clip(_SECONDS_PER_DEPTH * route_length(cameras), *_FLIGHT_SECONDS))
    frames = np.arange(max(1, round(fps * seconds)))
    distances = np.cumsum(np.minimum(frames, frames[::-1] + 1).clip(max=fps))
    return along(cameras, distances / max(distances[-1], 1))


@torch.no_grad()
def _pictures(
    run: StoredRun,
    selection: Selection,
    gaussians: Gaussians,
    cameras: CameraPath,
    size: tuple[int, int],
    background: tuple[int, int, int],
) -> Iterator[np.ndarray]:
    """A scene that moves plays once from start to end."""
    views = cameras.views(*size).to(gaussians.means.device)
    images = replace(run.training, views=views, background=gaussians.means.new_tensor(background) / 255)
    for index, time in enumerate(np.linspace(0, 1, len(views)).tolist()):
        if run.time is not None:
            gaussians = selection.cropped(run.at(time).gaussians)
        yield images.draw(gaussians, index).colour.mul(255).round_().byte().cpu().numpy()


def _encode(pictures: Iterable[np.ndarray], file: IO[bytes], size: tuple[int, int], fps: int) -> None:
    with av.open(file, "w", "mp4") as container:
        stream = container.add_stream("libx264", fps, {"crf": "18", "preset": "veryfast"})
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt, codec.thread_count = *size, "yuv420p", torch.get_num_threads()
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        for picture in pictures:
            frame = av.VideoFrame.from_ndarray(picture, "rgb24").reformat(format="yuv420p", dst_colorspace="ITU709")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
