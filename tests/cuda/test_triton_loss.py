"""The GPU's loss kernel, without a GPU. Triton reads its settings when it is imported, so each test has a process."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

INTERPRETED = """
import torch
from lpm_nerfstudio.render import triton_loss
from lpm_nerfstudio.render.loss import disagreement
triton_loss._MOST_PROGRAMS = 5  # so that a program takes several tiles
for size in (11, 11), (44, 45), (13, 100), (90, 50):
    print(disagreement(triton_loss.TritonLoss.apply, *size, torch.device("cpu")))
"""

COMPILED = """
import triton
from triton.backends.compiler import GPUTarget
from lpm_nerfstudio.render.triton_loss import SIDE, WARPS, WINDOW, loss_kernel
kinds = ["*fp32"] * 6 + ["i32"] * 2 + ["fp32"] * 4 + ["constexpr"] * 2
source = triton.compiler.ASTSource(loss_kernel, dict(zip(loss_kernel.arg_names, kinds)), dict(side=SIDE, window=WINDOW))
for card in 80, 90:
    built = triton.compile(source, GPUTarget("cuda", card, 32), {"num_warps": WARPS})
    print(f".target sm_{card}" in built.asm["ptx"] and built.asm["cubin"][1:4].decode())
"""


def output_of(program, **settings):
    result = subprocess.run([sys.executable, "-c", program], env=os.environ | settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_in_the_interpreter_it_gives_torchs_loss_and_gradient():
    assert [float(each) < 1e-4 for each in output_of(INTERPRETED, TRITON_INTERPRET="1")] == [True] * 4


def test_it_compiles_for_ampere_and_hopper(tmp_path):
    assert output_of(COMPILED, TRITON_CACHE_DIR=str(tmp_path)) == ["ELF", "ELF"]
