PYTHON ?= python3
PROMPT ?= Write a Python function that checks whether a number is prime, and explain it briefly.
VENV := .venv
BIN := $(VENV)/bin
PEERS := .venv-peers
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

benchmark: dev $(PEERS)/.installed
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

# llama.cpp compiled for this processor and again for AVX2 alone, and OpenVINO, whose telemetry is turned off.
$(PEERS)/.installed:
	$(PYTHON) -m venv $(PEERS)/llama_cpp $(PEERS)/openvino
	$(PEERS)/llama_cpp/bin/pip install --constraint constraints.txt llama-cpp-python gguf transformers torch
	CMAKE_ARGS="-DGGML_NATIVE=OFF -DGGML_AVX2=ON -DGGML_FMA=ON -DGGML_F16C=ON -DGGML_BMI2=ON -DLLAVA_BUILD=OFF" \
		$(PEERS)/llama_cpp/bin/pip install --no-cache-dir --no-deps --target $(PEERS)/avx2 llama-cpp-python
	$(PEERS)/openvino/bin/pip install --constraint constraints.txt openvino-genai optimum-intel nncf torch
	$(PEERS)/openvino/bin/pip uninstall --yes torchvision # unused here, and it does not load beside torch's CPU build
	$(PEERS)/openvino/bin/opt_in_out --opt_out
	@touch $@
