"""`ns-lpm export`, `render` and `mesh`, which make something from a run, and the export's benchmark."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from lpm_nerfstudio.errors import UserError

if TYPE_CHECKING:
    from lpm_nerfstudio.export.cleaning import Selection
    from lpm_nerfstudio.export.coordinates import Placement
    from lpm_nerfstudio.plugin.stored_run import StoredRun

Point = tuple[float, float, float]

_LARGEST_SIDE, _LONGEST_FILM, _HIGHEST_FPS = 8192, 3600, 240


@dataclass
class _FromRun:
    load_config: Path
    """The run's config.yml, or its folder."""
    output_path: Path
    """The file to write. Its suffix chooses the format."""

    def _require_suffix(self, *suffixes: str) -> None:
        if self.output_path.suffix.lower() not in suffixes:
            choices = ", ".join(suffixes[:-1]) + " or " * (len(suffixes) > 1) + suffixes[-1]
            raise UserError(f"The suffix of {self.output_path} names no format. End --output-path in {choices}.")

    def _open(self) -> "StoredRun":
        from lpm_nerfstudio.plugin.stored_run import StoredRun

        return StoredRun(self.load_config.expanduser())


@dataclass
class _Placed(_FromRun):
    coordinates: Literal["upright", "capture", "nerfstudio"] = "upright"
    """upright: centred, the way up that the format's viewers expect, and in metres if the capture's scale is known.
    capture: those that the capture came in. nerfstudio: centred with z up, as ns-export writes."""
    origin: Point = (0, 0, 0)
    """The point, in those coordinates, that becomes zero in the file. Georeferenced coordinates need one."""
    scale: float = 1.0
    """Multiplies every length, after --origin. 0.001 turns millimetres into metres."""

    def _placement(self) -> "Placement":
        _require_finite({"--origin": self.origin})
        _require_positive({"--scale": self.scale})
        from lpm_nerfstudio.export.coordinates import Placement

        return Placement(self.coordinates, self.origin, self.scale)


@dataclass
class _Cropped(_FromRun):
    subject: bool = False
    """Keep only the object that the cameras look at, and clean it."""
    obb_center: Point | None = None
    """Keep only the Gaussians centred in a box, given as for ns-export and as the viewer shows it: its centre."""
    obb_rotation: Point | None = None
    """The box's roll, pitch and yaw, in radians. By default it is not turned."""
    obb_scale: Point | None = None
    """The lengths of the box's sides."""
    clean: bool = False
    """Remove floaters, and the Gaussians that no training view shows."""
    background_color: str | None = None
    """Behind the scene in a page or a video: a name such as white, or "#rrggbb". By default, the run's."""

    def _check_crop(self) -> None:
        box = {"--obb-center": self.obb_center, "--obb-rotation": self.obb_rotation, "--obb-scale": self.obb_scale}
        _require_finite(box)
        if any(box.values()) and self.subject:
            raise UserError("--subject finds a box, and --obb-center and --obb-scale give one. Leave out one of them.")
        if any(box.values()) and not (self.obb_center and self.obb_scale):
            raise UserError("A box needs both --obb-center and --obb-scale.")
        if self.obb_scale and min(self.obb_scale) <= 0:
            raise UserError(f"--obb-scale is {self.obb_scale}. Give three lengths above 0.")

    def _selection(self, run: "StoredRun") -> "Selection":
        from lpm_nerfstudio.export.cleaning import Selection
        from lpm_nerfstudio.subject import Box

        if self.subject:
            return Selection.of_subject(run)
        if self.obb_center and self.obb_scale:
            return Selection(Box(self.obb_center, self.obb_rotation or (0, 0, 0), self.obb_scale), clean=self.clean)
        return Selection(clean=self.clean)

    def _background(self) -> tuple[int, int, int] | None:
        from PIL.ImageColor import getrgb

        try:
            colour = None if self.background_color is None else getrgb(self.background_color)[:3]
            bytes(colour or ())  # getrgb lets through rgb(300, 0, 0)
        except ValueError:
            raise UserError(f'--background-color is {self.background_color}. Give a name or "#rrggbb".') from None
        return colour


