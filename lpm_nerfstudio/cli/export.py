"""`ns-lpm export`, and its benchmark."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lpm_nerfstudio.errors import UserError


@dataclass
class Export:
    """Write a run as a .ply or an .spz, if need be within a size, and score the file as it was written."""

    load_config: Path
    """The run's config.yml, or its folder."""
    output_path: Path
    """The file to write. Its suffix chooses the format: .ply, or .spz for the web."""
    coordinates: Literal["upright", "capture", "nerfstudio"] = "upright"
    """upright: centred, and the way up that the format's viewers expect. capture: those that the capture came in.
    nerfstudio: centred with z up, as ns-export writes."""
    origin: tuple[float, float, float] = (0, 0, 0)
    """The point, in those coordinates, that becomes zero in the file. Georeferenced captures need one."""
    max_megabytes: float | None = None
    """The most that the file may take, in millions of bytes. It is reached by pruning and a short refit."""
    max_gaussians: int | None = None
    """The most Gaussians that the file may hold, reached in the same way. Fewer are quicker to draw."""
    sh_degree: Literal[0, 1, 2, 3] = 3
    """The highest degree of view-dependent colour to keep. Lowering it is followed by a refit."""
    refit_steps: int | None = None
    """The length of the refit. By default a third of the run's, and at most 5,000. With 0 it only prunes."""
    score: bool = True
    """Render the held-out views from the file, and print its PSNR and SSIM."""
    time: float | None = None
    """For a scene that moves, the instant to write: from 0, the capture's first and the default, to 1, its last."""
    frames: int | None = None
    """For a scene that moves, writes this many numbered files, evenly spaced from the first instant to the last."""

    def main(self) -> None:
        self._check()
        from lpm_nerfstudio.export.command import describe, describe_scores, export
        from lpm_nerfstudio.export.shrink import Limits
        from lpm_nerfstudio.plugin.stored_run import StoredRun

        whole = StoredRun(self.load_config.expanduser())
        for time, path in self._files():
            run = whole if time is None else whole.at(time)
            exported = export(
                run,
                path,
                Limits(1e6 * (self.max_megabytes or math.inf), self.max_gaussians or math.inf),
                coordinates=self.coordinates,
                origin=self.origin,
                sh_degree=self.sh_degree,
                refit_steps=self.refit_steps,
            )
            print(describe(run, path, exported), flush=True)
            if self.score:
                print(describe_scores(run, exported))

    def _files(self) -> list[tuple[float | None, Path]]:
        path = self.output_path.expanduser()
        if self.frames is None:
            return [(self.time, path)]
        last = max(1, self.frames - 1)
        return [(frame / last, path.with_stem(f"{path.stem}_{frame:05}")) for frame in range(self.frames)]

    def _check(self) -> None:
        if self.output_path.suffix.lower() not in (".ply", ".spz"):
            raise UserError(f"The suffix of {self.output_path} names no format. End --output-path in .ply or .spz.")
        _require_positive({"--max-megabytes": self.max_megabytes, "--max-gaussians": self.max_gaussians})
        _require_positive({"--frames": self.frames})
        if self.time is not None and self.frames is not None:
            raise UserError("--time writes one instant and --frames a sequence. Leave out one of them.")
        if self.time is not None and not 0 <= self.time <= 1:
            raise UserError(f"--time is {self.time}. Give a share of the capture's length, from 0 to 1.")
        if self.refit_steps is not None and self.refit_steps < 0:
            raise UserError(f"--refit-steps is {self.refit_steps}. Ask for 0 or more.")
        if not all(map(math.isfinite, self.origin)):
            raise UserError(f"--origin is {self.origin}. Give three finite numbers.")


@dataclass
class ExportBench:
    """Compare a shrunken .spz with stock Splatfacto's .ply, in bytes, frame rate and held-out PSNR."""

    data: Path
    """The folder that holds the scenes, each in a folder of its name."""
    protocol: str = "quick"
    """As for `ns-lpm bench quality`, whose finished runs are used again. It needs a method called stock."""
    method: str = "lpm"
    """Which of the protocol's methods to shrink."""
    scenes: tuple[str, ...] = ()
    """By default, the protocol's."""
    seeds: tuple[int, ...] = ()
    """By default, the protocol's."""
    byte_share: float = 0.05
    """The most that the .spz may take, as a share of stock's .ply."""
    gaussian_share: float = 0.3
    """The most Gaussians that it may hold, as a share of stock's."""
    runs_dir: Path | None = None
    """The --output-dir of `ns-lpm bench quality`. By default, outputs/bench/ and the protocol's name."""
    jobs: int = 1
    """The --jobs of `ns-lpm bench quality`. Runs made with another number are trained again."""
    output_dir: Path = Path("outputs/bench/export")
    """Where the files, results.json and results.md go."""

    def main(self) -> None:
        _require_positive(
            {"--byte-share": self.byte_share, "--gaussian-share": self.gaussian_share, "--jobs": self.jobs}
        )
        from lpm_nerfstudio.bench.export import STOCK, Target, measure
        from lpm_nerfstudio.bench.protocol import read_protocol

        protocol = read_protocol(self.protocol).restricted(self.scenes, (STOCK, self.method), self.seeds)
        runs, target = (
            self.runs_dir or Path("outputs/bench", protocol.name),
            Target(self.byte_share, self.gaussian_share),
        )
        measure(protocol, self.method, target, self.data, runs, self.jobs, self.output_dir)


def _require_positive(flags: dict[str, float | None]) -> None:
    for flag, value in flags.items():
        if value is not None and not value > 0:
            raise UserError(f"{flag} is {value}. Ask for more than 0, or leave it out.")
