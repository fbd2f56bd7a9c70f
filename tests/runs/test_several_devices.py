"""Real processes over gloo, through `ns-train`."""

import json
import re
import shlex
import shutil
import signal
import socket
from functools import partial

import psutil
import pytest
import rank_faults as ranks
import run_faults as faults
import torch
from rank_faults import forked
from run_commands import (
    Command,
    assert_same_training,
    checkpoints,
    folder_of,
    latest,
    metrics_of,
    new_run,
    resume,
    run,
    summary_of,
)

from lpm_nerfstudio.cache import cache_folder

pytestmark = pytest.mark.slow

STEPS = 24
BRIEF = "--max-num-iterations", STEPS, "--pipeline.model.refine-every", 7, "--pipeline.model.num-downscales", 0
LOOPBACK = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
TWO = "--machine.num-devices", 2


def job(capture, output, *flags, faults=()):
    """Two ranks that keep their diaries in `output`."""
    before = forked(partial(ranks.keep_diary, output), *faults)
    return run(*new_run(capture, output, *BRIEF, *TWO, *flags), before=before)


def at(step, rank, fault, *arguments):
    return faults.at_step(step, ranks.on_rank, rank, fault, *arguments)


def diaries(folder):
    return [[json.loads(line) for line in path.read_text().splitlines()] for path in sorted(folder.glob("rank-*"))]


def assert_replicas_agree(folder, steps=range(STEPS)):
    """On the attempt at each step that counted."""
    first, *others = ({line["step"]: line["digest"] for line in diary} for diary in diaries(folder))
    assert list(first) == list(steps) and len(set(first.values())) == len(first)
    assert others and all(other == first for other in others)


def assert_no_rank_is_left(folder):
    for diary in diaries(folder):
        try:
            process = psutil.Process(diary[0]["pid"])
            for _ in range(6000):  # Nothing may be there to collect an orphan's status.
                if process.status() == psutil.STATUS_ZOMBIE or not psutil.wait_procs([process], 0.1)[1]:
                    break
            else:
                pytest.fail(f"{process} lives on")
        except psutil.NoSuchProcess:
            pass


def assert_on_loopback(folder):
    addresses = [json.loads(path.read_text()) for path in folder.glob("addresses-*")]
    assert len(addresses) == 2 and all(each and set(each) <= LOOPBACK for each in addresses)


@pytest.fixture(scope="module")
def pair(capture, tmp_path_factory):
    """The output folder of a job that nothing disturbed."""
    output, keep = tmp_path_factory.mktemp("pair"), ("--save-only-latest-checkpoint", False, "--steps-per-save", 13)
    job(capture, output, *keep, faults=[faults.at_step(1, ranks.note_addresses, output)]).succeeded()
    return output


def test_two_ranks_take_the_views_in_turn_and_leave_one_run(pair, unbroken):
    assert_replicas_agree(pair)
    views = [line["view"] for lines in zip(*diaries(pair), strict=True) for line in lines]
    assert all(sorted(views[start : start + 8]) == list(range(8)) for start in range(0, 2 * STEPS, 8))
    folder = folder_of(pair)
    assert summary_of(folder)["gaussians"] > diaries(pair)[0][0]["count"]
    assert metrics_of(folder)[-1]["lpm_zones"] > 0
    assert [row["step"] for row in metrics_of(folder)] == [0, STEPS - 1]
    assert len(list(folder.glob("events.*"))) == 1
    ours, alone = (
        re.findall(r".* matches between .*", (each / "train.log").read_text()) for each in (folder, unbroken)
    )
    assert ours == alone and len(ours) == 1
    assert_on_loopback(pair)


def test_a_round_gets_the_latest_error_maps_of_both_ranks(pair):
    maps = torch.load(checkpoints(folder_of(pair))[0], weights_only=True)["strategy"]["error_maps"]
    assert [each["view_id"] for each in maps] == [diary[step]["view"] for step in (12, 13) for diary in diaries(pair)]


