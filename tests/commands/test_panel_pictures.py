"""What the panel shows, without a browser: in TensorBoard, in the terminal, and from a run that has been opened."""

import io
import shlex
from contextlib import redirect_stdout
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from export_runs import ns_lpm, train
from nerfstudio.utils.eval_utils import eval_setup
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lpm_nerfstudio.demo.scene import write_scene
from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.plugin.viewer.outputs import (
    LONGER_SIDE,
    VIEW_COLOURS,
    LoggedPictures,
    gaussian_density,
    ringed_photographs,
    traced_error,
)
from lpm_nerfstudio.plugin.viewer.tracer import Tracer, worst_zones

WIDTH, HEIGHT = 96, 72
BLOT = slice(36, 48), slice(52, 64)


def train_with_lpm(scene, output, steps_per_picture):
    def change(config):
        config.steps_per_eval_image = steps_per_picture
        model = config.pipeline.model
        model.lpm.enabled, model.refine_every, model.stop_split_at, model.max_gs_num = True, 20, 70, 3000

    return train(scene, output, 100, change)


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """A run that was traced, and its pictures written, every 30 steps."""
    folder = tmp_path_factory.mktemp("watched") / "it's here"
    scene, write = (
        write_scene(folder / "scene", views=12, width=WIDTH, height=HEIGHT, points=1500),
        LoggedPictures.write,
    )
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(io.StringIO()) as printed:
        patch.setattr(LoggedPictures, "write", lambda self, step: (Tracer(self._pipeline).trace(), write(self, step)))
        config = train_with_lpm(scene, folder / "runs", 30)
    return SimpleNamespace(scene=scene, config=config, printed=printed.getvalue())


def test_looking_at_a_run_does_not_change_it(watched, tmp_path):
    unwatched = train_with_lpm(watched.scene, tmp_path, 0)
    first, second = (eval_setup(config)[1].state_dict() for config in (watched.config, unwatched))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_tensorboard_gets_the_counts_and_the_pictures_of_each_new_round(watched):
    events = EventAccumulator(str(watched.config.parent), {"images": 0}).Reload()
    assert events.Scalars("Train Metrics Dict/gaussian_budget")[-1].value == 3000
    assert events.Scalars("Train Metrics Dict/lpm_zones")[-1].value > 0
    assert [image.step for image in events.Images("LPM/gaussian_density")] == [30, 60, 90]
    for name in "traced_error", "worst_zone_found", "worst_zone_matched":
        assert [image.step for image in events.Images(f"LPM/{name}")][-1] == 60


def test_a_run_ends_with_its_scores_and_commands_that_can_be_pasted(watched):
    ending = watched.printed.partition("Held-out PSNR")[2]
    view, report, export = (shlex.split(line) for line in ending.splitlines() if line.startswith("  ns-"))
    assert view == ["ns-viewer", "--load-config", str(watched.config)]
    assert report[:4] == ["ns-lpm", "report", *view[1:]]
    ns_lpm(*export[1:])
    assert watched.config.with_name("splat.ply").exists()


def test_a_blot_in_a_photograph_is_the_worst_zone_and_is_shown_in_its_place(watched):
    pipeline = eval_setup(watched.config)[1]
    pipeline.datamanager.cached_train[5]["image"][BLOT] = torch.tensor([0, 0, 255], dtype=torch.uint8)
    tracer = Tracer(pipeline)
    tracer.trace()
    zones = tracer.latest.zones
    worst = worst_zones(zones)[0]
    blot = torch.tensor([42.0, 58.0])

    view, found = next(iter(ringed_photographs(zones, worst, pipeline).items()))
    ring = (found == torch.tensor(VIEW_COLOURS[0]) / 255).all(-1).nonzero() * WIDTH / LONGER_SIDE
    assert view == 5
    assert (ring.mean(0) - blot).norm() < 6

    alone = replace(zones, labels=zones.labels.where(zones.labels == worst, -1))
    shown = traced_error(pipeline.training_pinhole(5), pipeline.render_training_view(5), alone)
    coloured = (shown.std(-1) > 0.1).nonzero().float()
    assert (coloured.mean(0) - blot).norm() < 6


def test_density_counts_the_gaussians_that_no_surface_hides(watched):
    pipeline = eval_setup(watched.config)[1]
    view, wall = pipeline.training_views()[0], {"depth": torch.ones(HEIGHT, WIDTH, 1)}
    rays = view.directions(view.to_plane(torch.tensor([[20.0, 50.0], [70.0, 10.0], [50.0, 30.0]])))
    seen, hidden, behind = view.centres + rays * torch.tensor([[1.0], [2.0], [-1.0]])
    shown = gaussian_density(pipeline.training_pinhole(0), wall, torch.stack([seen, hidden, behind]))
    lit = (shown[..., 1] > 0.2).nonzero()
    assert (lit - torch.tensor([50, 20])).abs().max() <= 2


def test_without_the_capture_tracing_says_what_is_missing(watched):
    moved = watched.scene.rename(watched.scene.with_name("moved"))
    try:
        with pytest.raises(UserError, match=r"scene is not there.*LPM_DATA"):
            Tracer(eval_setup(watched.config)[1]).trace()
    finally:
        moved.rename(watched.scene)
