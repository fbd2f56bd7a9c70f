"""A card that torch cannot use stops a run, with the torch that could use it."""

import pytest
import torch

from lpm_nerfstudio import health
from lpm_nerfstudio.errors import UserError

NVIDIA_SMI = """#!/bin/sh
if [ $# = 0 ]; then echo '| NVIDIA-SMI 1.2.3    Driver Version: 1.2.3    CUDA Version: {driver}     |'
else echo {card}; fi
"""
KERNELS = {"12.1": "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90", "13.0": "sm_75 sm_80 sm_86 sm_90 sm_100 compute_120"}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def set_up(card, driver, cuda):
        (tmp_path / "nvidia-smi").write_text(NVIDIA_SMI.format(card=card, driver=driver))
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda is not None and int(float(cuda)) <= driver)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: divmod(round(10 * card), 10))
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: KERNELS[cuda].split())

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return set_up


@pytest.mark.parametrize(
    ("card", "driver", "cuda", "advice"),
    [
        (8.6, 13.0, None, r"(?s)without CUDA.*uninstall.*--index-url \S+/cu130\n"),  # as PyPI's is on Windows
        (8.6, 12.2, "13.0", r"(?s)up to 12.2.*/cu126\n"),
        (12.0, 12.8, "13.0", r"/cu128\n"),
        (8.6, 11.7, "12.1", r"/cu118\n"),
        (7.0, 13.0, "13.0", r"(?s)no kernels.*7.0.*/cu126\n"),
        (12.0, 13.0, "12.1", r"/cu130\n"),
        (7.5, 10.2, "12.1", "current driver"),
        (6.1, 12.2, "12.1", "with any torch"),
    ],
)
def test_it_stops_with_the_torch_that_fits(machine, card, driver, cuda, advice):
    machine(card, driver, cuda)
    with pytest.raises(UserError, match=advice):
        health.choose_device()


@pytest.mark.parametrize(("card", "driver", "cuda"), [(8.9, 12.0, "12.1"), (7.0, 13.0, "12.1"), (13.0, 14.0, "13.0")])
def test_a_card_that_works_is_used(machine, card, driver, cuda):
    machine(card, driver, cuda)
    assert health.choose_device() == "cuda"


def test_the_cpu_is_used_without_a_card_or_when_it_is_hidden(machine, tmp_path, monkeypatch):
    machine(8.6, 12.2, "13.0")
    with monkeypatch.context() as hidden:
        hidden.setenv("CUDA_VISIBLE_DEVICES", "")
        assert health.choose_device() == "cpu"
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho No devices were found; exit 6")
    assert health.choose_device() == "cpu"
