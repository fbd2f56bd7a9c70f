"""`ns-lpm export` on a trained run."""

import gzip
import json
import re
import shutil
import struct
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from export_runs import export, refusal, train
from export_truth import colmap_model, columns, read_ply, seen_from_colmap
from nerfstudio.data.scene_box import OrientedBox
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio

from lpm_nerfstudio.bench.export import Target, compare
from lpm_nerfstudio.export.cleaning import Selection, _without_crumbs
from lpm_nerfstudio.export.command import Settings
from lpm_nerfstudio.export.command import export as export_run
from lpm_nerfstudio.export.coordinates import Placement
from lpm_nerfstudio.plugin.stored_run import StoredRun
from lpm_nerfstudio.render.types import Gaussians
from lpm_nerfstudio.subject import Box

HELD_OUT = "00000.png", "00008.png"
SMALL = "--max-gaussians", 400, "--refit-steps", 100


def printed_psnr(printed):
    return float(re.search(r"2 held-out views, as written: PSNR ([\d.]+) dB", printed)[1])


def summary(config):
    return json.loads(config.with_name("summary.json").read_text())


def test_a_ply_holds_the_checkpoint_and_scores_as_the_run_did(trained, tmp_path):
    path = tmp_path / "new folder" / "scene.PLY"
    printed = export(trained.parent, path, "--coordinates", "nerfstudio")
    (checkpoint,) = trained.parent.glob("*/*.ckpt")
    stored = {name.rpartition(".")[2]: values for name, values in torch.load(checkpoint)["pipeline"].items()}
    drawn = stored["opacities"][:, 0].sigmoid() >= 1 / 255
    expected = [stored[name] for name in ("means", "quats", "scales", "opacities", "features_dc", "features_rest")]
    expected[2:4] = expected[2].exp(), expected[3][:, 0].sigmoid()
    torch.testing.assert_close(list(vars(read_ply(path)).values()), [values[drawn] for values in expected])
    assert f"({path.stat().st_size:,} bytes)" in printed
    assert printed_psnr(printed) == pytest.approx(summary(trained)["psnr"], abs=0.01)
    assert list(path.parent.iterdir()) == [path]


def test_the_printed_score_is_the_files_from_the_captures_own_cameras(trained, still_life, tmp_path):
    printed = export(trained, tmp_path / "own.ply", "--coordinates", "capture", *SMALL, "--max-gaussians", 100)
    gaussians = read_ply(tmp_path / "own.ply")
    truth = np.mean([peak_signal_noise_ratio(*seen_from_colmap(gaussians, still_life, name)) for name in HELD_OUT])
    assert len(gaussians.means) == 100
    assert printed_psnr(printed) == pytest.approx(truth, abs=0.02)
    assert abs(truth - summary(trained)["psnr"]) > 0.1  # or the run's score would have passed for the file's


def test_a_georeferenced_capture_asks_for_an_origin_and_keeps_its_detail(still_life, tmp_path):
    import pycolmap

    capture, model = shutil.copytree(still_life, tmp_path / "survey"), colmap_model(still_life)
    origin = np.array([500_000, 4_100_000, 300])
    model.transform(pycolmap.Sim3d(2.0, pycolmap.Rotation3d(np.array([0.7, -0.4, 1.9])), origin.astype(float)))
    model.write(capture / "sparse/0")
    config, path = train(capture, tmp_path / "runs", 1), tmp_path / "survey.ply"
    message = refusal("export", "--load-config", config, "--output-path", path, "--coordinates", "capture")
    suggested = re.search(r"--origin (\S+) (\S+) (\d+)", message).groups()
    assert np.array(suggested, float) == pytest.approx(origin, abs=3)

    export(config, path, "--coordinates", "capture", "--origin", *origin)
    seeds = torch.tensor(np.array([point.xyz for point in model.points3D.values()]) - origin)
    assert torch.cdist(columns(path, "x", "y", "z").double(), seeds).amin(1).max() < 0.005  # one step's movement


@pytest.mark.parametrize(("name", "megabytes"), [("small.sog", 0.025), ("small.ply", 0.1)])
def test_a_target_size_is_met_and_used_and_the_refit_pays(trained, tmp_path, name, megabytes):
    scores = []
    for steps in 0, 100:
        printed = export(trained, tmp_path / name, "--max-megabytes", megabytes, "--refit-steps", steps)
        assert 0.9 * megabytes < (tmp_path / name).stat().st_size / 1e6 <= megabytes
        scores.append(printed_psnr(printed))
    assert scores[1] > scores[0] + 0.5


