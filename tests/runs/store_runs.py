"""Stores a small run of each method that has none in the current format, for every later version to open.

    python tests/runs/store_runs.py

Run it after adding a method or raising `FORMAT_VERSION`. A run that has been released must never be remade.
"""

import json
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import run_faults as faults
import yaml
from run_commands import ALL_METHODS, SPACETIME, evaluate, folder_of, new_run, run

from lpm_nerfstudio.demo.scene import write_scene
from lpm_nerfstudio.plugin.runs.files import FORMAT_VERSION

CURRENT = Path(__file__).parent / "stored" / f"format-{FORMAT_VERSION}"
_SMALL = ["--pipeline.model.sh-degree", 1, "--pipeline.model.max-gs-num", 400]
_KEPT = ["nerfstudio_models", "cameras.pt", "dataparser_transforms.json"]


def capture_of(stored):
    return stored.with_name("moving-capture" if stored.name == SPACETIME else "capture")


def store(stored, scratch):
    """Stops just before a refinement, when the strategy has most to remember."""
    stop = faults.at_step(28, faults.receive, signal.SIGTERM)
    run(*new_run(capture_of(stored).absolute(), scratch, *_SMALL, method=stored.name), before=stop)
    trained = folder_of(scratch, stored.name)
    evaluate(trained, scratch / "scores.json").succeeded()
    psnr = json.loads((scratch / "scores.json").read_text())["results"]["psnr"]
    stored.mkdir()
    (stored / "scores.json").write_text(json.dumps({"psnr": psnr}) + "\n")
    for name in _KEPT:
        shutil.move(trained / name, stored)

    config = yaml.load((trained / "config.yml").read_text(), yaml.Loader)
    datamanager = config.pipeline.datamanager
    config.data = datamanager.data = datamanager.dataparser.data = Path("/moved/capture")
    config.output_dir = Path("outputs")
    (stored / "config.yml").write_text(yaml.dump(config))


def main():
    sys.path.append(str(Path(__file__).parents[1]))
    from moving_scenes import write_moving_capture

    if not (CURRENT / "capture").exists():
        write_scene(CURRENT / "capture", views=10, width=64, height=48, points=300, supersampling=1)
    if not (CURRENT / "moving-capture").exists():
        write_moving_capture(CURRENT / "moving-capture", cameras=4, instants=3)
    with tempfile.TemporaryDirectory() as scratch:
        for method in ALL_METHODS:
            if not (CURRENT / method).exists():
                store(CURRENT / method, Path(scratch))


if __name__ == "__main__":
    main()
