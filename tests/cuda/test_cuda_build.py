"""What gsplat's first-use build is given. A stand-in for torch's compiler call records it: the build takes minutes."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import gsplat
import pytest
import torch
from torch.utils import cpp_extension

from lpm_nerfstudio import cuda_build, health
from lpm_nerfstudio.errors import UserError

BACKEND = "gsplat.cuda._backend"
REAL_NVCC, REAL_PATH = shutil.which("nvcc"), os.environ["PATH"]
NVCC = """#!/bin/sh
echo 'Cuda compilation tools, release {release}, V{release}.88'
echo '#$ INCLUDES="-I{folder}/targets/include"  ' >&2
echo '#$ LIBRARIES=  "-L{folder}/targets/lib/stubs" "-L{folder}/targets/lib"' >&2
"""


def make_toolkit(folder, release):
    """Its headers are not beside its compiler."""
    (folder / "bin").mkdir(parents=True)
    (folder / "bin/nvcc").write_text(NVCC.format(folder=folder, release=release))
    (folder / "bin/nvcc").chmod(0o755)
    return str(folder)


@pytest.fixture(autouse=True)
def bare_machine(tmp_path, monkeypatch):
    """A torch for CUDA 13, and no compiler."""
    for name in "MAX_JOBS", "LIBRARY_PATH", "CPATH", "CUDA_HOME", "TORCH_CUDA_ARCH_LIST":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "on-path/bin"))
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "builds"))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", None)
    installed = cuda_build.distributions
    monkeypatch.setattr(cuda_build, "distributions", lambda name: installed(name=name, path=[str(tmp_path / "site")]))
    monkeypatch.setitem(sys.modules, BACKEND, None)  # so that whatever the test imports is forgotten
    del sys.modules[BACKEND]


@pytest.fixture
def wheels(tmp_path):
    (tmp_path / "site/nvidia_cuda_nvcc-13.0.88.dist-info").mkdir(parents=True)
    return make_toolkit(tmp_path / "site/nvidia/cu13", "13.0")


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", make_toolkit(tmp_path / "my cuda", "13.1"))
    return cpp_extension.CUDA_HOME


def given_to_the_build():
    with cuda_build.build_environment() as folder:
        return dict(os.environ, folder=folder, toolkit=cpp_extension.CUDA_HOME)


def test_headers_come_from_the_toolkit_that_torch_chose_and_not_from_the_path(toolkit, tmp_path):
    make_toolkit(tmp_path / "on-path", "11.8")
    given = given_to_the_build()
    assert given["CPATH"] == f"{toolkit}/targets/include"
    assert given["LIBRARY_PATH"] == f"{toolkit}/targets/lib/stubs:{toolkit}/targets/lib"
    subprocess.run(["ninja", "--version"], env={"PATH": given["PATH"]}, check=True)


def test_a_whole_toolkit_builds_as_stock_gsplat_would_even_beside_the_wheels(toolkit, wheels, tmp_path):
    Path(toolkit, "include").mkdir()
    Path(toolkit, "include/cuda_runtime.h").touch()
    given = given_to_the_build()
    assert (given["toolkit"], given["folder"]) == (toolkit, tmp_path / "builds/gsplat_cuda")
    assert not given.keys() & {"CPATH", "LIBRARY_PATH"}


def test_the_wheels_replace_a_toolkit_of_another_cuda_in_a_folder_of_their_own(wheels, tmp_path, monkeypatch):
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", old := make_toolkit(tmp_path / "old", "11.8"))
    given = given_to_the_build()
    assert given["toolkit"] == wheels and given["folder"] != tmp_path / "builds/gsplat_cuda"
    assert f"{wheels}/lib/libcudart.so.13" in Path(given["LIBRARY_PATH"], "libcudart.so").read_text()
    assert old == cpp_extension.CUDA_HOME
    written = (header := Path(given["CPATH"], "torch/extension.h")).stat().st_mtime_ns
    given_to_the_build()
    assert header.stat().st_mtime_ns == written


@pytest.mark.skipif(REAL_NVCC is None, reason="needs nvcc")
@pytest.mark.slow
def test_the_short_header_serves_the_kernel_that_does_arithmetic_on_tensors(wheels, tmp_path):
    sources = Path(gsplat.__file__).parent / "cuda/csrc"
    includes = [sources / "third_party/glm", sysconfig.get_path("include")]
    # As system folders, which is how torch passes its own, these come after CPATH.
    flags = [word for folder in [*includes, *cpp_extension.include_paths()] for word in ("-isystem", folder)]
    front_end = [REAL_NVCC, "-cuda", "-std=c++20", *cpp_extension.COMMON_NVCC_FLAGS, *flags, "-MD", "-o", "out.ii"]
    environment = {"PATH": REAL_PATH, "CPATH": given_to_the_build()["CPATH"]}
    subprocess.run(
        [*front_end, sources / "rasterize_to_indices_in_range.cu"], env=environment, cwd=tmp_path, check=True
    )
    assert "torch/nn.h" not in (tmp_path / "out.d").read_text()


def test_only_the_card_at_hand_is_built_for_unless_a_build_is_there(toolkit, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5 8.0;8.6 9.0+PTX")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (8, 6))
    assert "TORCH_CUDA_ARCH_LIST" not in given_to_the_build()
    (tmp_path / "builds/gsplat_cuda/gsplat_cuda.so").touch()
    given = given_to_the_build()
    assert "TORCH_CUDA_ARCH_LIST" in given and given["folder"] == tmp_path / "builds/gsplat_cuda"


def test_the_build_starts_no_more_jobs_than_fit_in_memory(toolkit, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    for free, jobs in (1, "1"), (13, "3"), (500, "16"):
        monkeypatch.setattr(cuda_build, "free_memory", lambda free=free: free * 2**30)
        assert given_to_the_build()["MAX_JOBS"] == jobs
    monkeypatch.setenv("MAX_JOBS", "7")
    assert given_to_the_build()["MAX_JOBS"] == "7"


def test_an_interrupted_build_keeps_its_finished_files(toolkit, monkeypatch):
    def interrupted(*_, build_directory, **__):
        Path(build_directory, "first.cuda.o").touch()
        raise KeyboardInterrupt

    monkeypatch.setattr(cpp_extension, "load", interrupted)
    with pytest.raises(KeyboardInterrupt):
        cuda_build.load_gsplat()
    monkeypatch.setattr(cpp_extension, "load", lambda *_, build_directory, **__: os.listdir(build_directory))
    assert "first.cuda.o" in cuda_build.load_gsplat()


def test_a_missing_compiler_gets_one_pip_command_and_the_environment_stays_as_it_was():
    before = dict(os.environ)
    with pytest.raises(UserError, match=r"no nvcc.\nTo fix it: .* pip install 'cuda-toolkit\[nvcc,cccl\]==13.0.\*'"):
        health.require_gsplat()
    assert dict(os.environ) == before


def test_make_installs_the_wheels_only_for_a_card_without_a_compiler(request, monkeypatch):
    commands = []
    monkeypatch.setattr(subprocess, "call", commands.append)
    cuda_build.install_compiler()
    assert not commands
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(SystemExit):
        cuda_build.install_compiler()
    request.getfixturevalue("wheels")
    cuda_build.install_compiler()
    assert commands == [cuda_build.compiler_wheels_command()]
