# Each target installs what it needs into $(VENV), except test-cuda, which uses $(PYTHON) as it is.
VENV ?= .venv
PYTHON ?= python3
BIN = $(VENV)/bin

.PHONY: demo test test-all test-cuda lint install

demo: $(VENV)/.installed-hf
	$(BIN)/python examples/demo.py $(ARGS)

test: install
	$(BIN)/python -m pytest -n 2 -m 'not slow' $(ARGS)

test-all: install
	$(BIN)/python -m pytest -n 2 $(ARGS)

test-cuda:
	$(PYTHON) -m pytest tests/cuda -m cuda $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: $(VENV)/.installed-dev

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# torch comes first, and pinned, or another package would choose its release.
$(VENV)/.installed-%: setup.cfg | $(BIN)/pip
	$(BIN)/pip install torch==2.13.0
	$(BIN)/pip install --editable '.[$*]'
	touch $@
