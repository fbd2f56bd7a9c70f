"""Trains every scene, method and seed of a protocol."""

import dataclasses
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from urllib.parse import quote

from lpm_nerfstudio.bench import yardstick as yardsticks
from lpm_nerfstudio.bench.processes import call, default_threads, with_threads
from lpm_nerfstudio.bench.protocol import Protocol
from lpm_nerfstudio.bench.quality_report import plot_summary, quality_tables, summarise
from lpm_nerfstudio.bench.results import Record, publish
from lpm_nerfstudio.bench.yardstick import YardstickTraining
from lpm_nerfstudio.commands import Training
from lpm_nerfstudio.errors import UserError

_YARDSTICK = "yardstick"
_WARM_UP_STEPS = 30
_SCORING = "lpm_nerfstudio.bench.paper_scores"

Counts = dict[tuple[str, str, int], int]
"""Final numbers of Gaussians, by scene, method and seed."""


@dataclass(frozen=True)
class Trial:
    """One scene, method and seed."""

    scene: str
    method: str
    seed: int
    training: Training | YardstickTraining
    jobs: int
    lpips: str | None = None

    @property
    def conditions(self) -> dict:
        alone = self.jobs == 1 and isinstance(self.training, Training)
        return {"command": self.training.command, "jobs": self.jobs, "threads": default_threads() if alone else 1}

    @property
    def record(self) -> Record:
        return Record(self.training.output_dir, self.conditions)

    def train(self) -> dict:
        if isinstance(self.training, YardstickTraining):
            return self.training.run()
        return self.training.run(with_threads(self.conditions["threads"]))

    def scored(self, trained: dict) -> dict:
        """By the papers' rules, if there is a network. It has its own record, so that a failure costs no training."""
        if self.lpips is None or isinstance(self.training, YardstickTraining):
            return trained
        folder, threads = self.training.output_dir / "scores", with_threads(self.conditions["threads"])
        score = partial(call, f"{_SCORING}:score_run", folder, threads, config=self.training.config, network=self.lpips)
        scores = Record(folder, {"trained": trained, "lpips": self.lpips}).take(score)
        return trained | scores | {"ns_eval": {name: trained[name] for name in ("psnr", "ssim")}}


def run_protocol(
    protocol: Protocol, data: Path, output_dir: Path, *, jobs: int, yardstick: Path | None, fresh: bool
) -> None:
    plan = partial(plan_trials, protocol, data.resolve(), output_dir.resolve(), jobs, yardstick)
    trials = plan()
    if protocol.lpips:
        print(f"Checking LPIPS's network, {protocol.lpips}, which is downloaded the first time.", flush=True)
        call(f"{_SCORING}:require_network", output_dir / "lpips", network=protocol.lpips)
    runs = _train(trials, jobs, fresh, output_dir / "warm-up")
    counts = {(run["scene"], run["method"], run["seed"]): run["gaussians"] for run in runs}
    runs += _train(plan(counts), jobs, fresh, output_dir / "warm-up")
    summary = summarise(runs)
    results = {"protocol": dataclasses.asdict(protocol), "summary": summary, "runs": runs}
    publish(output_dir, results, quality_tables(summary, protocol, jobs))
    plot_summary(summary, output_dir / "results.svg")


def _train(trials: list[Trial], jobs: int, fresh: bool, warm_up_folder: Path) -> list[dict]:
    if fresh:
        for trial in trials:
            trial.record.forget()
    pending = [trial for trial in trials if trial.record.read() is None]
    if len(pending) < len(trials):
        print(f"{len(trials) - len(pending)} of {len(trials)} runs are done already.", flush=True)
    _warm_up(pending, warm_up_folder)
    pool = ThreadPoolExecutor(jobs)
    try:
        return list(pool.map(_result_of, trials))
    finally:
        pool.shutdown(cancel_futures=True)  # a failure or Ctrl-C starts no more


def plan_trials(
    protocol: Protocol, data: Path, output_dir: Path, jobs: int, yardstick: Path | None, counts: Counts | None = None
) -> list[Trial]:
    """The methods that no other caps or, given their counts, the rest. Runs to be compared are close in time."""
    for scene in protocol.scenes:
        if not (data / scene).exists():
            raise UserError(f"There is no scene {data / scene}. Check --data, or name the scenes with --scenes.")
        if not (needed := data / scene / protocol.scene(scene).needs).exists():
            raise UserError(f"The protocol {protocol.name} needs {needed}. Take it from the data set's own download.")
    if yardstick and protocol.lpips:
        raise UserError(f"The yardstick cannot be scored as {protocol.name} asks. Leave out --yardstick.")
    if yardstick and _YARDSTICK in protocol.methods:
        raise UserError(f"The protocol {protocol.name} has its own method {_YARDSTICK!r}. Rename it.")

    def training(scene: str, label: str, seed: int) -> Training | YardstickTraining:
        folder = output_dir / quote(scene, safe="") / quote(label, safe="") / f"seed-{seed}"
        if yardstick and label == _YARDSTICK:
            return YardstickTraining(yardsticks.checked(yardstick), data / scene, folder, protocol.steps, seed)
        method = protocol.methods[label]
        name, *flags = method.command
        if counts and method.capped_like:
            cap = math.ceil(method.share * counts[scene, method.capped_like, seed])
            flags += ["--pipeline.model.max-gs-num", str(cap)]
        flags += ["--machine.seed", str(seed), *protocol.scene(scene).dataparser]
        return Training(name, data / scene, folder, method.steps, flags)

    labels = [_YARDSTICK] if yardstick and not counts else []
    labels += [label for label, method in protocol.methods.items() if bool(method.capped_like) == bool(counts)]
    return [
        Trial(scene, label, seed, training(scene, label, seed), jobs, protocol.lpips)
        for seed, scene, label in product(protocol.seeds, protocol.scenes, labels)
    ]


def _warm_up(pending: list[Trial], folder: Path) -> None:
    """Trains briefly with each program and method, so that no timed run pays for compiling kernels."""
    for trial in {getattr(trial.training, "method", None): trial for trial in pending}.values():
        print(f"Warming up {trial.method}.", flush=True)
        dataclasses.replace(trial.training, output_dir=folder, steps=_WARM_UP_STEPS).run()


def _result_of(trial: Trial) -> dict:
    def train_and_report() -> dict:
        result = trial.train()
        scores = f"{result['psnr']:.2f} dB, {result['gaussians']:,} Gaussians, {result['wall_seconds']:.0f} s"
        print(f"{trial.scene}, {trial.method}, seed {trial.seed}: {scores}", flush=True)
        return result

    names = {"scene": trial.scene, "method": trial.method, "seed": trial.seed}
    return trial.scored(trial.record.take(train_and_report)) | names | trial.conditions
