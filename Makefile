# Every target does its own set-up into .venv/. Choose the interpreter with `make demo PYTHON=/path/to/python`.
PYTHON ?= $(shell python3.11 -c 'import sys; print(sys.executable)' 2>/dev/null || echo python3)
BIN := .venv/bin

.PHONY: demo test lint check-install gpu-kit gpu-check demo-packages test-packages
.NOTPARALLEL:

demo: demo-packages .venv/.installed
	$(BIN)/ns-lpm demo

# Two workers of one thread each get through the suite sooner than one of two.
test: test-packages .venv/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --durations 10

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

check-install: demo-packages .venv/.installed
	scripts/check-install.sh $(BIN)/python

# docs/gpu.md describes these two. The second installs nothing, and runs wherever the checkout and its kit are copied.
gpu-kit: demo-packages .venv/.installed
	$(if $(SCENE),,$(error Name a capture: make gpu-kit SCENE=/path/to/capture))
	PYTHONPATH=scripts $(BIN)/python -m gpu_check prepare "$(SCENE)" $(if $(GPU_PYTHON),--python $(GPU_PYTHON)) $(ARGS)

gpu-check: PYTHON = $(if $(wildcard .venv/.installed),$(BIN)/python,python3)
gpu-check:
	PYTHONPATH=scripts $(PYTHON) -m gpu_check run $(PARTS) $(ARGS)

demo-packages:
	$(PYTHON) -m lpm_nerfstudio.system_packages ffmpeg

test-packages:
	$(PYTHON) -m lpm_nerfstudio.system_packages ffmpeg chromium npm

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable '.[dev]'
	touch .venv/.installed $@
