"""The `capture` dataparser. Every ns-* command imports this module, so the work is imported only when needed."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from nerfstudio.data.dataparsers.base_dataparser import DataParser, DataParserConfig, DataparserOutputs
from nerfstudio.plugins.registry_dataparser import DataParserSpecification

from lpm_nerfstudio.capture.lens import LensKind
from lpm_nerfstudio.errors import UserError

if TYPE_CHECKING:
    import numpy as np

    from lpm_nerfstudio.capture.scene import Capture


@dataclass
class CaptureParserConfig(DataParserConfig):
    """Photographs, a video, a COLMAP project, a transforms.json, a Blender set or a rig's videos or frames."""

    _target: type = field(default_factory=lambda: CaptureParser)
    data: Path = Path()
    """The folder or file. What it holds is worked out, and nothing is written into it."""
    downscale_factor: int | None = None
    """Divides the width and height of the images. By default each is halved until it is at most 1600 pixels long."""
    eval_mode: Literal["interval", "side", "all"] = "interval"
    """'interval' holds out the capture's own test images or, if it has none, every eighth image by name.
    'side' holds out the fifth of the cameras at one end, to score views that are off the path.
    'all' trains on every image, and so scores on images that it has trained on."""
    lens: LensKind = "auto"
    """What took the photographs or video, if they come without poses. Naming a fisheye saves time."""
    max_instants: int | None = None
    """Of a capture with times, reads only the first so many instants."""
    check_masks: bool = True
    """Stops if the masks look inverted. False trains with them as they are."""
    known_distance: tuple[str, str, float] | None = None
    """Makes the coordinates metric: two photographs by name, and the metres between the places they were taken from."""


class CaptureParser(DataParser):
    """Gives undistorted pinhole cameras, and in `metadata["sources"]` how `PinholeDataset` makes their pixels."""

    config: CaptureParserConfig

    @cached_property
    def capture(self) -> "Capture":
        from lpm_nerfstudio.capture.layout import open_capture
        from lpm_nerfstudio.capture.scene import evenly
        from lpm_nerfstudio.capture.undistortion import share_used

        config = self.config
        for flag, value in {
            "--downscale-factor": config.downscale_factor,
            "--max-instants": config.max_instants,
        }.items():
            if value is not None and value < 1:
                raise UserError(f"{flag} is {value}. It must be 1 or more.")
        data = config.data.expanduser().absolute()
        capture = open_capture(
            data, config.downscale_factor, config.lens, config.max_instants, config.check_masks, config.known_distance
        )
        instants = len({photograph.time for photograph in capture.photographs})
        images = f"{len(capture.photographs)} images" + f" of {instants} instants" * (instants > 1)
        print(f"{capture.source}: {capture.kind}, {images}, {len(capture.points):,} points")
        for note in capture.notes:
            print(note)
        if (share := min(share_used(each.lens) for each in evenly(capture.photographs, 20))) < 0.75:
            print(f"The lens is too wide for one pinhole view, so only the middle {share:.0%} of a picture is used.")
        return capture

    @cached_property
    def frame(self) -> "tuple[np.ndarray, float]":
        from lpm_nerfstudio.capture.frame import normalisation

        return normalisation(self.capture)

    def _generate_dataparser_outputs(self, split: str = "train", **kwargs: object) -> DataparserOutputs:
        from lpm_nerfstudio.capture import splits
        from lpm_nerfstudio.capture.scene import note
        from lpm_nerfstudio.plugin.capture_outputs import outputs_of

        photographs = self.capture.photographs
        if self.config.eval_mode != "all":
            divide = splits.split_off_a_side if self.config.eval_mode == "side" else splits.split
            training, held_out = divide(self.capture)
            unused = {each.name for each in photographs} - {each.name for each in training + held_out}
            if split == "train" and unused:
                print(*note("Left out, because the capture's split neither trains nor tests on them", sorted(unused)))
            photographs = training if split == "train" else held_out
        return outputs_of(self.capture, photographs, self.config.downscale_factor, self.frame)


specification = DataParserSpecification(config=CaptureParserConfig(), description=CaptureParserConfig.__doc__)
