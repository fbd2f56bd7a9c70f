"""`ns-lpm demo`."""

from dataclasses import dataclass
from pathlib import Path

from lpm_nerfstudio.errors import UserError

DEMO_STEPS = 4000
_NARROWEST = 32


@dataclass
class Demo:
    """Ray-trace a scene, train it, score it on held-out views, and leave a video, a .ply and a web page."""

    output_dir: Path = Path("outputs/demo")
    """Where the scene, the run, the video, the .ply and the page go."""
    steps: int = DEMO_STEPS
    """The length of the run."""
    width: int = 400
    """Of the photographs, in pixels. They are three quarters as high."""

    def main(self) -> None:
        if self.steps < 1:
            raise UserError(f"--steps is {self.steps}. Ask for 1 or more.")
        if self.width < _NARROWEST:
            raise UserError(f"--width is {self.width}, too few pixels to train on. Ask for {_NARROWEST} or more.")
        from lpm_nerfstudio.demo.tour import tour

        tour(self.output_dir, self.steps, self.width)
