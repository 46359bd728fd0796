PYTHON ?= python3
PROMPT ?= Write a Python function that checks whether a number is prime, and explain it briefly.
VENV := .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml constraints.txt setup.py $(wildcard draftwire/engine/kernels/*.[ch])

.PHONY: run test lint stubs install dev

run: install
	@$(BIN)/draftwire generate "$(PROMPT)" --temperature 0 --max-tokens 256 $(FLAGS)

test: dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(FLAGS)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/buf lint protos
	$(BIN)/python scripts/generate_stubs.py --check

stubs: dev
	$(BIN)/python scripts/generate_stubs.py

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
