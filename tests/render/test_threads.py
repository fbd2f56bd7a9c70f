from types import SimpleNamespace

import pytest
import torch

from lpm_nerfstudio.render import threads


@pytest.fixture
def run_for_a_second(monkeypatch):
    """On four cores, of which this process may use the first three."""
    clock, own, cores = [0.0], [0.0], [SimpleNamespace(user=0.0, system=0.0) for _ in range(4)]
    monkeypatch.setattr(threads, "time", SimpleNamespace(monotonic=lambda: clock[0], process_time=lambda: own[0]))
    process = SimpleNamespace(cpu_affinity=lambda: [0, 1, 2])
    monkeypatch.setattr(threads, "psutil", SimpleNamespace(Process=lambda: process, cpu_times=lambda percpu: cores))

    def run(ours, others):
        clock[0], own[0] = clock[0] + 1, own[0] + ours
        cores[0].user, cores[3].user = cores[0].user + ours + others, cores[3].user + 1

    return run


def test_the_kernels_take_the_cores_that_others_leave(run_for_a_second):
    free = threads.FreeCores(most=3)
    for ours, others, expected in (3, 0, 3), (2.25, 0.75, 2), (2, 1, 2), (0.2, 2.8, 1), (1, 0.1, 3):
        run_for_a_second(ours, others)
        assert free.count() == expected


def test_torch_has_few_threads_meanwhile_and_its_number_is_the_limit(run_for_a_second):
    usual = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with threads.on_free_cores():
            run_for_a_second(1, 0)
            assert (torch.get_num_threads(), threads.kernel_threads()) == (1, 2)
        assert torch.get_num_threads() == threads.kernel_threads() == 2
    finally:
        torch.set_num_threads(usual)
