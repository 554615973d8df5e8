# Each target installs what it needs, except test-cuda, which uses $(PYTHON) as it is.
VENV ?= .venv
PYTHON ?= python3
# The release in $(VENV). For another: make demo test TORCH=2.16.0 VENV=.venvs/newest
TORCH ?= 2.13.0
BIN = $(VENV)/bin

# The last patch of each release that autopar/torch_compat/releases.py allows, and the newest Python that torch supports.
TORCHES = 2.11.0 2.12.1 2.13.0 2.14.1 2.15.0 2.16.0
NEWEST_TORCH = $(lastword $(TORCHES))
NEWEST_PYTHON = 3.15
NULL_GPU_TORCH = 2.14.1

# Quick, and broad: every patch of torch, each kind of strategy, real models, Inductor, checkpoints and the Trainer.
QUICK = tests/torch_compat/test_patches.py tests/test_releases.py tests/capture/test_writes.py \
	tests/capture/test_reads.py tests/capture/test_checkpoints.py tests/capture/test_threads.py \
	tests/capture/test_templates.py tests/checkpoint/test_versions.py

# Without bytecode, every process that a test starts would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-cuda test-null-gpu test-torches test-newest-torch test-newest-python lint install \
	other-torches
.PRECIOUS: .venvs/torch-%/.installed

demo: $(VENV)/.installed-hf
	$(BIN)/python examples/demo.py $(ARGS)

test: install
	$(BIN)/python -m pytest -n 2 --dist worksteal -m 'not slow and not null_gpu' $(ARGS)

test-all: install
	$(BIN)/python -m pytest -n 2 --dist worksteal -m 'not null_gpu' $(ARGS)

test-cuda:
	$(PYTHON) -m pytest tests/cuda -m cuda $(ARGS)

test-null-gpu: .venvs/torch-$(NULL_GPU_TORCH)/.installed
	$(<D)/bin/python -m pytest -n 2 --dist worksteal -m null_gpu tests/null_gpu $(ARGS)

test-torches: $(TORCHES:%=test-torch-%) test-newest-python

test-newest-torch: test-torch-$(NEWEST_TORCH)

test-torch-%: .venvs/torch-%/.installed
	$(<D)/bin/python -m pytest -n 2 --dist worksteal $(QUICK) $(ARGS)

test-newest-python: .venvs/python-$(NEWEST_PYTHON)/.installed
	$(<D)/bin/python -m pytest -n 2 --dist worksteal $(QUICK) $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: $(VENV)/.installed-dev

other-torches: .venvs/torch-$(NULL_GPU_TORCH)/.installed .venvs/torch-$(NEWEST_TORCH)/.installed

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# torch comes first, and pinned, or another package would choose its release.
$(VENV)/.installed-%: setup.cfg | $(BIN)/pip
	$(BIN)/pip install torch==$(TORCH)
	$(BIN)/pip install --editable '.[$*]'
	touch $@

# A CUDA build takes 5 GB. uv shares the files that these environments have in common, and finds or fetches a Python.
$(BIN)/uv: | $(BIN)/pip
	$(BIN)/pip install uv

.venvs/torch-%/.installed: setup.cfg | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) torch==$* --editable '.[test]'
	touch $@

.venvs/python-$(NEWEST_PYTHON)/.installed: setup.cfg | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(NEWEST_PYTHON) $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) torch==$(NEWEST_TORCH) --editable '.[test]'
	touch $@
