"""The yardstick: a folder outside the project whose `stock.py` trains unmodified Splatfacto on one core."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

from lpm_nerfstudio import commands
from lpm_nerfstudio.bench.processes import with_threads
from lpm_nerfstudio.cache import cache_folder
from lpm_nerfstudio.errors import UserError

ENVIRONMENT = {
    **with_threads(1),
    "NUMBA_CACHE_DIR": str(cache_folder("yardstick")),
    "PYTHONDONTWRITEBYTECODE": "1",  # its folder is not ours to write in
}


def checked(folder: Path) -> Path:
    if not (folder / "stock.py").is_file():
        raise UserError(f"{folder} has no stock.py. Give --yardstick the folder that holds it.")
    return folder.resolve()


@dataclass(frozen=True)
class YardstickTraining:
    """Stands in for `commands.Training`. It always halves the images."""

    yardstick: Path
    data: Path
    output_dir: Path
    steps: int
    seed: int

    @property
    def command(self) -> list[str]:
        return commands.words([sys.executable, self.yardstick / "stock.py", self.data, self.steps, self.seed])

    def run(self) -> dict:
        log = self.output_dir / "train.log"
        usage = commands.run(self.command, log, ENVIRONMENT)
        printed = json.loads([line for line in log.read_text("utf-8").splitlines() if line.startswith("{")][-1])
        return {name: printed[name] for name in ("psnr", "ssim", "gaussians", "steps")} | {
            "train_seconds": printed["cpu_seconds"],
            "wall_seconds": usage.seconds,
            "peak_bytes": usage.peak_bytes,
        }
