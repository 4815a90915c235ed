PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PIP_BESIDE := $(BIN)/python -m pip install --quiet --no-deps --ignore-requires-python --target
READY := .venv/.ready
OLDEST_DATASETS := .venv/datasets-5.1.0
TEST_OLDEST_DATASETS := PYTHONPATH=$(abspath $(OLDEST_DATASETS)) $(BIN)/python -m pytest tests/adapters/datasets

.PHONY: test test-adapters test-core lint demo test-megatron test-oldest-datasets campaign soak two-hosts many-ranks gpu-check bench

# The two parts run side by side, since most tests leave a second core idle. Each prints its output when it ends.
test: lint $(OLDEST_DATASETS) .venv/samplers .venv/nvrx
	$(MAKE) --jobs 2 --output-sync --no-print-directory test-core test-adapters

test-core: $(READY) .venv/samplers .venv/nvrx
	$(BIN)/python -m pytest --ignore tests/adapters

test-adapters: $(READY) $(OLDEST_DATASETS)
	$(BIN)/python -m pytest tests/adapters
	PIPELINES=20 $(TEST_OLDEST_DATASETS) --ignore tests/adapters/datasets/test_remote.py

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
test-megatron-%: .venv/megatron-% .venv/nvrx
	MEGATRON_WIDE=1 PYTHONPATH=$(abspath $<) $(BIN)/python -m pytest tests/megatron$(if $(filter 0.16.%,$*),/test_core.py)

test-oldest-datasets: $(OLDEST_DATASETS)
	$(TEST_OLDEST_DATASETS)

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

# Environments. megatron-core's newest wheels declare Python 3.12, and run on 3.11 too.

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) "pip>=25.1"
	$(PIP) torch
	$(PIP) --editable ".[datasets,deepspeed,tokenizers,transformers]" --group dev
	$(PIP) --no-deps --ignore-requires-python megatron-core
	touch $@

# Grain has no build for Python 3.15 yet.
BENCH_PYTHON ?= python3.14

.venv-bench/.ready: PIP := .venv-bench/bin/python -m pip install --quiet --constraint constraints.txt
.venv-bench/.ready: pyproject.toml constraints.txt benchmarks/requirements.txt
	$(BENCH_PYTHON) -m venv .venv-bench
	$(PIP) "pip>=25.1"
	$(PIP) torch
	$(PIP) --editable ".[datasets,deepspeed,tokenizers,transformers]" --requirement benchmarks/requirements.txt
	$(PIP) --no-deps --ignore-requires-python megatron-core litdata==0.2.78
	touch $@

.PRECIOUS: .venv/megatron-%
.venv/megatron-%: | $(READY)
	$(PIP_BESIDE) $@ megatron-core==$*

.venv/datasets-%: | $(READY)
	$(PIP_BESIDE) $@ datasets==$*

# The real samplers that the newest megatron-core lacks.
.venv/samplers: | $(READY)
	$(PIP_BESIDE) $@ megatron-core==0.20.1 megatron-bridge==0.8.0

# Megatron's asynchronous saving. It is pure Python, but comes only in wheels for a newer Python and C library.
.venv/nvrx: | $(READY)
	$(PIP_BESIDE) $@ --python-version 3.12 --platform manylinux_2_39_x86_64 nvidia-resiliency-ext==0.7.1
