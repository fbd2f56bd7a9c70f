"""`ns-lpm bench quality`."""

import json
import sys

import pytest

from lpm_nerfstudio.bench.protocol import SHIPPED, read_protocol
from lpm_nerfstudio.cli.main import main
from lpm_nerfstudio.commands import Training
from lpm_nerfstudio.demo.scene import write_scene

PROTOCOL = """
steps = 400
scenes = ["a", "b|*c*"]
seeds = [0, 1]
dataparser = "capture --downscale-factor 2"

[methods]
paper = "splatfacto-lpm-paper"
other = "splatfacto-lpm --pipeline.model.sh-degree 1"
"""


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Runs the command on `PROTOCOL`, and returns results.json."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.toml").write_text(PROTOCOL)
    for scene in "a", "b|*c*":
        (tmp_path / "scenes" / scene).mkdir(parents=True)

    def run(*flags, protocol="mine.toml"):
        monkeypatch.setattr(sys, "argv", ["ns-lpm", "bench", "quality", protocol, "--data", "scenes", *flags])
        main()
        return json.loads((tmp_path / "outputs/bench/mine/results.json").read_text())

    return run


@pytest.fixture
def trained(monkeypatch):
    """Replaces training with scores that follow from the scene and seed. Lists the runs, without the warm-up."""
    runs = []

    def run(training, environment=None):
        seed = int(training.command[training.command.index("--machine.seed") + 1])
        if training.output_dir.name != "warm-up":
            runs.append((training, environment))
        others = dict.fromkeys(["ssim", "train_seconds", "wall_seconds", "peak_bytes"], 1)
        return {
            "psnr": 20 + 2 * seed if training.data.name == "a" else 30 + seed,
            "gaussians": 100 + 20 * seed,
            **others,
        }

    monkeypatch.setattr(Training, "run", run)
    return runs


@pytest.mark.slow
def test_it_trains_through_ns_train_and_training_improves_held_out_views(bench, tmp_path):
    write_scene(tmp_path / "scenes/a", views=24, width=128, height=96, points=1000, supersampling=1)
    (run,) = bench("--scenes", "a", "--methods", "paper", "--seeds", "3")["runs"]
    (warm_up,) = (tmp_path / "outputs/bench/mine/warm-up").rglob("summary.json")
    early = json.loads(warm_up.read_text())
    assert (early["steps"], run["steps"]) == (30, 400)
    assert run["psnr"] > early["psnr"] + 4
    assert run["ssim"] > early["ssim"] + 0.1
    assert run["gaussians"] > early["gaussians"]
    assert run["peak_bytes"] > 2**27  # torch alone takes more
    (config,) = (tmp_path / "outputs/bench/mine/a").rglob("config.yml")
    assert {"seed: 3", "downscale_factor: 2"} <= {line.strip() for line in config.read_text().splitlines()}


def test_the_table_gives_the_spread_over_seeds_and_keeps_names_as_text(bench, trained, tmp_path):
    bench("--methods", "paper")
    lines = (tmp_path / "outputs/bench/mine/results.md").read_text().splitlines()
    assert [[cell.strip() for cell in line.split(" | ")[:3]] for line in lines[2:5]] == [
        ["| a", "paper", "21.00 ± 1.00"],
        [r"| b\|\*c\*", "paper", "30.50 ± 0.50"],
        ["| (mean)", "paper", "25.75 ± 0.75"],
    ]


def test_a_method_can_have_its_own_steps_and_a_share_of_anothers_count(bench, trained, tmp_path):
    half = '"$half$" = { command = "splatfacto-lpm", steps = 50, capped_like = "paper", share = 0.5 }'
    (tmp_path / "mine.toml").write_text(PROTOCOL + half)
    runs = bench("--scenes", "a", "--methods", "$half$")["runs"]
    assert [run["method"] for run in runs] == ["paper", "paper", "$half$", "$half$"]
    assert [(run.steps, run.flags[:2]) for run, _ in trained[2:]] == [
        (50, ["--pipeline.model.max-gs-num", cap]) for cap in ("50", "60")
    ]
    assert ">$half$<" in (tmp_path / "outputs/bench/mine/results.svg").read_text()


def test_it_picks_up_where_it_stopped(bench, trained, tmp_path):
    bench("--seeds", "0")
    assert len(trained) == 4
    (trained[0][0].output_dir / "record.json").write_text('{"inputs": {"comm')
    assert len(bench()["runs"]) == 8
    assert len(trained) == 4 + 5
    bench()
    assert len(trained) == 4 + 5


