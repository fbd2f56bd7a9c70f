"""Takes sharp, well-spread frames from a video."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import av
import av.filter
import cv2
import numpy as np
import torch
from av.codec.context import ThreadType
from PIL import Image

from lpm_nerfstudio.capture import colour
from lpm_nerfstudio.capture.checks import check_pixels
from lpm_nerfstudio.capture.files import file_digest, key_of
from lpm_nerfstudio.capture.progress import shown
from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.store import cached

VERSION = 3
"""Raise it when the same video would give other frames."""

STRIDE = 0.03
"""How far the picture moves from one frame taken to the next, as a share of its length."""
FEWEST_FRAMES, MOST_FRAMES = 40, 300
"""The stride shrinks or grows to keep within these."""
_TREMBLE = 0.004
"""Less motion than this is not counted until it has added up, or a pause would seem to travel."""
_SHARPNESS_LENGTH, _MOTION_LENGTH = 640, 160


@dataclass(frozen=True)
class Video:
    size: tuple[int, int]
    """Width and height as a player shows it."""
    frames: int
    """0 if the file does not say."""
    frames_per_second: float


@dataclass(frozen=True)
class Encoding:
    pixel_aspect: float
    """The width of a pixel over its height, which camcorders do not keep at 1."""
    primaries: int
    transfer: int


def describe_video(video: Path) -> Video:
    with _opened(video, threads=1) as (stream, encoding):
        if (frame := next(stream.container.decode(stream), None)) is None:  # type: ignore[attr-defined]
            raise _unreadable(video, "it has no frames")
        size = round(frame.width * encoding.pixel_aspect), frame.height
        return Video(size[::-1] if frame.rotation % 180 else size, stream.frames, float(stream.guessed_rate or 1))


def frames_of(video: Path) -> tuple[Path, tuple[int, ...]]:
    """A folder in the cache with the frames taken, upright, and their numbers in the video."""
    folder = cached("frames", key_of(VERSION, file_digest(video)), lambda folder: _extract(video, folder), hold=True)
    return folder, tuple(sorted(int(path.stem) for path in folder.glob("*.jpg")))


def choose_frames(travelled: np.ndarray, sharpness: np.ndarray) -> list[int]:
    """The sharpest frame of each stride. `travelled` is the motion up to each frame."""
    # A cut or a whip pan is one stride, however far it goes.
    travelled = np.diff(travelled, prepend=0).clip(max=STRIDE).cumsum()
    stride = np.clip(STRIDE, travelled[-1] / (MOST_FRAMES - 1), travelled[-1] / FEWEST_FRAMES) or STRIDE
    stretches = (travelled / stride + 1e-6).astype(int)
    groups = np.split(np.arange(len(travelled)), np.flatnonzero(np.diff(stretches)) + 1)
    return [int(group[sharpness[group].argmax()]) for group in groups]


def _extract(video: Path, folder: Path) -> None:
    travelled, sharpness = _survey(video)
    chosen = set(choose_frames(travelled, sharpness))
    if len(chosen) < 2:
        raise UserError(
            f"Nothing moves in {video}, so it tells nothing about depth. Film while walking round the subject."
        )
    for number, (frame, encoding) in enumerate(_watched(video, "Taking frames")):
        if number in chosen:
            pixels = (_top_field(frame) if frame.interlaced_frame else frame).to_ndarray(format="rgb24")
            square = Image.fromarray(pixels).resize((round(frame.width * encoding.pixel_aspect), frame.height))
            save_frame(square.rotate(frame.rotation, expand=True), encoding, folder / f"{number:07}.jpg")


def _top_field(frame: av.VideoFrame) -> av.VideoFrame:
    """The other field shows another instant. They must be parted before RGB, which would mix their colours."""
    graph = av.filter.Graph()
    source = graph.add_buffer(width=frame.width, height=frame.height, format=frame.format, time_base=frame.time_base)
    graph.link_nodes(source, graph.add("field", "top"), graph.add("buffersink")).configure()
    graph.vpush(frame)
    return graph.vpull()


def save_frame(image: Image.Image, encoding: Encoding, path: Path) -> None:
    colour.from_tags(image, encoding.primaries, encoding.transfer).save(path, quality=97, subsampling=0)


def _survey(video: Path) -> tuple[np.ndarray, np.ndarray]:
    flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    anchor, total, rows = None, 0.0, []
    for frame, _ in _watched(video, "Looking for sharp frames"):
        scale = min(1, _SHARPNESS_LENGTH / max(frame.width, frame.height))
        grey = frame.to_ndarray(
            width=round(frame.width * scale), height=round(frame.height * scale), format="gray", interpolation="AREA"
        )
        small = cv2.resize(grey, (_MOTION_LENGTH, _MOTION_LENGTH), interpolation=cv2.INTER_AREA)
        anchor = small if anchor is None else anchor
        shifts = flow.calc(anchor, small, None) * grey.shape[::-1] / max(grey.shape)  # type: ignore[call-overload]
        if (motion := np.linalg.norm(shifts, axis=-1).mean() / _MOTION_LENGTH) > _TREMBLE:
            anchor, total = small, total + motion
        rows.append((total, cv2.Laplacian(grey, cv2.CV_32F).var()))
    if not rows:
        raise _unreadable(video, "it has no frames")
    travelled, sharpness = np.transpose(rows)
    return travelled, sharpness


def _watched(video: Path, title: str) -> Iterator[tuple[av.VideoFrame, Encoding]]:
    return shown(decoded(video, torch.get_num_threads()), title, describe_video(video).frames or None)


def decoded(video: Path, threads: int) -> Iterator[tuple[av.VideoFrame, Encoding]]:
    with _opened(video, threads) as (stream, encoding):
        for frame in stream.container.decode(stream):  # type: ignore[attr-defined]
            yield frame, encoding


@contextmanager
def _opened(video: Path, threads: int) -> Iterator[tuple[av.VideoStream, Encoding]]:
    try:
        with av.open(video) as container:
            if not (stream := container.streams.best("video")):
                raise _unreadable(video, "it has no picture")
            assert isinstance(stream, av.VideoStream)
            codec = stream.codec_context
            pixel_aspect = float(stream.sample_aspect_ratio or 1)
            check_pixels(video, round(codec.width * max(1, pixel_aspect)), codec.height)
            codec.thread_type, codec.thread_count = ThreadType.AUTO, threads
            yield stream, Encoding(pixel_aspect, int(codec.color_primaries), int(codec.color_trc))
    except av.FFmpegError as error:
        raise _unreadable(video, str(error.strerror)) from None


def _unreadable(video: Path, cause: str) -> UserError:
    return UserError(f"{video} is cut short or not a video ({cause}). Copy it again from the camera.")
