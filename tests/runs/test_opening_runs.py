import json
import shutil
import signal
from pathlib import Path

import pytest
import run_faults as faults
import torch
import yaml
from run_commands import assert_same_training, checkpoints, evaluate, folder_of, latest, new_run, resume, run

from lpm_nerfstudio.demo.scene import write_scene
from lpm_nerfstudio.matching.config import MatchingConfig


def scores(folder, tmp_path, **options):
    evaluate(folder, tmp_path / "scores.json", **options).succeeded()
    return json.loads((tmp_path / "scores.json").read_text())


def test_a_copy_opens_its_own_checkpoints_from_anywhere_whatever_lies_among_them(copied, unbroken, tmp_path):
    checkpoints(copied)[-1].unlink()
    for stray in ".DS_Store", "step-000000099.ckpt.tmp", "best.ckpt":
        (copied / "nerfstudio_models" / stray).write_text("")
    found = scores(Path("..", copied.name), tmp_path, cwd=copied / "nerfstudio_models" / "..")
    assert Path(found["checkpoint"]).resolve() == copied / "nerfstudio_models" / "step-000000060.ckpt"


def test_a_run_outlives_its_capture_and_follows_it_when_told(capture, unbroken, tmp_path):
    shutil.copytree(capture, tmp_path / "here")
    run(*new_run("here", Path("out")), cwd=tmp_path, before=faults.at_step(44, faults.receive, signal.SIGTERM))
    folder, there = folder_of(tmp_path / "out").rename(tmp_path / "renamed"), tmp_path / "there"
    (tmp_path / "here").rename(there)
    opened = ["--load-config", folder / "config.yml"]

    run("ns-export", "gaussian-splat", *opened, "--output-dir", tmp_path).succeeded()
    assert (tmp_path / "splat.ply").stat().st_size > 10_000
    film = ["--pose-source", "train", "--interpolation-steps", 1, "--output-format", "images"]
    run("ns-render", "interpolate", *opened, *film, "--output-path", tmp_path / "film").succeeded()
    assert list((tmp_path / "film").iterdir())

    evaluate(folder, tmp_path / "scores.json").refused(tmp_path / "here", "LPM_DATA=")
    run("ns-render", "dataset", *opened, "--output-path", tmp_path / "views").refused("LPM_DATA=")
    resume(folder).refused("--data")
    other = write_scene(tmp_path / "other", views=10, width=64, height=48, points=50, supersampling=2)
    evaluate(folder, tmp_path / "scores.json", environment={"LPM_DATA": other}).refused("other photographs")

    found = scores(folder, tmp_path, environment={"LPM_DATA": there})["results"]
    (tmp_path / "here").symlink_to(there)
    assert found["psnr"] == scores(folder, tmp_path)["results"]["psnr"]
    (tmp_path / "here").unlink()
    resume(folder, "--data", there).succeeded()
    assert_same_training(folder, unbroken)


def test_opening_a_run_loads_the_checkpoints_values_once(unbroken, tmp_path):
    result = evaluate(unbroken, tmp_path / "scores.json", before=faults.announce_loads).succeeded()
    assert result.output.count(f"Loading every value of {checkpoints(unbroken)[-1].name}") == 1


def cut_short(path):
    path.write_bytes(path.read_bytes()[:20_000])


def flip_a_bit(path):
    contents = bytearray(path.read_bytes())
    contents[contents.index(latest(path.parents[1])["pipeline"]["_model.gauss_params.means"].numpy().tobytes())] ^= 1
    path.write_bytes(contents)


def add_an_object(path):
    torch.save(torch.load(path, weights_only=True) | {"extra": Path()}, path)


def make_newer(path):
    torch.save(torch.load(path, weights_only=True) | {"format_version": 1000}, path)


@pytest.mark.parametrize(
    ("spoil", "phrase"),
    [(cut_short, "damaged"), (flip_a_bit, "checksum"), (add_an_object, "more than tensors"), (make_newer, "Upgrade")],
)
def test_a_bad_checkpoint_is_named_and_explained(copied, tmp_path, spoil, phrase):
    path = checkpoints(copied)[-1]
    spoil(path)
    evaluate(copied, tmp_path / "scores.json").refused(path, phrase)
    resume(copied).refused(path, phrase)


def test_settings_added_after_a_run_was_stored_take_their_defaults(unbroken):
    tree = yaml.compose((unbroken / "config.yml").read_text())
    node = tree
    for name in "pipeline", "datamanager":
        (node,) = (value for key, value in node.value if key.value == name)
    node.value = [(key, value) for key, value in node.value if key.value != "matching"]
    assert yaml.load(yaml.serialize(tree), yaml.Loader).pipeline.datamanager.matching == MatchingConfig()


def test_a_capture_inside_the_cache_folder_is_found_without_that_setting(capture, tmp_path):
    inside = shutil.copytree(capture, tmp_path / "scratch" / "capture")
    words = new_run(inside, tmp_path, "--max-num-iterations", 2)
    run(*words, environment={"LPM_CACHE_DIR": inside.parent}).succeeded()
    assert scores(folder_of(tmp_path), tmp_path)