def test_only_runs_whose_arguments_changed_are_trained_again(bench, trained, tmp_path):
    bench()
    trained.clear()
    (tmp_path / "mine.toml").write_text(PROTOCOL.replace("sh-degree 1", "sh-degree 2"))
    bench()
    assert [training.method for training, _ in trained] == ["splatfacto-lpm"] * 4
    bench("--fresh", "--scenes", "a", "--seeds", "1")
    assert len(trained) == 4 + 2


def test_runs_side_by_side_get_one_thread_and_are_not_mixed_with_others(bench, trained, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    assert {(run["jobs"], run["threads"]) for run in bench()["runs"]} == {(1, 4)}
    trained.clear()
    assert {(run["jobs"], run["threads"]) for run in bench("--jobs", "2")["runs"]} == {(2, 1)}
    assert [environment for _, environment in trained] == [{"OMP_NUM_THREADS": "1"}] * 8


def test_a_yardstick_becomes_a_row(bench, trained, tmp_path):
    (tmp_path / "stock.py").write_text(
        "import json, sys\n"
        "steps, seed = map(int, sys.argv[2:])\n"
        "print('a warning', file=sys.stderr)\n"
        "print(json.dumps(dict(psnr=steps / 10 + seed, ssim=1, gaussians=7, steps=steps, cpu_seconds=9)))"
    )
    row = bench("--scenes", "a", "--yardstick", ".")["summary"][0]
    assert (row["method"], row["psnr"]) == ("yardstick", {"mean": 40.5, "min": 40, "max": 41})


def test_a_failed_run_names_its_log_and_leaves_no_result(bench, trained, tmp_path):
    (tmp_path / "stock.py").write_text("raise SystemExit('no images')")
    with pytest.raises(SystemExit, match=r"(?s)train\.log.*no images"):
        bench("--yardstick", ".")
    assert not list(tmp_path.rglob("record.json"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--scenes", "fox"], "no scene .*scenes/fox"),
        (["--methods", "best"], "no method 'best'. It has paper, other"),
        (["--jobs", "0"], "--jobs is 0"),
        (["--yardstick", "scenes"], "scenes has no stock.py"),
        (["--output-dir", "mine.toml/inside"], "Cannot make the folder .*mine.toml/inside"),
    ],
)
def test_bad_flags_get_one_message(bench, flags, message):
    with pytest.raises(SystemExit, match=message):
        bench(*flags)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("steps = 400", "steps = ", "Cannot parse the protocol mine.toml"),
        ("steps = 400", "steps = 0", "'steps' is missing or wrong"),
        ("seeds = [0, 1]", "", "'seeds' is missing or wrong"),
        ("seeds", "seed", "unknown key 'seed'"),
        ('"splatfacto-lpm-paper"', '" "', "'paper' of mine.toml, 'command' is missing or wrong"),
        ('"splatfacto-lpm-paper"', '{ command = "a", capped_like = "other" }', "label of an earlier method"),
        ('"splatfacto-lpm-paper"', '{ command = "a", step = 4 }', "unknown key 'step'"),
        ("sh-degree 1", "sh-degree '1", "No closing quotation"),
    ],
)
def test_a_bad_protocol_gets_one_message(bench, tmp_path, right, wrong, message):
    (tmp_path / "mine.toml").write_text(PROTOCOL.replace(right, wrong))
    with pytest.raises(SystemExit, match=message):
        bench()


def test_an_unknown_protocol_is_told_the_known_ones(bench):
    with pytest.raises(SystemExit, match=r"quik .*ablation, .*quick"):
        bench(protocol="quik")


@pytest.mark.parametrize("name", sorted(path.stem for path in SHIPPED.glob("*.toml")))
def test_the_shipped_protocols_name_settings_that_exist(name):
    from nerfstudio.configs.method_configs import all_methods

    for method, *flags in (each.command for each in read_protocol(name).methods.values()):
        for flag, value in zip(flags[::2], flags[1::2], strict=True):
            setting = all_methods[method]
            for part in flag.removeprefix("--").replace("-", "_").split("."):
                setting = setting[part] if isinstance(setting, dict) else getattr(setting, part)
            assert str(setting) != value, f"{flag} {value} changes nothing"