@pytest.mark.parametrize(("strategy", "count"), [("default", 2), ("mcmc", 3)])
def test_replicas_agree_under_the_other_rules_of_growth(capture, tmp_path, strategy, count):
    flags = "--pipeline.model.strategy", strategy, "--pipeline.model.camera-optimizer.mode", "SO3xR3"
    job(capture, tmp_path, *flags, "--machine.num-devices", count).succeeded()
    assert len(diaries(tmp_path)) == count
    assert_replicas_agree(tmp_path)
    assert len({line["count"] for line in diaries(tmp_path)[1]}) > 1


def test_gradients_and_statistics_are_those_of_one_process_that_sees_the_same_views(capture, tmp_path):
    settings = {"strategy": "default", "opacity-penalty": 0.01, "cull-alpha-thresh": 0.1, "background-color": "black"}
    settings |= {"camera-optimizer.mode": "SO3xR3", "use-bilateral-grid": True, "lpm.enabled": False}
    settings |= {"sh-degree-interval": 100, "max-angular-size": None}
    flags = [word for name, value in settings.items() for word in (f"--pipeline.model.{name}", value)]

    def stand_still(count):
        output, length = tmp_path / str(count), ("--max-num-iterations", 6 // count, "--machine.num-devices", count)
        before = forked(partial(ranks.note_gradients_and_stand_still, output / "gradients.pt"))
        run(*new_run(capture, output, *BRIEF, *flags, *length), before=before).succeeded()
        return torch.load(output / "gradients.pt"), latest(folder_of(output))["strategy"]

    (single, expected), (shared, found) = stand_still(1), stand_still(2)
    assert {"camera_optimizer.pose_adjustment", "bil_grids.grids", "gauss_params.means"} <= shared[2].keys()
    for name in single[4]:
        torch.testing.assert_close(shared[2][name], (single[4][name] + single[5][name]) / 2, rtol=1e-4, atol=1e-9)
    for name in "grad2d", "count", "radii":
        torch.testing.assert_close(found[name], expected[name], rtol=1e-5, atol=0)


def test_a_signal_to_either_rank_stops_both_and_they_resume_exactly(capture, pair, tmp_path):
    stopped = job(capture, tmp_path, faults=[at(12, 1, faults.receive, signal.SIGTERM)])
    assert stopped.status == 143 and latest(folder_of(tmp_path))["step"] == 12, stopped.output
    words = shlex.split(stopped.output.partition("To resume: ")[2])
    stopped = run(*words, before=forked(at(14, 0, faults.receive, signal.SIGINT)))
    assert stopped.status == 130 and "Traceback" not in stopped.output and "Error" not in stopped.output, stopped.output
    # This time the rank is spawned, as a user's are, and so looks for the compiled kernels itself.
    run(*words, environment={"LPM_CACHE_DIR": cache_folder("")}).succeeded()
    assert_same_training(folder_of(tmp_path), folder_of(pair))


def test_a_checkpoint_resumes_on_any_number_of_devices(pair, tmp_path):
    folder = shutil.copytree(folder_of(pair), tmp_path / "run")
    checkpoints(folder)[-1].unlink()
    alone = resume(folder, "--machine.num-devices", 1, before=faults.at_step(18, faults.receive, signal.SIGTERM))
    assert "on the CPU" in alone.output and latest(folder)["step"] == 18
    # What a checkpoint holds need not be what the ranks find in the capture.
    checkpoint = latest(folder)
    checkpoint["pipeline"]["_model._extra_state"] *= 1.1
    checkpoint["pipeline"]["_model.dome.sphere"][3] = 100
    torch.save(checkpoint, checkpoints(folder)[-1])
    resume(folder, *TWO, before=forked(partial(ranks.keep_diary, tmp_path))).succeeded()
    assert_replicas_agree(tmp_path, range(19, STEPS))
    # It drew fewer views, and so short a run moves by half a decibel with the choices of one round.
    assert summary_of(folder)["psnr"] == pytest.approx(summary_of(folder_of(pair))["psnr"], abs=1.5)


def two_machines(capture, folder, *flags_of_second):
    with socket.socket() as held:  # Bound but not listening, the port is the job's alone.
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        flags = *BRIEF, "--machine.num-machines", 2, "--machine.dist-url", f"tcp://127.0.0.1:{held.getsockname()[1]}"
        second = *flags, "--machine.machine-rank", 1, *flags_of_second
        before = faults.at_step(1, ranks.note_addresses, folder)
        with (
            Command(*new_run(capture, folder / "0", *flags), before=before) as one,
            Command(*new_run(capture, folder / "1", *second), before=before) as other,
        ):
            return one.finish(), other.finish()


def test_two_machines_train_as_two_devices_do(capture, pair, tmp_path):
    for result in two_machines(capture, tmp_path):
        result.succeeded()
    assert_same_training(folder_of(tmp_path / "0"), folder_of(pair))
    assert not (tmp_path / "1").exists()
    assert_on_loopback(tmp_path)


def test_machines_with_different_commands_are_told_so(capture, tmp_path):
    for result in two_machines(capture, tmp_path, "--max-num-iterations", 30):
        result.refused("different settings")
    assert not list(tmp_path.iterdir())


def test_evaluating_pausing_and_rendering_on_the_first_rank_change_nothing(capture, pair, tmp_path):
    result = job(capture, tmp_path, "--steps-per-eval-image", 9, faults=[partial(ranks.pause_and_render_at, 5)])
    assert "Paused before step 6" in result.succeeded().output
    assert_same_training(folder_of(tmp_path), folder_of(pair))


def test_the_ranks_follow_the_length_that_a_time_limit_gives(capture, tmp_path):
    job(capture, tmp_path, "--max-minutes", 1e-6).succeeded()
    steps = summary_of(folder_of(tmp_path))["steps"]
    assert steps < STEPS
    assert_replicas_agree(tmp_path, range(steps))


def test_pausing_lpm_on_the_first_rank_pauses_it_for_all(capture, tmp_path):
    job(capture, tmp_path, faults=[at(0, 0, ranks.pause_lpm)]).succeeded()
    assert_replicas_agree(tmp_path)
    assert "lpm_zones" not in metrics_of(folder_of(tmp_path))[-1]


def test_memory_that_runs_out_on_one_rank_lowers_the_budget_of_all(capture, tmp_path):
    shortages = [
        at(0, 1, ranks.have_no_room_for_moments),
        at(3, 1, faults.run_out_of_memory, 1),
        at(5, 0, faults.run_out_of_memory, 1),
        at(7, 1, ranks.have_no_room_for_a_copy),
        at(10, 1, ranks.have_no_room_in_the_strategy),
        at(14, 0, ranks.have_no_room_in_the_strategy),
    ]
    assert job(capture, tmp_path, faults=shortages).succeeded().output.count("Memory ran out") == len(shortages)
    assert_replicas_agree(tmp_path)
    first, *_, last = diaries(tmp_path)[1]
    assert last["count"] <= latest(folder_of(tmp_path))["strategy"]["budget"] < 0.7 * first["count"]


@pytest.mark.parametrize("dead", [0, 1])
def test_a_dead_rank_ends_the_job_with_an_error(capture, tmp_path, dead):
    result = job(capture, tmp_path, "--steps-per-save", 2, faults=[at(3, dead, faults.receive, signal.SIGKILL)])
    if dead:
        result.refused("Lost contact with another rank", "step 2 is safe")
    else:
        assert result.status == -signal.SIGKILL
    assert_no_rank_is_left(tmp_path)


def test_a_job_that_cannot_start_says_why_and_ends(capture, tmp_path):
    job(capture, tmp_path, "--output-dir", "/dev/null/runs").refused("Cannot write the run")
    job(capture, tmp_path, faults=[ranks.die_before_meeting]).refused("ended before all had met")
