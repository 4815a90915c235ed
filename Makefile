PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# Python compiles only the modules that are used, and keeps them. pip would compile them all.
unexport PYTHONDONTWRITEBYTECODE
PIP := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
PIP_BESIDE := $(BIN)/python -m pip install --quiet --no-compile --no-deps --target
READY := $(VENV)/.ready
# pytest would load the newest huggingface_hub's plugin from the oldest one, which has none.
TEST_OLDEST := PYTHONPATH=$(abspath $(VENV)/oldest) $(BIN)/python -m pytest -p no:huggingface_hub -m "not newest"
FORKING_TESTS := $(addprefix tests/,foreign loader runtime)
DATA_TESTS := $(addprefix tests/,adapters feeds order rows sources state tokens transforms)
OLDEST_SAMPLE := tests/adapters/datasets/test_config.py tests/adapters/datasets/test_pipelines.py \
	tests/deepspeed/test_checkpoints.py tests/transformers/test_training.py

.PHONY: test test-data test-frameworks lint demo test-megatron test-oldest test-pythons campaign soak two-hosts many-ranks gpu-check bench

# The two parts run side by side, since most tests leave a second core idle. Each prints its output when it ends.
test: $(READY)
	$(MAKE) --jobs 2 --output-sync --no-print-directory lint $(VENV)/oldest $(VENV)/samplers $(VENV)/nvrx
	$(MAKE) --jobs 2 --output-sync --no-print-directory test-frameworks test-data

test-frameworks: $(READY) $(VENV)/samplers $(VENV)/nvrx
	$(BIN)/python -m pytest $(addprefix --ignore ,$(FORKING_TESTS) $(DATA_TESTS))

# Tests that fork many workers get a process of their own, since a small process forks faster.
test-data: $(READY) $(VENV)/oldest $(VENV)/samplers
	$(BIN)/python -m pytest $(FORKING_TESTS)
	$(BIN)/python -m pytest $(DATA_TESTS)
	PIPELINES=10 $(TEST_OLDEST) $(OLDEST_SAMPLE)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

demo: $(READY)
	$(BIN)/python examples/demo.py "$$DATA"

# Other releases

MEGATRON_RELEASES ?= 0.16.1 0.17.1 0.18.2 0.19.2 0.20.1 0.21.0

test-megatron: $(MEGATRON_RELEASES:%=test-megatron-%)

# 0.16 has no pretrain(), so it runs what needs only megatron.core.
test-megatron-%: $(VENV)/megatron-% $(VENV)/nvrx
	MEGATRON_WIDE=1 PYTHONPATH=$(abspath $<) $(BIN)/python -m pytest tests/megatron$(if $(filter 0.16.%,$*),/test_core.py)

test-oldest: $(VENV)/oldest
	$(TEST_OLDEST) tests/accelerate tests/adapters tests/deepspeed tests/hooks tests/lightning tests/transformers tests/transforms

PYTHONS ?= 3.12 3.14

test-pythons: $(PYTHONS:%=test-python-%)

# Under pyenv, .python-version would hide every other Python.
test-python-%:
	$(MAKE) test-frameworks test-data VENV=.venv-$* PYTHON="PYENV_VERSION=$* python$*"

# The long runs of docs/scale.md. two-hosts needs root.

RUNS ?= 200
FIRST_SEED ?= 0
RANKS ?= 8 32 128

campaign: $(READY)
	$(BIN)/python -m tests.campaign kills --runs $(RUNS) --first-seed $(FIRST_SEED)

soak: $(READY)
	$(BIN)/python -m tests.campaign soak

two-hosts: $(READY)
	$(BIN)/python -m tests.campaign hosts

many-ranks: $(READY)
	$(BIN)/python -m tests.campaign ranks $(RANKS)

# Not in .venv: it checks the torch and transformers that the GPU machine has.
gpu-check:
	$(PYTHON) -m tests.gpu $(ONLY)

bench: .venv-bench/.ready
	.venv-bench/bin/python -m benchmarks

# Environments

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) "pip>=25.1"
	$(PIP) torch
	$(PIP) --editable ".[datasets,deepspeed,megatron,tokenizers,transformers]" --group dev
	touch $@

# Grain has no build for Python 3.15 yet.
BENCH_PYTHON ?= PYENV_VERSION=3.14 python3.14

.venv-bench/.ready: PIP := .venv-bench/bin/python -m pip install --quiet --constraint constraints.txt
.venv-bench/.ready: pyproject.toml constraints.txt benchmarks/requirements.txt
	$(BENCH_PYTHON) -m venv .venv-bench
	$(PIP) "pip>=25.1"
	$(PIP) torch
	$(PIP) --editable ".[datasets,deepspeed,tokenizers,transformers]" --requirement benchmarks/requirements.txt
	$(PIP) --no-deps megatron-core litdata==0.2.78
	touch $@

.PRECIOUS: $(VENV)/megatron-%
$(VENV)/megatron-%: | $(READY)
	$(PIP_BESIDE) $@ megatron-core==$*

$(VENV)/oldest: constraints-oldest.txt | $(READY)
	rm -rf $@
	$(PIP_BESIDE) $@ --requirement $<

# The real samplers that the newest megatron-core lacks.
$(VENV)/samplers: | $(READY)
	$(PIP_BESIDE) $@ megatron-core==0.20.1 megatron-bridge==0.8.0

# Megatron's asynchronous saving. It needs none of its compiled parts, so one wheel serves every Python and C library.
$(VENV)/nvrx: | $(READY)
	$(PIP_BESIDE) $@ --python-version 3.12 --platform manylinux_2_39_x86_64 nvidia-resiliency-ext==0.7.1
