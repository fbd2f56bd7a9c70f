"""Takes the speed suite's measurements, one process at a time. Each is a record, and so is what it needs first."""

import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from lpm_nerfstudio import commands
from lpm_nerfstudio.bench import yardstick
from lpm_nerfstudio.bench.processes import call, default_threads, with_threads
from lpm_nerfstudio.bench.results import Record, publish
from lpm_nerfstudio.bench.speed import plan
from lpm_nerfstudio.bench.speed.plan import SIZES, Part, SizeName
from lpm_nerfstudio.bench.speed.tables import speed_tables
from lpm_nerfstudio.cache import cache_folder
from lpm_nerfstudio.commands import Training
from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.schedule import FULL_RUN

_METHOD = "splatfacto-lpm"
_ON_CPU = {"CUDA_VISIBLE_DEVICES": ""}
_SOURCE_STEPS = 3000
_MATCHED_SCENE = {"width": 160, "height": 120, "supersampling": 1}  # tracks cost the same at any resolution
_FIXED_GAUSSIANS = ("--pipeline.model.refine-every", plan.NEVER)
_INTERPOLATION_STEPS, _REFIT_STEPS, _FILM_SECONDS = 4, 50, 2


def probe(function: str, folder: Path, environment: dict[str, str], /, **arguments: object) -> dict:
    return call(f"{__package__}.{function}", folder, environment, **arguments)


