# Every target but gpu-check makes the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := $(shell find csrc benchmarks tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
BUILD_INPUTS := pyproject.toml setup.py $(wildcard csrc/*.py) $(filter csrc/%,$(NATIVE))

.PHONY: demo dist test test-slow test-long test-families test-framework test-installs test-oldest test-oldest-triton test-trl lint bench gpu-check

# glibc would otherwise return each step's activations to the system, and fault them in again.
demo: $(VENV)/.examples
	MALLOC_TRIM_THRESHOLD_=2147483647 MALLOC_MMAP_THRESHOLD_=33554432 \
		$(BIN)/python examples/train_dpo.py --save_strategy no

PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

test: $(VENV)/.dev
	$(PYTEST) --slow skip

test-slow: $(VENV)/.dev
	$(PYTEST) --slow only

test-long: $(VENV)/.dev
	LONG_TESTS=1 $(PYTEST)
	LONG_TESTS=1 $(BIN)/python -m tests.backends.cpu.long_run

# `make test` compiles with the newest Triton, which torch brings.
OLDEST_TRITON := 3.6.0
test-oldest-triton: $(VENV)/.dev
	test -d $(VENV)/triton-$(OLDEST_TRITON) || \
		$(BIN)/python -m pip install --quiet --no-deps --target $(VENV)/triton-$(OLDEST_TRITON) triton==$(OLDEST_TRITON)
	PYTHONPATH=$(CURDIR)/$(VENV)/triton-$(OLDEST_TRITON) $(PYTEST) tests/backends/triton \
		-k '(compilation and (sm_90 or four_launches)) or test_launcher'

# The core of the integration tests, on the oldest torch and Transformers that are declared. There
# Transformers' experts do not run on a CPU, its hybrids take the plain forward, and
# Falcon-H1 cannot be configured.
OLDEST := $(VENV)/oldest
test-oldest: $(VENV)/.dev
	test -f $(OLDEST)/.done || { $(PYTHON) -m venv $(OLDEST) && $(OLDEST)/bin/python -m pip install --quiet --no-compile \
		torch==2.8.0 transformers==5.4.0 peft pytest pytest-xdist && touch $(OLDEST)/.done; }
	OMP_NUM_THREADS=1 $(OLDEST)/bin/python -m pytest -q -n auto --maxprocesses 4 \
		$(addprefix tests/integrations/hf/test_,sharing.py tree.py packing.py patch.py) \
		-k 'not (experts or mixtral or passed_around or hybrids or lfm2 or block_diagonal or would_join)'

test-families: $(VENV)/.dev
	$(BIN)/python -m tests.integrations.families

# FRAMEWORK is verl, axolotl, llamafactory or torchtune. Each pins packages of its own.
test-framework: $(VENV)/.dev
	$(PYTHON) -m venv $(VENV)/$(FRAMEWORK)
	$(VENV)/$(FRAMEWORK)/bin/python -m pip install --quiet $(PACKAGES_$(FRAMEWORK)) pytest peft
	$(VENV)/$(FRAMEWORK)/bin/python -m tests.frameworks.check_$(FRAMEWORK)

PACKAGES_verl := verl==0.9.1 torch==2.13.0 pillow cachetools
PACKAGES_axolotl := axolotl==0.19.0
PACKAGES_llamafactory := llamafactory==0.9.5
PACKAGES_torchtune := torchtune==0.6.1 torch==2.13.0 torchao==0.9.0

test-installs:
	$(PYTHON) tests/installs.py

# TRL 1.15's head is written in Triton alone, and fails on GLM-4's experts. Its AsyncGRPOTrainer
# is the experimental one, which patch refuses. It has no sampling mask, and only one teacher.
TRL ?= 1.15.0
test-trl: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(VENV)/trl-$(TRL) trl==$(TRL)
	PYTHONPATH=$(VENV)/trl-$(TRL) TRITON_INTERPRET=1 OMP_NUM_THREADS=1 \
		$(BIN)/pytest -q tests/integrations/trl --ignore tests/integrations/trl/test_async.py \
		-k 'not (experts-without-a-loss or sampling_mask or three-teachers)'

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

dist: $(VENV)/.dist
	$(BIN)/python -m scripts.dist

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

# Uses the torch that is installed, and needs no network. ARGS="--only table" runs one part.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The stamp's name is that of the extra.
$(VENV)/.examples $(VENV)/.dev $(VENV)/.dist: $(VENV)/.%: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