def scores_in(printed):
    return [float(score) for score in re.findall(r"([\d.]+) dB", printed)]


@pytest.mark.parametrize(
    ("name", "flags"),
    [("a.spz", []), ("a.sog", []), ("a.glb", []), ("a.sog", ["--scale", 1000]), ("a.spz", ["--scale", 2000])],
)
def test_every_format_scores_as_the_run_does_in_any_unit(trained, tmp_path, name, flags):
    printed = export(trained, tmp_path / name, *flags)
    written, run = scores_in(printed)
    assert written == pytest.approx(run, abs=0.2)
    assert ("Splitting" in printed) == (flags == ["--scale", 2000])


def test_a_box_keeps_what_nerfstudios_does_and_is_scored_on_what_it_covers(trained, tmp_path):
    centre, rotation, scale = (0.05, 0.0, -0.4), (0.3, -0.2, 0.8), (0.7, 0.4, 0.5)
    box = "--obb-center", *centre, "--obb-rotation", *rotation, "--obb-scale", *scale
    whole = scores_in(export(trained, tmp_path / "all.ply", "--coordinates", "nerfstudio"))
    cropped = scores_in(export(trained, tmp_path / "box.ply", "--coordinates", "nerfstudio", *box))
    points = columns(tmp_path / "all.ply", "x", "y", "z")
    inside = points[OrientedBox.from_params(centre, rotation, scale).within(points)]
    assert 50 < len(inside) < len(points) / 2
    torch.testing.assert_close(columns(tmp_path / "box.ply", "x", "y", "z"), inside)
    assert cropped[0] > whole[0] - 6 and cropped[1] != whole[1]  # Over the whole picture it would lose over 10 dB.


def test_a_subject_is_cut_from_its_table_and_stays_cut_when_shrunk(trained, tmp_path):
    export(trained, tmp_path / "a.ply", "--subject", "--coordinates", "capture", "--max-gaussians", 200, "--no-score")
    points = columns(tmp_path / "a.ply", "x", "y", "z")
    assert len(points) == 200
    assert points[:, :2].norm(dim=1).max() < 2  # the table's radius
    assert points[:, 2].min() > -0.3 and points[:, 2].max() > 0.8


@pytest.mark.parametrize(("on_ground", "left"), [(5, 0), (300, 300)])
def test_a_shadow_under_a_subject_goes_and_the_table_between_objects_stays(trained, on_ground, left):
    gaussians = StoredRun(trained).gaussians[torch.zeros(1000, dtype=torch.long)]
    gaussians.means[:], gaussians.scales[:] = torch.rand(1000, 3) / 2 + 0.1, 0.1
    gaussians.means[:on_ground, 2] = 0
    kept = _without_crumbs(gaussians, Box((0, 0, 0), (0, 0, 0), (1, 1, 1), ground=0))
    assert len(kept) == 1000 - on_ground + left


def test_cleaning_removes_floaters_and_keeps_the_scene(trained):
    run = StoredRun(trained)
    scene, view = run.gaussians, run.training.views[3]
    middle = scene.means.median(0).values
    planted = {  # a place, a size and a colour
        "before a camera": (view.centres + 0.03 * view.rotations[2], 0.002, 0),
        "contradicted": (middle + torch.tensor([0, 0, 0.36]), 0.04, torch.tensor([-1.7, 1.7, -1.7])),
        "out of sight": (middle + torch.tensor([0, 0, 5]), 0.05, 0),
    }
    added = scene[torch.zeros(len(planted), dtype=torch.long)]
    for row, (place, size, colour) in enumerate(planted.values()):
        added.means[row], added.scales[row], added.base_colours[row], added.opacities[row] = place, size, colour, 0.99
    run.gaussians = Gaussians(*map(torch.cat, zip(vars(scene).values(), vars(added).values(), strict=True)))
    cleaned = Selection(clean=True).gaussians(run)
    left = [name for name, place in zip(planted, added.means, strict=True) if (cleaned.means == place).all(1).any()]
    assert left == []
    assert run.scores(cleaned)["psnr"] > run.scores(scene)["psnr"] - 0.2
    assert len(cleaned) > 0.9 * len(scene)


