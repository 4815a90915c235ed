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
	touch $@
