"""A street trains as well as its first stretch does."""

import json

import pytest
from test_capture_training import train

from lpm_nerfstudio.plugin.dataparser import CaptureParserConfig
from lpm_nerfstudio.schedule import default_length
from reference.street import write_street

STEPS_PER_PHOTOGRAPH = 8


def test_a_long_street_scores_as_a_short_one_does(tmp_path):
    scores = []
    for views in 25, 100:
        train(write_street(tmp_path / f"street-{views}", views), tmp_path / str(views), STEPS_PER_PHOTOGRAPH * views)
        (summary,) = (tmp_path / str(views)).rglob("summary.json")
        scores.append(json.loads(summary.read_text())["psnr"])
    assert scores[1] > max(scores[0] - 1, 25)


def test_a_side_that_is_held_out_is_the_far_end_of_the_street(tmp_path):
    parser = CaptureParserConfig(data=write_street(tmp_path, 20), eval_mode="side").setup()
    training, held_out = (
        [int(p.stem) for p in parser.get_dataparser_outputs(s).image_filenames] for s in ("train", "test")
    )
    assert (training, held_out) == (list(range(16)), list(range(16, 20)))


@pytest.mark.parametrize("pixels", [200 * 150, 1600 * 1200])
def test_the_default_length_never_falls_with_the_views_and_visits_each_of_thousands_often(pixels):
    lengths = [default_length(views, pixels) for views in (3, 20, 200, 2000, 20_000)]
    assert lengths == sorted(lengths)
    assert lengths[0] < 3000 and lengths[-1] >= 20 * 20_000
