"""Prints the PSNR on moving pixels of every run under some folders: python scripts/measure_motion.py FOLDER..."""

import argparse
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean

import torch
from jaxtyping import Bool
from torch import Tensor

from lpm_nerfstudio.errors import exit_on_user_error
from lpm_nerfstudio.plugin.runs.files import CONFIG
from lpm_nerfstudio.plugin.scores import psnr
from lpm_nerfstudio.plugin.stored_run import StoredRun
from lpm_nerfstudio.render.loss import Image

MOVING_ABOVE = 0.2
"""Well above the noise of a sensor and of compression."""


def moving_pixels(photographs: Iterable[Image]) -> Bool[Tensor, "height width"]:
    """Those in which a channel spans more than `MOVING_ABOVE` over one camera's photographs."""
    remaining = iter(photographs)
    darkest = brightest = next(remaining)
    for photograph in remaining:
        darkest, brightest = darkest.minimum(photograph), brightest.maximum(photograph)
    return (brightest - darkest).amax(-1) > MOVING_ABOVE


@torch.no_grad()
def moving_scores(run: StoredRun) -> dict[str, float]:
    """The mean PSNR of the held-out views on their moving pixels, and those pixels' share. Empty if there are none."""
    images, scores, shares = run.held_out, [], []
    _, cameras = images.views.world_to_camera.unique(dim=0, return_inverse=True)
    for camera in cameras.unique():
        frames = images.only((cameras == camera).nonzero()[:, 0].tolist())
        moving = moving_pixels(frames.photograph(index)[0] for index in range(len(frames)))
        for index in range(len(frames)):
            photograph, mask = frames.photograph(index)
            if (counted := moving & (mask[..., 0] > 0)).any():
                rendered = frames.draw(run.gaussians_in(frames.views[index]), index).colour
                scores.append(float(psnr(rendered[counted], photograph[counted])))
                shares.append(float(counted.float().mean()))
    return {"psnr": fmean(scores), "share": fmean(shares)} if scores else {}


@exit_on_user_error()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    for folder in parser.parse_args().folders:
        for config in sorted(folder.rglob(CONFIG)):
            scores = moving_scores(StoredRun(config))
            found = scores and f"{scores['psnr']:.2f} dB on {scores['share']:.1%} of the pixels"
            print(f"{config.parent}: {found or 'no fixed held-out camera sees anything move'}")


if __name__ == "__main__":
    main()
