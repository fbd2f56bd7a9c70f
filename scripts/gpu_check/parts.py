"""The parts of the check. Each job has a process of its own, and one that fails stops no other."""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from gpu_check.kit import CHECKOUT, Kit, entry_points
from gpu_check.targets import describe, targets
from lpm_nerfstudio.bench.processes import call
from lpm_nerfstudio.bench.speed.plan import FULL_RESOLUTION
from lpm_nerfstudio.commands import Training, make_folder
from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.schedule import FULL_RUN

PARTS = ("build", "loss", "hosts", "stock", "mcmc", "lpm", "profile")
_WITHOUT_LPM = "--pipeline.model.lpm.enabled", False
_PHOTOGRAPHS_ON_HOST = "--pipeline.datamanager.cache-images", "cpu"
_SHORT_RUN = 0.1  # of the steps: a tenth of the time, even where a step costs the same whatever its Gaussians
_LOG_LINES = 60


@dataclass(frozen=True)
class Scale:
    device: str
    steps: int
    host_steps: int
    resolution: float
    """A factor on the scene's. Profiles are at twice that."""
    sizes: list[int]
    interval: int
    """The steps between a profile's refinements."""


FULL = Scale("cuda", FULL_RUN, host_steps=1500, resolution=1, sizes=[1_000_000, 3_000_000], interval=200)
REHEARSAL = Scale("cpu", 300, host_steps=100, resolution=0.125, sizes=[10_000, 30_000], interval=20)


class Check:
    def __init__(self, kit: Kit, scale: Scale, output: Path) -> None:
        self._kit, self._scale, self._output = kit, scale, output
        self._work = CHECKOUT / "outputs/gpu-check"
        self._environment = kit.unpacked(make_folder(self._work))
        if scale.device == "cpu":
            architecture = os.environ.get("TORCH_CUDA_ARCH_LIST", "9.0")
            self._environment |= {"CUDA_VISIBLE_DEVICES": "", "TORCH_CUDA_ARCH_LIST": architecture}
        self._failed: list[str] = []

    def run(self, parts: list[str]) -> None:
        machine = call(f"{__package__}.build:describe_machine", self._work / "machine", self._environment)
        if self._scale.device == "cuda" and machine["gpu"] is None:
            raise UserError("torch finds no GPU. To try the check on the CPU, add ARGS=--rehearse.")
        self._results = self._earlier_results(
            {"machine": machine, "scale": asdict(self._scale), "scene": self._scene()}
        )
        if self._scale.device == "cuda" or "build" in parts:
            self._job("build", "build:build")  # first, so that no other job's time includes it
        for part in PARTS[1:] if not self._failed else ():
            if part in parts:
                getattr(self, f"_{part}")()
        print(*map(describe, self._results["targets"]), f"Written to {self._output}.", sep="\n")
        if self._scale.device == "cpu":
            print("This was a rehearsal, and its figures say nothing about a GPU.")
        if self._failed:
            raise UserError(f"These failed: {', '.join(self._failed)}. {self._output} says how.")

    def _scene(self) -> dict[str, int]:
        images = list(self._kit.scene.glob("*.jpg"))
        return {"images": len(images), "bytes": sum(path.stat().st_size for path in images)}

    def _earlier_results(self, conditions: dict) -> dict:
        """Figures from another machine, scale or scene would not compare, so their file is set aside."""
        with suppress(KeyError, OSError, TypeError, ValueError):
            earlier = json.loads(self._output.read_text())
            if all(earlier[name] == value for name, value in conditions.items()):
                return earlier
        if self._output.is_file():
            aside = self._output.with_stem(f"{self._output.stem}-{self._output.stat().st_mtime_ns}")
            print(f"Earlier results were taken under other conditions, and are now in {self._output.rename(aside)}.")
        return conditions | {"targets": [], "jobs": {}}

    def _job(self, name: str, function: str, **arguments: Any) -> None:
        print(f"Running {name}.", flush=True)
        folder, jobs = self._work / name, self._results["jobs"]
        try:
            result = call(f"{__package__}.{function}", folder, self._environment, **arguments)
        except UserError as error:
            print(error, flush=True)
            result = {"error": (folder / "call.log").read_text(errors="replace").splitlines()[-_LOG_LINES:]}
        if "error" in result or result.get("beyond_tolerance"):
            self._failed.append(name)
        if name == "build" and "seconds" in result:  # Later parts only load it.
            result["seconds"] = max(result["seconds"], jobs.get(name, {}).get("seconds", 0))
        jobs[name] = result
        self._results["targets"] = targets(jobs, self._scale.sizes)
        (make_folder(self._output.parent) / self._output.name).write_text(json.dumps(self._results, indent=1))

    def _train(
        self,
        name: str,
        method: str,
        steps: int,
        *flags: object,
        job: str = "training:train",
        zoom: int = 1,
        **rest: Any,
    ) -> Training:
        device = "--machine.device-type", self._scale.device
        resolution = "--pipeline.datamanager.camera-res-scale-factor", zoom * self._scale.resolution
        training = Training(method, self._kit.scene, self._work / name, steps, [*device, *resolution, *flags])
        training.clear()
        self._job(name, job, command=training.command, scene=self._kit.scene, **rest)
        return training

    def _loss(self) -> None:
        height, width = (round(side * self._scale.resolution) for side in (1080, 1920))
        self._job("loss", "profiling:time_loss", device=self._scale.device, height=height, width=width)

    def _hosts(self) -> None:
        for method in entry_points("method"):
            self._train(method, method, self._scale.host_steps, job="agreement:train_and_compare")

    def _stock(self) -> None:
        self._train("stock", "splatfacto-lpm-paper", self._scale.steps, *_WITHOUT_LPM)

    def _mcmc(self) -> None:
        self._train(
            "mcmc", "splatfacto-lpm-paper", self._scale.steps, *_WITHOUT_LPM, "--pipeline.model.strategy", "mcmc"
        )

    def _lpm(self) -> None:
        self._train("lpm-short", "splatfacto-lpm", round(_SHORT_RUN * self._scale.steps))
        self._train("lpm", "splatfacto-lpm", self._scale.steps)

    def _profile(self) -> None:
        interval, source = self._scale.interval, self._train("source", "splatfacto-lpm", 2 * self._scale.host_steps)
        for size in self._scale.sizes if "source" not in self._failed else ():
            flags = "--pipeline.model.max-gs-num", size, "--pipeline.model.refine-every", interval, *FULL_RESOLUTION
            job: dict[str, Any] = {"job": "profiling:profile_size", "zoom": 2, "source": source.folder}
            for ending, switch in ("", ()), ("-off", _WITHOUT_LPM), ("-uploads", _PHOTOGRAPHS_ON_HOST):
                name = f"profile-{size}{ending}"
                self._train(name, "splatfacto-lpm", FULL_RUN, *flags, *switch, **job, gaussians=size, interval=interval)