@dataclass(frozen=True)
class Suite:
    output_dir: Path
    load_config: Path | None
    yardstick: Path | None
    fresh: bool
    threads: int = field(default_factory=default_threads)
    photographs: Path | None = None
    _taken: set[str] = field(default_factory=set)

    def run(self, parts: Sequence[Part], sizes: Sequence[SizeName]) -> None:
        self._check(parts)
        results: dict = {"threads": self.threads, "sizes": {size: {} for size in SIZES if size in sizes}}
        for part, measure in {"startup": self._startup, "poses": self._poses, "growth": self._growth}.items():
            if part in parts:
                results[part] = measure()
        by_size = {
            "matching": self._matching,
            "step": self._step,
            "kernels": self._kernels,
            "lpm": self._lpm,
            "hosts": self._hosts,
            "commands": self._commands,
        }
        for size, measured in results["sizes"].items():
            measured |= {part: measure(size) for part, measure in by_size.items() if part in parts}
        publish(self.output_dir, results, speed_tables(results))

    def _check(self, parts: Sequence[Part]) -> None:
        if self.load_config and not self.load_config.is_file():
            raise UserError(f"There is no file {self.load_config}. Give --load-config the config.yml of a trained run.")
        if self.yardstick:
            yardstick.checked(self.yardstick)
        if "commands" in parts:
            commands.require_ffmpeg()
        commands.make_folder(self.output_dir)

    @property
    def _environment(self) -> dict[str, str]:
        return _ON_CPU | with_threads(self.threads)

    def _prepared(self, name: str, inputs: dict, make: Callable[[Path], dict]) -> dict:
        """Takes the record of that name. `make` is given its folder."""

        def announce_and_make() -> dict:
            print(name, end=" ", flush=True)
            start, result = time.time(), make(self.output_dir / name)
            print(f"({time.time() - start:.0f} s)", flush=True)
            return result | {"made_at": start}

        return Record(self.output_dir / name, inputs).take(announce_and_make)

    def _measured(self, name: str, inputs: dict, measure: Callable[[Path], dict]) -> dict:
        """Like `_prepared`, for a timing: it depends on the threads, and --fresh takes it again."""
        if self.fresh and name not in self._taken:
            Record(self.output_dir / name, inputs).forget()
        self._taken.add(name)
        return self._prepared(name, {"threads": self.threads} | inputs, measure)

    def _scene(self, name: str, **settings: int) -> Path:
        def generate(folder: Path) -> dict:
            return probe("captures:generate", folder, self._environment, folder=folder / "scene", settings=settings)

        self._prepared(f"inputs/{name}", settings, generate)
        return self.output_dir / "inputs" / name / "scene"

    def _source(self) -> Path:
        """The config of the trained run that is replicated."""
        if self.load_config:
            return self.load_config.resolve()
        training = Training(_METHOD, self._scene("demo"), self.output_dir / "inputs/source", _SOURCE_STEPS)
        self._prepared("inputs/source", {"command": training.command}, lambda _: training.run(self._environment))
        return training.config

    def _replica(self, name: SizeName) -> dict:
        """Its folder, and when it was made, so that whatever was measured on an earlier one is taken again."""
        config, size = self._source(), SIZES[name]
        settings = {"config": config, "gaussians": size.gaussians, "width": size.width, "height": size.height}
        made = self._prepared(
            f"inputs/replica-{name}",
            settings | {"config_written": config.stat().st_mtime},
            lambda folder: probe("replicas:replicate", folder, self._environment, folder=folder, **settings),
        )
        return {"replica": self.output_dir / f"inputs/replica-{name}", "replica_made_at": made["made_at"]}

    def _first_step(self, scene: Path, folder: Path, environment: dict[str, str]) -> dict:
        training = Training(_METHOD, scene, folder, steps=1)
        training.clear()
        return probe("ns_train:time_first_step", folder, environment, command=training.command)

    def _startup(self) -> dict:
        scene = self._scene("demo")

        def measure(folder: Path) -> dict:
            with tempfile.TemporaryDirectory() as cache:
                environment = self._environment | {"LPM_CACHE_DIR": cache}
                cold = self._first_step(scene, folder, environment)
                repeats = [
                    self._first_step(scene, folder, environment) | probe("stopwatch:time_imports", folder, environment)
                    for _ in range(plan.STARTUP_REPEATS)
                ]
            figures = "first_step_seconds", "imported_seconds", "entry_point_seconds"
            warm = {figure: median(repeat[figure] for repeat in repeats) for figure in figures}
            return warm | {"cold_first_step_seconds": cold["first_step_seconds"]}

        return self._measured("startup", {}, measure)

    def _poses(self) -> dict:
        images = (self.photographs or self._scene("demo") / "images").absolute()

        def measure(folder: Path) -> dict:
            video, environment = folder / "video.mp4", self._environment
            probe("captures:film", folder, environment, photographs=images, video=video)
            baseline = {"photographs": images, "threads": self.threads}
            return {
                "photographs": self._first_step_without_poses(images, folder),
                "video": self._first_step_without_poses(video, folder),
                "exhaustive": probe("captures:time_exhaustive_pipeline", folder, environment, **baseline),
            }

        return self._measured("poses", {"images": images}, measure)

    def _first_step_without_poses(self, data: Path, folder: Path) -> dict:
        """The cache holds the compiled kernels and nothing else."""
        scene = self._scene("demo")
        self._measured("warm-up", {}, lambda folder: self._first_step(scene, folder, self._environment))
        with tempfile.TemporaryDirectory() as cache:
            shutil.copytree(commands.make_folder(cache_folder("kernels")), Path(cache, "kernels"))
            return self._first_step(data, folder, self._environment | {"LPM_CACHE_DIR": cache})

    def _matching(self, size: SizeName) -> dict:
        scene = self._scene(f"images-{SIZES[size].images}", views=SIZES[size].images, **_MATCHED_SCENE)
        return self._measured(
            f"{size}/matching", {"scene": scene}, lambda folder: self._first_step(scene, folder, self._environment)
        )

    def _training(self, name: str, size: SizeName, *flags: object, method: str = _METHOD) -> Training:
        parser = [word for key, value in plan.UNMOVED.items() for word in (f"--{key.replace('_', '-')}", value)]
        flags = (*flags, *plan.FULL_RESOLUTION, "nerfstudio-data", *parser)
        return Training(method, self._replica(size)["replica"], self.output_dir / name, FULL_RUN, flags)

    def _on_replica(self, function: str, training: Training, size: SizeName, threads: int, **settings: int) -> dict:
        def measure(folder: Path) -> dict:
            training.clear()
            arguments = {"command": training.command, "replica": training.data, **settings}
            return probe(function, folder, _ON_CPU | with_threads(threads), **arguments)

        inputs = self._replica(size) | settings | {"command": training.command, "threads": threads}
        return self._measured(str(training.output_dir.relative_to(self.output_dir)), inputs, measure)

    def _our_steps(self, size: SizeName, threads: int) -> tuple[Training, dict]:
        training = self._training(f"{size}/step-{threads}", size, *_FIXED_GAUSSIANS)
        counts = {"steps": SIZES[size].steps, "frames": SIZES[size].frames}
        return training, self._on_replica("training:time_steps", training, size, threads, **counts)

    def _step(self, size: SizeName) -> dict:
        results = {"one_thread": self._our_steps(size, 1)[1], "all_threads": self._our_steps(size, self.threads)[1]}
        if self.yardstick:
            replica = self._replica(size)
            arguments = {
                "yardstick": self.yardstick.resolve(),
                "steps": SIZES[size].steps,
                "frames": SIZES[size].frames,
            }
            environment = _ON_CPU | yardstick.ENVIRONMENT
            results["yardstick"] = self._measured(
                f"{size}/yardstick",
                arguments | replica,
                lambda folder: probe(
                    "yardstick:time_steps", folder, environment, replica=replica["replica"], **arguments
                ),
            )
        return results

    def _kernels(self, size: SizeName) -> dict:
        training = self._training(f"{size}/kernels", size, *_FIXED_GAUSSIANS)
        return self._on_replica("kernels:time_kernels", training, size, 1, steps=SIZES[size].steps)

    def _lpm(self, size: SizeName) -> dict:
        training = self._training(f"{size}/lpm", size)
        return self._on_replica("training:time_lpm", training, size, self.threads, steps=SIZES[size].lpm_steps)

    def _hosts(self, size: SizeName) -> dict:
        steps, results = -(-SIZES[size].steps // plan.HOST_CYCLE) * plan.HOST_CYCLE, {}
        for host, with_times in ({"plain": False} | plan.HOSTS).items():
            method = _METHOD if host == "plain" else f"{_METHOD}-{host}"
            training = self._training(f"{size}/host-{host}", size, *_FIXED_GAUSSIANS, method=method)
            settings = {"steps": steps, "frames": SIZES[size].frames, "with_times": with_times}
            results[host] = self._on_replica("training:time_host", training, size, self.threads, **settings)
        return results

    def _growth(self) -> dict:
        training = self._training("growth", "small", *_FIXED_GAUSSIANS)
        return self._on_replica("training:follow_memory", training, "small", self.threads, steps=plan.GROWTH_STEPS)

    def _commands(self, size: SizeName) -> dict:
        """They read the checkpoint that timing the steps left."""
        config = self._our_steps(size, self.threads)[0].config

        def measure(folder: Path) -> dict:
            def ours(command: str, file: str, *flags: object) -> commands.Command:
                return commands.own_command(command, config, folder / file, *flags)

            halved = "--max-gaussians", SIZES[size].gaussians // 2, "--refit-steps", _REFIT_STEPS
            film = commands.render_command(config, folder / "video.mp4", "--interpolation-steps", _INTERPOLATION_STEPS)
            chosen = {
                "eval": ["ns-eval", "--load-config", config, "--output-path", folder / "eval.json"],
                "render": film,
                "export": commands.export_command(config, folder),
                "page": ours("export", "page.html", "--clean", "--no-score"),
                "shrink": ours("export", "half.sog", *halved, "--no-score"),
                "film": ours("render", "film.mp4", "--path", "fly-through", "--seconds", _FILM_SECONDS),
                "mesh": ours("mesh", "mesh.glb"),
                "report": ours("report", "report.html"),
            }
            if SIZES[size].nerfstudio_export:
                chosen["nerfstudio_export"] = [
                    "ns-export",
                    "gaussian-splat",
                    "--load-config",
                    config,
                    "--output-dir",
                    folder,
                ]
            return {
                f"{name}_seconds": commands.run(command, folder / f"{name}.log", self._environment).seconds
                for name, command in chosen.items()
            }

        return self._measured(f"{size}/commands", self._replica(size), measure)
