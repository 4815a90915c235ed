PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
READY := .venv/.ready

.PHONY: test lint

test: lint
	$(BIN)/python -m pytest

.PHONY: demo
demo: $(READY)
	$(BIN)/python examples/demo.py "$$DATA"

# Every Megatron case, on each release. 0.16 has no pretrain(), so it runs what needs only megatron.core.
MEGATRON_RELEASES ?= 0.16.1 0.17.1 0.18.2 0.19.2 0.20.1 0.21.0
PIP_BESIDE := $(BIN)/python -m pip install --quiet --no-deps --ignore-requires-python --target

.PHONY: test-megatron
test-megatron: $(MEGATRON_RELEASES:%=test-megatron-%)

test-megatron-%: .venv/megatron-% .venv/nvrx
	MEGATRON_WIDE=1 PYTHONPATH=$(abspath $<) $(BIN)/python -m pytest tests/megatron_hook$(if $(filter 0.16.%,$*),/test_core.py)

.PRECIOUS: .venv/megatron-%
.venv/megatron-%: | $(READY)
	$(PIP_BESIDE) $@ megatron-core==$*

# Megatron's asynchronous saving. It is pure Python, but comes only in wheels for a newer Python and C library.
test: .venv/nvrx
.venv/nvrx: | $(READY)
	$(PIP_BESIDE) $@ --python-version 3.12 --platform manylinux_2_39_x86_64 nvidia-resiliency-ext==0.7.1

# The datasets adapter on the oldest release that pyproject.toml accepts. `make test` leaves out the S3 server.
OLDEST_DATASETS := .venv/datasets-5.1.0
TEST_OLDEST_DATASETS := PYTHONPATH=$(abspath $(OLDEST_DATASETS)) $(BIN)/python -m pytest tests/datasets_adapter

.PHONY: test-oldest-datasets test-oldest-datasets-short
test-oldest-datasets: $(OLDEST_DATASETS)
	$(TEST_OLDEST_DATASETS)

test: test-oldest-datasets-short
test-oldest-datasets-short: $(OLDEST_DATASETS)
	PIPELINES=20 $(TEST_OLDEST_DATASETS) --ignore tests/datasets_adapter/test_remote.py

.venv/datasets-%: | $(READY)
	$(PIP_BESIDE) $@ datasets==$*

# The long runs of docs/scale.md, for Linux. two-hosts needs root.
RUNS ?= 200
FIRST_SEED ?= 0
RANKS ?= 8 32 128

.PHONY: campaign soak two-hosts many-ranks
campaign: $(READY)
	$(BIN)/python -m tests.campaign kills --runs $(RUNS) --first-seed $(FIRST_SEED)

soak: $(READY)
	$(BIN)/python -m tests.campaign soak

two-hosts: $(READY)
	$(BIN)/python -m tests.campaign hosts

many-ranks: $(READY)
	$(BIN)/python -m tests.campaign ranks $(RANKS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) "pip>=25.1"
	$(PIP) torch
	$(PIP) --editable ".[datasets,deepspeed,tokenizers,transformers]" --group dev
	$(PIP) --no-deps --ignore-requires-python megatron-core
	$(BIN)/python -m pip install --quiet --no-deps --ignore-requires-python --upgrade --target .venv/samplers \
		megatron-core==0.20.1 megatron-bridge==0.8.0
	touch $@

.PHONY: bench
bench: .venv-bench/.ready
	.venv-bench/bin/python -m benchmarks

# The peers get an environment of their own.
.venv-bench/.ready: PIP := .venv-bench/bin/python -m pip install --quiet --constraint constraints.txt
.venv-bench/.ready: pyproject.toml constraints.txt benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	$(PIP) "pip>=25.1"
	$(PIP) torch
	$(PIP) --editable ".[datasets,deepspeed,tokenizers,transformers]" --requirement benchmarks/requirements.txt
	$(PIP) --no-deps --ignore-requires-python megatron-core litdata==0.2.78
	touch $@
