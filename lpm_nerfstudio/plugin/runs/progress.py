"""A run's figures: to `metrics.jsonl`, the writer that `--vis` chose and the screen, and at the end to its summary."""

import dataclasses
import json
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from nerfstudio.utils import profiler, writer
from nerfstudio.utils.rich_utils import CONSOLE
from nerfstudio.utils.writer import EventName

from lpm_nerfstudio.density.population import finite_rows
from lpm_nerfstudio.photographs.findings import describe
from lpm_nerfstudio.plugin.pipeline import LpmPipeline
from lpm_nerfstudio.plugin.run_config import LpmTrainerConfig
from lpm_nerfstudio.plugin.runs.files import CONFIG, METRICS, SUMMARY, write_text
from lpm_nerfstudio.plugin.runs.forecast import Forecast
from lpm_nerfstudio.plugin.runs.step import Figures
from lpm_nerfstudio.shell import command_line

_SECONDS_BETWEEN_LINES = 30
_FEWEST_LINES = 10


class Progress:
    def __init__(self, config: LpmTrainerConfig, forecast: Forecast, steps_done: int, seconds: float) -> None:
        run = config.get_base_dir()
        self._config, self._forecast, self._line = config, forecast, ""
        self._metrics = run / METRICS
        if self._metrics.exists():
            write_text(run, METRICS, _rows_before(steps_done, self._metrics.read_text("utf8", "replace")))
        self._recorded = self._printed = (steps_done, seconds)
        self._writers = _open_writers(config, run / config.logging.relative_log_dir)
        self.takes_pictures = any(isinstance(each, writer.Writer) for each in self._writers)

    def is_due(self, step: int) -> bool:
        return step % self._config.logging.steps_per_log == 0 or step + 1 == self._config.length

    def record(self, step: int, seconds: float, pixels: int, figures: Figures) -> None:
        """`seconds` is all the training time so far."""
        loss, metrics = sum(figures["Train Loss Dict"].values()), figures["Train Metrics Dict"]
        pace = (seconds - self._recorded[1]) / (step + 1 - self._recorded[0])
        self._recorded = (step + 1, seconds)
        writer.put_time(EventName.ITER_TRAIN_TIME.value, pace, step)
        writer.put_time(EventName.TRAIN_RAYS_PER_SEC.value, pixels / pace, step)  # The viewer paces itself by this.
        writer.put_scalar("Train Loss", loss, step)
        for heading, values in figures.items():
            writer.put_dict(heading, values, step)
        writer.write_out_storage()
        with self._metrics.open("a", encoding="utf8") as file:
            print(json.dumps({"step": step, "train_seconds": round(seconds, 3), "loss": loss} | metrics), file=file)
        length = self._config.length
        steps, waited = step - self._printed[0], seconds - self._printed[1]
        is_line_due = steps >= length / _FEWEST_LINES or waited >= _SECONDS_BETWEEN_LINES
        if step == 0 or (is_line_due and step + 1 < length):  # The first step's time is the compiler's.
            self._printed = (step, seconds)
            count = metrics["gaussian_count"]
            self._line = f"loss {loss:.4f}, {count:,} Gaussians, {1000 * pace:.1f} ms a step" if step else ""

    def print_line(self, step: int) -> None:
        """If `record` found one due. It is apart from the step so that the forecast does not time itself."""
        if self._line:
            length = self._config.length
            left = self._forecast.seconds_left(length)
            ending = "" if left is None else f", about {timedelta(seconds=round(left))} left"
            print(f"Step {step:,} of {length:,}: {self._line}{ending}")
            self._line = ""

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        """Nerfstudio's writers are global, and would otherwise get the figures of this process's next run too."""
        for each in self._writers:
            writer.EVENT_WRITERS.remove(each)
            if isinstance(each, writer.TensorboardWriter):
                each.tb_writer.close()


def _rows_before(step: int, text: str) -> str:
    """A killed run has rows past its checkpoint, whose steps will be taken again, and the last may be torn."""
    kept = ""
    with suppress(ValueError):
        for row in text.splitlines():
            kept += f"{row}\n" if json.loads(row)["step"] < step else ""
    return kept


def _open_writers(config: LpmTrainerConfig, folder: Path) -> list[object]:
    already_open = len(writer.EVENT_WRITERS)
    chosen = config.is_wandb_enabled(), config.is_tensorboard_enabled(), config.is_comet_enabled()
    with CONSOLE.capture():
        writer.setup_event_writer(*chosen, folder, config.experiment_name, config.project_name)
        writer.setup_local_writer(config.logging, config.length)
    writer.put_config("config", dataclasses.asdict(config), step=0)
    if config.logging.profiler != "none":
        profiler.setup_profiler(config.logging, folder)
    return writer.EVENT_WRITERS[already_open:]


def summarise(pipeline: LpmPipeline, run: Path, steps: int, train_seconds: float, setup_seconds: float) -> None:
    """Scores the finished run, writes `summary.json`, and prints what can be done next."""
    model, datamanager = pipeline.model, pipeline.datamanager
    scores = pipeline.get_average_eval_image_metrics() if datamanager.eval_dataset else {}
    # Those that broke since the last removal are left out whenever the checkpoint is opened.
    gaussians = int(finite_rows(model.gauss_params.values()).sum())
    summary = {name: scores.get(name) for name in ("psnr", "ssim", "gain_fitted_psnr")}
    summary |= {"held_out": datamanager.holds_out, "gaussians": gaussians, "steps": steps}
    summary |= {"train_seconds": train_seconds, "setup_seconds": setup_seconds}
    write_text(run, SUMMARY, json.dumps(summary, indent=2) + "\n")
    if removed := model.strategy_state["non_finite"] + model.num_points - gaussians:
        print(f"Removed {removed:,} Gaussians that became NaN or infinite.")
    if corrected := describe([path.name for path in datamanager.train_dataset.image_filenames], pipeline.findings()):
        print(corrected)
    print(f"Trained {steps:,} steps in {train_seconds:.1f} s. Settings: {run / CONFIG}")
    views = "Held-out" if datamanager.holds_out else "Training-view"
    quality = f"{views} PSNR {scores['psnr']:.2f} dB, SSIM {scores['ssim']:.4f}, " if scores else ""
    print(f"{quality}{gaussians:,} Gaussians")
    config = ["--load-config", run / CONFIG]
    commands = {
        "Explore it": ["ns-viewer", *config],
        "See where it is wrong": ["ns-lpm", "report", *config, "--output-path", run / "report.html"],
        "Export it, as .ply or .spz": ["ns-lpm", "export", *config, "--output-path", run / "splat.ply"],
    }
    for purpose, words in commands.items():
        print(f"{purpose}:\n  {command_line(words)}")
