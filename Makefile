# Every target but gpu-check makes the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := $(shell find csrc benchmarks tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
BUILD_INPUTS := pyproject.toml setup.py $(wildcard csrc/*.py) $(filter csrc/%,$(NATIVE))

.PHONY: demo test test-long test-families test-installs lint bench gpu-check

demo: $(VENV)/.examples
	$(BIN)/python examples/train_dpo.py

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

test-long: $(VENV)/.dev
	$(BIN)/python -m tests.backends.cpu.long_run

test-families: $(VENV)/.dev
	$(BIN)/python -m tests.integrations.families

test-installs:
	$(PYTHON) tests/installs.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks

# Uses the torch that is installed, and needs no network.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The stamp's name is that of the extra.
$(VENV)/.examples $(VENV)/.dev: $(VENV)/.%: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
