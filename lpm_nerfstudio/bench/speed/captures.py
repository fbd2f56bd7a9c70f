"""The captures that the suite trains on, and the baseline for finding their poses."""

import tempfile
import time
from pathlib import Path

import av

from lpm_nerfstudio.capture.checks import check_count
from lpm_nerfstudio.capture.files import photographs_in
from lpm_nerfstudio.capture.images import read_header, read_image
from lpm_nerfstudio.demo.scene import write_scene


def time_exhaustive_pipeline(photographs: str, threads: int) -> dict:
    """pycolmap's three steps with their default settings."""
    import pycolmap

    start, cpu_start = time.time(), time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        database, limit = Path(folder, "database.db"), {"num_threads": threads}
        pycolmap.extract_features(database, photographs, extraction_options=pycolmap.FeatureExtractionOptions(limit))
        pycolmap.match_exhaustive(database, pycolmap.FeatureMatchingOptions(limit))
        models = pycolmap.incremental_mapping(database, photographs, folder, pycolmap.IncrementalPipelineOptions(limit))
    return {
        "seconds": time.time() - start,
        "cpu_seconds": time.process_time() - cpu_start,
        "registered": max((model.num_reg_images() for model in models.values()), default=0),
    }


def generate(folder: str, settings: dict[str, int]) -> dict:
    write_scene(Path(folder), **settings)
    return {}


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
