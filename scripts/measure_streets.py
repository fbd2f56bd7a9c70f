"""Prints the table of long captures in docs/results.md: python scripts/measure_streets.py OUTPUT_DIR"""

import argparse
import os
from pathlib import Path

from lpm_nerfstudio.bench.results import table
from lpm_nerfstudio.commands import Training
from reference.street import write_street


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("--photographs", type=int, nargs="+", default=[100, 3000])
    parser.add_argument("--steps-each", type=int, default=10)
    options, rows = parser.parse_args(), []
    for count in options.photographs:
        folder = options.output_dir / str(count)
        scene, before = write_street(folder / "scene", count), sum(os.times()[2:4])
        run = Training("splatfacto-lpm", scene, folder, options.steps_each * count).run()
        costs = [f"{sum(os.times()[2:4]) - before:.0f}", f"{run['peak_bytes'] / 2**20:,.0f}"]
        rows.append([f"{count:,}", f"{run['psnr']:.2f}", f"{run['gaussians']:,}", *costs])
    print(table(["photographs", "PSNR", "Gaussians", "CPU seconds", "peak MiB"], rows))


if __name__ == "__main__":
    main()
