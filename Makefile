PYTHON ?= python3
PROMPT ?= Write a Python function that checks whether a number is prime, and explain it briefly.
VENV := .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml constraints.txt setup.py $(wildcard draftwire/engine/backends/cpu/kernels/*.[ch])

.PHONY: run test lint stubs benchmark install dev

run: install
	@$(BIN)/draftwire generate "$(PROMPT)" --temperature 0 --max-tokens 256 $(FLAGS)

test: dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(FLAGS)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/buf lint protos
	$(BIN)/python scripts/generate_stubs.py --check

stubs: dev
	$(BIN)/python scripts/generate_stubs.py

benchmark: dev .venv-peer/.installed
	$(BIN)/python -m benchmarks.report --prompts "$(PROMPTS)" $(FLAGS)

install: $(VENV)/.installed
dev: $(VENV)/.dev

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable .
	@touch $@

$(VENV)/.dev: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	@touch $@ $(VENV)/.installed

# llama.cpp, compiled for this processor, in an environment of its own.
.venv-peer/.installed:
	$(PYTHON) -m venv .venv-peer
	.venv-peer/bin/pip install --constraint constraints.txt llama-cpp-python gguf transformers torch
	@touch $@
