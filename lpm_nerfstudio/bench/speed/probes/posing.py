"""`ns-train` on a capture without poses."""

import time
from pathlib import Path

import av

from lpm_nerfstudio.bench.speed.probes.ns_train import after_each_step, ns_train
from lpm_nerfstudio.capture.checks import check_count
from lpm_nerfstudio.capture.files import photographs_in
from lpm_nerfstudio.capture.images import read_header, read_image


def first_step(command: list[str]) -> dict:
    ends: list[dict] = []

    def note_time(step: int) -> None:
        ends.append({"first_step_at": time.time(), "cpu_seconds": time.process_time()})

    data = ns_train(command, lambda trainer: after_each_step(trainer, note_time)).pipeline.datamanager
    return ends[0] | {"registered": len({*data.train_dataset.image_filenames, *data.eval_dataset.image_filenames})}


def film(photographs: str, video: str) -> dict:
    """H.264, with one frame for each photograph in order of name."""
    paths = list(photographs_in(Path(photographs)))
    check_count(Path(photographs), len(paths))
    width, height = (side // 2 * 2 for side in read_header(paths[0]).size)
    with av.open(video, "w") as container:
        stream = container.add_stream("libx264", 2, {"crf": "16", "preset": "fast"})
        stream.codec_context.width, stream.codec_context.height = width, height
        for path in paths:
            container.mux(stream.encode(av.VideoFrame.from_image(read_image(path).convert("RGB"))))
        container.mux(stream.encode())
    return {}
