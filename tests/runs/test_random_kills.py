"""For more kills: LPM_KILLS=50 pytest tests/runs/test_random_kills.py -s"""

import os
import random
import signal
import time
from collections import Counter

import pytest
from run_commands import (
    DEFAULT,
    Command,
    assert_same_training,
    checkpoints,
    folder_of,
    latest,
    metrics_of,
    new_run,
    summary_of,
)

KILLS = int(os.environ.get("LPM_KILLS", 5))
# So that kills land in saves, and in matching that is cached.
FLAGS = ["--steps-per-save", 2, "--pipeline.datamanager.matching.matcher", "sift", "--pipeline.model.max-gs-num", 1500]


def start(capture, output, cache):
    """As a user would after a kill."""
    folder = folder_of(output)
    resuming = ["ns-train", DEFAULT, "--load-dir", folder]
    words = resuming if (folder / "config.yml").exists() else new_run(capture, output, *FLAGS)
    return Command(*words, environment={"LPM_CACHE_DIR": cache})


@pytest.fixture(scope="module")
def left_alone(detailed_capture, tmp_path_factory):
    output = tmp_path_factory.mktemp("left_alone")
    with start(detailed_capture, output, output / "cache") as command:
        command.finish().succeeded()
    return folder_of(output)


def saved_step(folder):
    return latest(folder)["step"] if checkpoints(folder) else -1


def where_it_landed(output):
    if list(output.glob("cache/*/*.staging")):
        return "filling the cache"
    return "writing a file of the run" if (folder_of(output) / ".partial").exists() else "elsewhere"


@pytest.mark.slow
def test_random_kills_lose_nothing(detailed_capture, left_alone, tmp_path):
    usual = summary_of(left_alone)
    chance, landed, runs = random.Random(1), Counter(), 0
    while landed.total() < KILLS:
        runs += 1
        output, step = tmp_path / str(runs), -1
        folder = folder_of(output)
        while True:
            with start(detailed_capture, output, output / "cache") as command:
                if landed.total() < KILLS:
                    command.wait_for(lambda: "Training " in command.output)
                    time.sleep(chance.uniform(0, usual["setup_seconds"] + usual["train_seconds"]))
                    command.process.kill()
                result = command.finish()
            if result.status != -signal.SIGKILL:
                break
            assert saved_step(folder) >= step
            step = saved_step(folder)
            landed[where_it_landed(output)] += 1
        result.succeeded()
        assert_same_training(folder, left_alone)
        assert [row["loss"] for row in metrics_of(folder)] == [row["loss"] for row in metrics_of(left_alone)]
    print(f"{KILLS} kills in {runs} runs: {dict(landed)}")


@pytest.mark.slow
def test_two_runs_fill_an_empty_cache_once(detailed_capture, left_alone, tmp_path):
    with (
        start(detailed_capture, tmp_path / "first", tmp_path / "cache") as first,
        start(detailed_capture, tmp_path / "second", tmp_path / "cache") as second,
    ):
        outputs = [command.finish().succeeded().output for command in (first, second)]
    assert sum("Matching views" in output for output in outputs) == 1
    for name in "first", "second":
        assert_same_training(folder_of(tmp_path / name), left_alone)
