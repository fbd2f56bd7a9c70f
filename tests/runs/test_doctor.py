import shlex
import sys

import pytest
import torch

from lpm_nerfstudio import system_packages
from lpm_nerfstudio.cli.doctor import Doctor


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """The only folder on the PATH of a sound machine without a GPU."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("LPM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(system_packages, "LIBRARIES", {"libm.so.6": "libc6"})
    (tmp_path / "ffmpeg").touch(0o755)
    return tmp_path


def problems(capsys):
    with pytest.raises(SystemExit) as stop:
        Doctor().main()
    assert stop.value.code == 1
    lines = capsys.readouterr().out.splitlines()
    return {line.split()[1].rstrip(":"): lines[i + 1] for i, line in enumerate(lines) if line.startswith("PROBLEM")}


def test_missing_weights_are_no_failure(programs, capsys):
    Doctor().main()
    assert "optional matcher weights" in capsys.readouterr().out


def test_a_broken_kornia_is_reported_and_the_checks_go_on(programs, monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "lpm_nerfstudio.matching.lightglue", raising=False)
    monkeypatch.setitem(sys.modules, "kornia.feature", None)
    Doctor().main()
    *_, finding, fix, last = capsys.readouterr().out.splitlines()
    assert "kornia cannot be imported" in finding and "kornia-rs" in fix and "cache" in last


def test_each_problem_comes_with_its_command(programs, monkeypatch, capsys):
    (programs / "ffmpeg").unlink()
    (programs / "cache").write_text("a file where the folder should be")
    monkeypatch.setitem(system_packages.LIBRARIES, "libabsent.so.1", "libabsent1")
    fixes = problems(capsys)
    assert fixes.keys() == {"system", "ffmpeg", "cache"}
    assert shlex.split(fixes["system"])[-2:] == ["install", "libabsent1"]
    assert "install ffmpeg" in fixes["ffmpeg"] and "LPM_CACHE_DIR" in fixes["cache"]


def test_make_names_the_packages_that_it_cannot_install(programs, monkeypatch):
    monkeypatch.setitem(system_packages.LIBRARIES, "libabsent.so.1", "libabsent1")
    with pytest.raises(SystemExit, match=r"sudo apt-get install libabsent1 chromium$"):
        system_packages.install_missing(["ffmpeg", "chromium"])


def test_windows_is_given_commands_that_it_has(programs, monkeypatch):
    monkeypatch.setattr(system_packages.sys, "platform", "win32")
    with pytest.raises(SystemExit, match=r"winget install chromium$"):
        system_packages.install_missing(["chromium"])