@dataclass
class Export(_Placed, _Cropped):
    """Write a run as a .ply, .spz, .sog, .glb or .html page; crop, clean and shrink it; and score the file."""

    max_megabytes: float | None = None
    """The most that the file may take, in millions of bytes. It is reached by pruning and a short refit."""
    max_gaussians: int | None = None
    """The most Gaussians that the file may hold, reached in the same way. Fewer are quicker to draw."""
    sh_degree: Literal[0, 1, 2, 3] = 3
    """The highest degree of view-dependent colour to keep. Lowering it is followed by a refit."""
    refit_steps: int | None = None
    """The length of a refit. By default a third of the run's, from 500 to 5,000. With 0 it only prunes."""
    title: str | None = None
    """Of an .html page. By default, the file's name."""
    score: bool = True
    """Render the held-out views from the file, and print its PSNR and SSIM."""
    time: float | None = None
    """For a scene that moves, the instant to write: from 0, the capture's first and the default, to 1, its last."""
    frames: int | None = None
    """For a scene that moves, writes this many numbered files, evenly spaced from the first instant to the last."""

    def main(self) -> None:
        self._check()
        background, placement = self._background(), self._placement()
        from lpm_nerfstudio.export import command
        from lpm_nerfstudio.export.shrink import Limits

        whole, path = self._open(), self.output_path.expanduser()
        selection = self._selection(whole)
        limits = Limits(1e6 * (self.max_megabytes or math.inf), self.max_gaussians or math.inf)
        settings = command.Settings(
            selection, placement, limits, self.sh_degree, self.refit_steps, self.title, background
        )
        files = [(self.time, path)]
        if self.frames is not None:
            files = [(i / max(1, self.frames - 1), command.frame_path(path, i)) for i in range(self.frames)]
        for time, file in files:
            run = whole if time is None else whole.at(time)
            exported = command.export(run, file, settings)
            print(command.describe(run, file, exported), flush=True)
            if self.score:
                print(command.describe_scores(run, exported, is_cropped=selection.box is not None))
        if self.frames is not None:
            command.remove_later_frames(path, self.frames)

    def _check(self) -> None:
        self._require_suffix(".ply", ".spz", ".sog", ".glb", ".html")
        self._check_crop()
        _require_positive({"--max-megabytes": self.max_megabytes, "--max-gaussians": self.max_gaussians})
        _require_positive({"--frames": self.frames})
        if self.output_path.suffix.lower() == ".html":
            if (self.coordinates, self.origin, self.scale) != ("upright", (0, 0, 0), 1):
                raise UserError("A page is always upright and centred. Leave out --coordinates, --origin and --scale.")
        elif self.title is not None or self.background_color is not None:
            raise UserError(
                "Only an .html page has a title and a background. Leave out --title and --background-color."
            )
        if self.time is not None and self.frames is not None:
            raise UserError("--time writes one instant and --frames a sequence. Leave out one of them.")
        if self.time is not None and not 0 <= self.time <= 1:
            raise UserError(f"--time is {self.time}. Give a share of the capture's length, from 0 to 1.")
        if self.refit_steps is not None and self.refit_steps < 0:
            raise UserError(f"--refit-steps is {self.refit_steps}. Ask for 0 or more.")


@dataclass
class Render(_Cropped):
    """Make an .mp4 of a run: a turntable of its subject, or a fly-through along the capture."""

    path: Literal["turntable", "fly-through"] | None = None
    """By default a turntable, unless the cameras look at no one subject."""
    seconds: float | None = None
    """By default 6 for a turntable, and from 4 to 120 for a fly-through, by its length."""
    fps: int = 30
    """Frames a second."""
    width: int = 1280
    """In pixels."""
    height: int = 720
    """In pixels."""

    def main(self) -> None:
        self._require_suffix(".mp4")
        self._check_crop()
        _require_positive({"--seconds": self.seconds}, _LONGEST_FILM)
        _require_positive({"--fps": self.fps}, _HIGHEST_FPS)
        _require_positive({"--width": self.width, "--height": self.height}, _LARGEST_SIDE)
        if self.width % 2 or self.height % 2:
            raise UserError(f"The video would be {self.width} by {self.height}. Give an even --width and --height.")
        background = self._background()
        from lpm_nerfstudio.export.command import background_of
        from lpm_nerfstudio.export.film import write_film

        run = self._open()
        write_film(
            run,
            self.output_path.expanduser(),
            self._selection(run),
            kind=self.path,
            size=(self.width, self.height),
            seconds=self.seconds,
            fps=self.fps,
            background=background or background_of(run),
        )


@dataclass
class Mesh(_Placed):
    """Fuse a run's depth into a coloured .ply, .obj or .glb mesh. splatfacto-lpm-2dgs gives the best."""

    voxel_size: float | None = None
    """In the file's units. By default two pixels at the median depth, if --max-voxels allows."""
    max_depth: float | None = None
    """Surfaces further than this from a camera are left out. By default 2.5 times the median depth."""
    max_voxels: int = 30_000_000
    """Bounds the memory. Only voxels near the surface count."""

    def main(self) -> None:
        self._require_suffix(".ply", ".obj", ".glb")
        _require_positive({"--voxel-size": self.voxel_size, "--max-depth": self.max_depth})
        _require_positive({"--max-voxels": self.max_voxels})
        placement = self._placement()
        from lpm_nerfstudio.export.mesh import write_mesh

        write_mesh(
            self._open(),
            self.output_path.expanduser(),
            placement,
            voxel_size=self.voxel_size,
            max_depth=self.max_depth,
            max_voxels=self.max_voxels,
        )


@dataclass
class ExportBench:
    """Compare a shrunken .sog with stock Splatfacto's .ply, in bytes, frame rate and held-out PSNR."""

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
    byte_share: float = 0.025
    """The most that the .sog may take, as a share of stock's .ply."""
    gaussian_share: float = 0.25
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


def _require_positive(flags: dict[str, float | None], most: float = math.inf) -> None:
    for flag, value in flags.items():
        if value is not None and not (0 < value <= most and math.isfinite(value)):
            limit = f" and at most {most:,}" if most < math.inf else ""
            raise UserError(f"{flag} is {value}. Ask for a finite number above 0{limit}, or leave it out.")


def _require_finite(flags: dict[str, Point | None]) -> None:
    for flag, point in flags.items():
        if not all(map(math.isfinite, point or ())):
            raise UserError(f"{flag} is {point}. Give three finite numbers.")
