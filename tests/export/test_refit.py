"""What a refit compares."""

from dataclasses import replace

import pytest
import torch

from lpm_nerfstudio import schedule
from lpm_nerfstudio.plugin.refit import Objective
from lpm_nerfstudio.plugin.stored_run import StoredRun


@pytest.mark.parametrize("turn", range(4))
def test_a_subsampled_step_takes_the_same_pixels_of_picture_and_mask(trained, monkeypatch, turn):
    """The picture is of the Gaussians themselves, but is spoilt in the masked rows and columns."""
    run = StoredRun(trained)
    monkeypatch.setattr(schedule, "_SMALLEST_SUBSAMPLED", 0)
    monkeypatch.setattr(run.model.config, "least_weight", 0)
    gaussians, random = run.gaussians, torch.Generator().manual_seed(0)
    exact = Objective.renderings(run, gaussians)
    image = exact.images.read(0)[0]
    mask = (torch.arange(image.shape[0])[:, None] % 3 > 0) & (torch.arange(image.shape[1]) % 3 > 0)

    def loss(picture):
        objective = replace(exact, images=replace(exact.images, read=lambda index: (picture, mask)))
        return objective.loss(gaussians, 0, random, turn)

    assert loss(image * mask[..., None]) < 0.1 * loss(image.roll(1, 1))
