# Every target does its own set-up into .venv/. Choose the interpreter with `make demo PYTHON=/path/to/python`.
SUPPORTED := import sys, ensurepip; assert (3, 10) <= sys.version_info < (3, 13); print(sys.executable)
FOUND := $(shell for name in python3.11 python3.12 python3.10 python3 python; do $$name -c '$(SUPPORTED)' 2>/dev/null && break; done)
PYTHON ?= $(or $(FOUND),$(error Found no Python 3.10, 3.11 or 3.12 with venv (on Debian, python3-venv). Name one with PYTHON=))
BIN := .venv/bin
# Two workers of one thread each get through the suite sooner than one of two.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 2 --dist loadfile --durations 10
ENVIRONMENTS ?= oldest $(if $(NERFSTUDIO_MAIN),main) newest

.PHONY: demo test test-slow lint test-environments gpu-kit gpu-check demo-packages test-packages
.NOTPARALLEL:

demo: demo-packages .venv/.installed
	$(BIN)/python -m lpm_nerfstudio.cuda_build
	$(BIN)/ns-lpm demo

test: test-packages .venv/.installed-dev
	$(PYTEST) -m "not slow"

test-slow: test-packages .venv/.installed-dev
	$(PYTEST) -m slow

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# docs/contributing.md describes the next three. The last installs nothing, and runs wherever the checkout and its kit are copied.
test-environments: test-packages .venv/.installed-dev
	$(BIN)/python scripts/environments.py $(ENVIRONMENTS) $(if $(NERFSTUDIO_MAIN),--nerfstudio-main "$(NERFSTUDIO_MAIN)") $(ARGS)

gpu-kit: demo-packages .venv/.installed
	$(if $(SCENE),,$(error Name a capture: make gpu-kit SCENE=/path/to/capture))
	PYTHONPATH=scripts $(BIN)/python -m gpu_check prepare "$(SCENE)" $(if $(GPU_PYTHON),--python $(GPU_PYTHON)) $(ARGS)

gpu-check: PYTHON = $(if $(wildcard .venv/.installed),$(BIN)/python,python3)
gpu-check:
	PYTHONPATH=scripts $(PYTHON) -m gpu_check run $(PARTS) $(ARGS)

demo-packages:
	"$(PYTHON)" -m lpm_nerfstudio.system_packages ffmpeg

test-packages:
	"$(PYTHON)" -m lpm_nerfstudio.system_packages ffmpeg chromium npm

$(BIN)/pip:
	"$(PYTHON)" -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --prefer-binary --editable .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --prefer-binary --editable '.[dev]'
	touch .venv/.installed $@
