"""`make gpu-check`, short of the wheels, which need a network."""

import json
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from gpu_check import kit, parts
from gpu_check.profiling import profile_size, time_loss
from gpu_check.scene import packed
from gpu_check.training import train
from lpm_nerfstudio.commands import Training
from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.plugin.run_config import LpmDatamanagerConfig


def test_a_packed_scene_moves_and_opens_without_pycolmap(small_capture, packed_scene, tmp_path, monkeypatch):
    original = LpmDatamanagerConfig(data=small_capture).setup()
    expected, moved = original.cached_eval[1]["image"], shutil.copytree(packed_scene, tmp_path / "moved")
    monkeypatch.setitem(sys.modules, "pycolmap", None)
    with packed(moved):
        opened = LpmDatamanagerConfig(data=moved).setup()
        assert (opened.cached_eval[1]["image"].float() - expected).abs().mean() < 5
    assert opened.train_dataset.cameras.camera_to_worlds.equal(original.train_dataset.cameras.camera_to_worlds)


@pytest.mark.slow
def test_it_trains_and_profiles_through_ns_train(packed_scene, tmp_path):
    source = Training("splatfacto-lpm", packed_scene, tmp_path / "source", 60)
    run = train(source.command, packed_scene)
    assert run["rounds"] == 1 and 0 < run["lpm_seconds"] < run["train_seconds"]
    replica = Training("splatfacto-lpm", packed_scene, tmp_path, 30_000, ["--pipeline.model.refine-every", 12])
    profile = profile_size(replica.command, packed_scene, source.folder, gaussians=2000, interval=12)
    assert profile["gaussians"] > 1500 and profile["last_round"]["zones"] > 0
    assert profile["step"]["busy_seconds"] > 0
    assert profile["round"]["slowest"] and np.isfinite([profile["step_seconds"], profile["round_seconds"]]).all()


@pytest.mark.slow
def test_its_jobs_import_none_of_the_libraries_that_the_kit_leaves_behind():
    absent = "import sys; sys.modules.update(dict.fromkeys(['pycolmap', 'av', 'pillow_heif', 'kornia', 'gsply']))"
    command = [sys.executable, "-c", f"{absent}; import gpu_check.agreement, gpu_check.profiling"]
    subprocess.run(command, cwd=kit.CHECKOUT / "scripts", check=True)


def test_the_loss_is_timed_and_compared():
    job = time_loss("cpu", 40, 60)
    assert 0 < job["difference"] < 1e-4 and not job["beyond_tolerance"] and job["seconds"] * job["unfused_seconds"] > 0


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs parts whose jobs give what `results` holds for them, and returns the file."""

    def run(*names, scale=parts.FULL, **results):
        def call(function, folder, *_, **__):
            result = ({"machine": {"gpu": "a card"}, "build": {"seconds": 1}} | results)[folder.name.replace("-", "_")]
            if result is None:
                folder.mkdir(exist_ok=True)
                (folder / "call.log").write_text("an illegal memory access")
                raise UserError("It failed.")
            return result

        monkeypatch.setattr(parts, "call", call)
        parts.Check(kit.Kit(tmp_path), scale, tmp_path / "results.json").run(list(names))
        return json.loads((tmp_path / "results.json").read_text())

    monkeypatch.setattr(parts, "CHECKOUT", tmp_path)
    (tmp_path / "scene").mkdir()
    (wheels := tmp_path / f"wheels-{kit.THIS_PYTHON}").mkdir()
    for name in kit.BROUGHT:
        with zipfile.ZipFile(wheels / f"{name}.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "")
    return run


STOCK = {"psnr": 30, "train_seconds": 90, "peak_bytes": 100, "lpm_seconds": 0}
OURS = {"psnr": 30.5, "train_seconds": 36, "peak_bytes": 50, "lpm_seconds": 0.72}


def test_parts_add_to_one_file_with_the_targets_beside_the_figures(check, tmp_path):
    assert {target["met"] for target in check("stock", stock=STOCK)["targets"]} == {None}
    targets = [each for each in check("lpm", lpm=OURS, lpm_short=OURS)["targets"] if each["met"] is not None]
    assert [each["measured"] for each in targets] == pytest.approx([0.02, -0.5, 0.4, 0.5, 0.5])
    assert [each["met"] for each in targets] == [True, True, False, True, True]
    assert list(check("mcmc", mcmc=STOCK, scale=parts.REHEARSAL)["jobs"]) == ["mcmc"]
    (earlier,) = tmp_path.glob("results-*.json")
    assert "stock" in json.loads(earlier.read_text())["jobs"]


def test_a_failed_job_stops_no_other_but_fails_the_check(check, tmp_path):
    with pytest.raises(UserError, match="These failed: stock"):
        check("stock", "mcmc", stock=None, mcmc=STOCK)
    jobs = json.loads((tmp_path / "results.json").read_text())["jobs"]
    assert (jobs["stock"], jobs["mcmc"]) == ({"error": ["an illegal memory access"]}, STOCK)


def test_it_refuses_to_pass_a_cpu_or_half_a_kit_off_as_the_check(check, tmp_path):
    with pytest.raises(UserError, match=r"no GPU.*--rehearse"):
        check("stock", machine={"gpu": None})
    next(tmp_path.glob("wheels-*/gsplat.whl")).unlink()
    with pytest.raises(UserError, match="make gpu-kit"):
        check("stock")


def test_it_starts_with_the_standard_library_alone():
    command = [sys.executable, "-S", "-m", "gpu_check", "run", "warp"]
    options = {"cwd": kit.CHECKOUT, "env": {"PYTHONPATH": "scripts"}}
    assert "no part 'warp'" in subprocess.run(command, **options, capture_output=True, text=True).stderr
