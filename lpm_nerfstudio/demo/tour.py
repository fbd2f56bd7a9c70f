"""Makes the scene, trains it, films it and exports it, showing each command as it goes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

from lpm_nerfstudio import commands
from lpm_nerfstudio.demo.scene import write_scene
from lpm_nerfstudio.shell import command_line


def tour(output_dir: Path, steps: int, width: int) -> None:
    scene, video = commands.make_folder(output_dir / "scene"), output_dir / "orbit.mp4"
    page = output_dir / "still-life.html"
    print(f"Ray-tracing a still life into {scene}", flush=True)
    write_scene(scene, width=width, height=width * 3 // 4)

    training = commands.Training("splatfacto-lpm", scene, output_dir, steps)
    with _announced("Training. The first run also compiles the kernels, which takes about a minute.", training.command):
        summary = training.run()
    size = "--width", width // 4 * 8, "--height", width // 4 * 6
    film = commands.own_command("render", training.config, video, *size)
    with _announced("Filming a turntable.", film):
        commands.run(film, output_dir / "render.log")
    export = commands.export_command(training.config, output_dir)
    with _announced("Exporting the Gaussians.", export):
        commands.run(export, output_dir / "export.log")
    publish = commands.own_command("export", training.config, page, "--subject", "--no-score")
    with _announced("Cutting out the subject, as a web page.", publish):
        commands.run(publish, output_dir / "page.log")

    print(f"\nOn held-out views: PSNR {summary['psnr']:.2f} dB, SSIM {summary['ssim']:.3f}")
    print(f"{summary['gaussians']:,} Gaussians, trained in {summary['train_seconds']:.0f} s")
    print(f"Video:      {video}\nGaussians:  {output_dir / 'splat.ply'}")
    print(f"To explore: {command_line(['ns-viewer', '--load-config', str(training.config)])}")
    print(f"Open this page in a browser: {page.absolute().as_uri()}")


@contextmanager
def _announced(title: str, command: commands.Command) -> Iterator[None]:
    print(f"\n{title}\n$ {command_line(commands.words(command))}", flush=True)
    with Progress(SpinnerColumn(), TimeElapsedColumn(), transient=True, disable=not Console().is_terminal) as progress:
        progress.add_task(title, total=None)
        yield
