"""Makes the scene, trains it, films it and exports it, showing each command as it goes."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

from lpm_nerfstudio import commands
from lpm_nerfstudio.demo.scene import write_scene


def tour(output_dir: Path, steps: int, width: int) -> None:
    commands.require_ffmpeg()
    scene, video = commands.make_folder(output_dir / "scene"), output_dir / "orbit.mp4"
    print(f"Ray-tracing a still life into {scene}", flush=True)
    write_scene(scene, width=width, height=width * 3 // 4)

    training = commands.Training("splatfacto-lpm", scene, output_dir, steps)
    with _announced("Training. The first run also compiles the kernels, which takes about a minute.", training.command):
        summary = training.run()
    film = commands.render_command(training.config, video, "--pose-source", "train", "--interpolation-steps", 4)
    with _announced("Filming an orbit.", film):
        commands.run(film, output_dir / "render.log")
    export = commands.export_command(training.config, output_dir)
    with _announced("Exporting the Gaussians.", export):
        commands.run(export, output_dir / "export.log")

    print(f"\nOn held-out views: PSNR {summary['psnr']:.2f} dB, SSIM {summary['ssim']:.3f}")
    print(f"{summary['gaussians']:,} Gaussians, trained in {summary['train_seconds']:.0f} s")
    print(f"Video:      {video}\nGaussians:  {output_dir / 'splat.ply'}")
    print(f"To explore: {shlex.join(['ns-viewer', '--load-config', str(training.config)])}")


@contextmanager
def _announced(title: str, command: commands.Command) -> Iterator[None]:
    print(f"\n{title}\n$ {shlex.join(commands.words(command))}", flush=True)
    with Progress(SpinnerColumn(), TimeElapsedColumn(), transient=True, disable=not Console().is_terminal) as progress:
        progress.add_task(title, total=None)
        yield