def test_a_capture_with_a_place_on_earth_is_written_in_metres_with_that_place(trained, tmp_path):
    run, to_metres = StoredRun(trained), np.diag([3.0, 3, 3, 1])
    to_metres[:3, 3] = 0, 1000, 0
    export_run(run, tmp_path / "own.ply", Settings(placement=Placement("capture")))
    metadata = run.pipeline.datamanager.train_dataparser_outputs.metadata
    metadata["georeference"] = {"input_to_metres": to_metres.tolist(), "origin": [0.0, 20.0, 100.0]}
    export_run(run, tmp_path / "a.ply", Settings())

    place = json.loads((tmp_path / "a.ply.geojson").read_text())
    longitude, latitude, altitude = place["geometry"]["coordinates"]
    zero = np.array([(longitude - 20) * 111_319.5, latitude * 110_574.3, altitude - 100])  # a degree at the equator
    axes = np.array([place["properties"][axis] for axis in ("east", "north", "up")])
    assert axes == pytest.approx(np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]]))
    on_earth = zero + columns(tmp_path / "a.ply", "x", "y", "z").numpy() @ axes.T
    assert on_earth == pytest.approx(3 * columns(tmp_path / "own.ply", "x", "y", "z").numpy() + [0, 1000, 0], abs=0.1)

    del metadata["georeference"]
    export_run(run, tmp_path / "a.ply", Settings())
    assert not (tmp_path / "a.ply.geojson").exists()


def test_a_killed_command_leaves_nothing_behind(tmp_path):
    (tmp_path / "a.ply").write_text("an earlier export")
    script = "with output_file(Path('a.ply')) as file: file.write(b'new'); file.flush(); os._exit(9)"
    imports = "import os; from pathlib import Path; from lpm_nerfstudio.plugin.output_file import output_file\n"
    assert subprocess.run([sys.executable, "-c", imports + script], cwd=tmp_path).returncode == 9
    assert [path.read_text() for path in tmp_path.iterdir()] == ["an earlier export"]


def test_a_limit_that_is_already_met_changes_nothing(trained, tmp_path):
    export(trained, tmp_path / "free.spz")
    export(trained, tmp_path / "limited.spz", "--max-megabytes", 10, "--max-gaussians", 10**6)
    assert read_spz(tmp_path / "free.spz") == read_spz(tmp_path / "limited.spz")


def read_spz(path):
    return gzip.decompress(path.read_bytes())


@contextmanager
def blackened(paths):
    """The files keep their lengths, by which a run knows its photographs."""
    originals = {path: path.read_bytes() for path in paths}
    try:
        for path, contents in originals.items():
            Image.new("RGB", (96, 72)).save(path)
            path.write_bytes(path.read_bytes().ljust(len(contents), b"\0"))
        yield
    finally:
        for path, contents in originals.items():
            path.write_bytes(contents)


def test_held_out_photographs_are_scored_but_shape_nothing(trained, still_life, tmp_path):
    flags = "--max-megabytes", 0.02, "--refit-steps", 20
    before = export(trained, tmp_path / "before.spz", *flags)
    with blackened(still_life / "images" / name for name in HELD_OUT):
        after = export(trained, tmp_path / "after.spz", *flags)
    assert printed_psnr(after) < printed_psnr(before) - 3
    assert read_spz(tmp_path / "before.spz") == read_spz(tmp_path / "after.spz")


def test_a_run_with_every_correction_and_no_harmonics(still_life, tmp_path):
    def change(config):
        model = config.pipeline.model
        model.sh_degree, model.rasterize_mode, model.background_color = 0, "antialiased", "white"
        model.use_bilateral_grid, model.camera_optimizer.mode = True, "SO3xR3"

    config = train(still_life, tmp_path, 20, change)
    printed = export(config, tmp_path / "a.ply")  # which cannot say that it is antialiased
    assert "Converting" in printed and printed_psnr(printed) == pytest.approx(summary(config)["psnr"], abs=0.2)
    export(config, tmp_path / "a.spz", "--max-gaussians", 300, "--refit-steps", 3)
    _, version, count, degree, _, flags = struct.unpack_from("<IIIBBB", read_spz(tmp_path / "a.spz"))
    assert (version, count, degree, flags) == (3, 300, 0, 1)


def test_a_lower_degree_drops_the_higher_harmonics(trained, tmp_path):
    assert "refit of 5 steps" in export(trained, tmp_path / "a.ply", "--sh-degree", 1, "--refit-steps", 5)
    assert read_ply(tmp_path / "a.ply").harmonics.shape[1:] == (3, 3)


def test_without_its_photographs_a_run_is_written_but_not_scored_or_shrunk(still_life, tmp_path):
    capture = shutil.copytree(still_life, tmp_path / "capture")
    config, path = train(capture, tmp_path / "runs", 1), tmp_path / "a.ply"
    shutil.rmtree(capture)
    assert "Not scored" in export(config, path)
    written = path.read_bytes()
    assert str(capture) in refusal("export", "--load-config", config, "--output-path", path, "--max-gaussians", 5)
    assert path.read_bytes() == written


@pytest.mark.parametrize(
    ("config", "output", "flags", "phrases"),
    [
        (None, "kept.obj", [], ["kept.obj", ".glb or .html"]),
        (None, "folder.ply", [], ["folder.ply is a folder"]),
        (None, "kept.ply/inside.ply", [], ["Cannot write", "inside.ply"]),
        (None, "kept.ply", ["--max-megabytes", "nan"], ["--max-megabytes is nan"]),
        (None, "kept.ply", ["--max-gaussians", 0], ["--max-gaussians is 0"]),
        (None, "kept.ply", ["--obb-center", 50, 0, 0, "--obb-scale", 1, 1, 1], ["box holds none", "--obb-center"]),
        (None, "kept.ply", ["--obb-center", 0, 0, 0], ["both --obb-center and --obb-scale"]),
        (None, "kept.ply", ["--obb-center", 0, 0, "nan", "--obb-scale", 1, 1, 1], ["--obb-center is", "finite"]),
        (None, "kept.ply", ["--subject", "--obb-center", 0, 0, 0], ["Leave out one"]),
        (None, "kept.ply", ["--title", "a"], ["Only an .html page"]),
        (None, "page.html", ["--background-color", "rgb(300, 0, 0)"], ["--background-color is"]),
        (None, "page.html", ["--max-megabytes", 0.1, "--refit-steps", 0], ["Raise --max-megabytes"]),
        (None, "far.spz", ["--scale", 1e6], ["too large for an .spz", "--scale 1000"]),
        (None, "near.spz", ["--scale", 1e-3], ["too small for an .spz", "--scale 1,"]),
        (None, "kept.ply", ["--refit-steps", -1], ["--refit-steps is -1"]),
        (None, "kept.ply", ["--max-megabytes", 1e-5], ["one Gaussian", "Raise --max-megabytes"]),
        ("missing.yml", "kept.ply", [], ["missing.yml", "--load-config"]),
        ("kept.ply", "kept.ply", [], ["kept.ply is damaged"]),
    ],
)
def test_bad_input_gets_one_message_and_loses_nothing(trained, tmp_path, config, output, flags, phrases):
    (tmp_path / "kept.ply").write_text("an earlier export")
    (tmp_path / "folder.ply").mkdir()
    config = tmp_path / config if config else trained
    message = refusal("export", "--load-config", config, "--output-path", tmp_path / output, *flags)
    assert all(phrase in message for phrase in phrases), message
    assert (tmp_path / "kept.ply").read_text() == "an earlier export"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["folder.ply", "kept.ply"]


def test_the_benchmark_holds_the_sog_to_shares_of_stocks_ply(trained, tmp_path):
    run = StoredRun(trained)
    figures = compare(run, run, Target(bytes=0.05, gaussians=0.25), tmp_path)
    count = len(read_ply(tmp_path / "stock.ply").means)
    assert figures["stock"]["bytes"] == pytest.approx(62 * 4 * count, abs=2000)  # ns-export's floats, and a header
    assert figures["stock"]["psnr"] == pytest.approx(summary(trained)["psnr"], abs=0.01)
    assert figures["small"]["bytes"] == (tmp_path / "small.sog").stat().st_size <= figures["stock"]["bytes"] / 20
    assert figures["small"]["gaussians"] <= count / 4


def test_a_checkpoint_given_for_a_config_is_not_called_damaged(tmp_path):
    (checkpoint := tmp_path / "step-000000001.ckpt").write_bytes(b"\x80")
    assert "is a checkpoint" in refusal("export", "--load-config", checkpoint, "--output-path", tmp_path / "a.ply")


def test_a_wholly_masked_view_is_not_scored_and_a_removed_one_is_asked_for(still_life, tmp_path):
    capture = shutil.copytree(still_life, tmp_path / "capture")
    (capture / "masks").mkdir()
    Image.new("L", (96, 72)).save(capture / "masks/00000.png")
    Image.new("L", (96, 72), 255).save(capture / "masks/00001.png")
    config = train(capture, tmp_path, 2)
    assert re.search(r"as written: PSNR \d", export(config, tmp_path / "a.ply"))
    (capture / "images/00008.png").unlink()
    assert "Put back any that you removed" in export(config, tmp_path / "a.ply")
