PYTHON ?= python3
PROMPT ?= Write a Python function that checks whether a number is prime, and explain it briefly.
VENV := .venv
BIN := $(VENV)/bin
OPENVINO := .venv-peers/openvino
BUILD_INPUTS := pyproject.toml constraints.txt setup.py $(wildcard draftwire/engine/backends/cpu/kernels/*.[ch])

GPU_PYTHON ?= 3.12
GPU_MACHINE ?= x86_64
TRITON_TESTS := tests/draftwire/engine/backends/triton
# A test that hangs for ten minutes prints every thread's stack, and ends the run as a failure.
PYTEST := $(BIN)/pytest --dist loadfile --max-worker-restart 0 -o faulthandler_timeout=600 -o faulthandler_exit_on_timeout=true

.PHONY: run test test-compilers test-triton compile-triton check-gpu gpu-wheels lint stubs benchmark benchmark-openvino install dev

run: install
	@$(BIN)/draftwire generate "$(PROMPT)" --temperature 0 --max-tokens 256 $(FLAGS)

# A third worker keeps two cores busy while a test waits out a timeout. Torch's idle threads would spin on them.
test: dev
	OMP_WAIT_POLICY=passive $(PYTEST) --numprocesses 3 --no-loadscope-reorder -m "not compilers" $(FLAGS)

# It needs clang, gcc-aarch64-linux-gnu and qemu-user, and spends minutes compiling.
test-compilers: dev
	$(PYTEST) --numprocesses 2 -m compilers tests/draftwire/engine/backends $(FLAGS)

test-triton: $(VENV)/.triton
	TRITON_INTERPRET=1 $(PYTEST) --numprocesses 2 $(TRITON_TESTS) $(FLAGS)

compile-triton: $(VENV)/.triton
	for each in sm_80 sm_86 sm_90 gfx942; do $(BIN)/python scripts/compile_kernels.py $$each --variants || exit; done

# It downloads nothing. Its packages are those of .venv if there is one, or else the machine's, and the carried wheels.
check-gpu:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu $(FLAGS)

# On a machine with a network, for one without.
gpu-wheels:
	rm -rf .gpu-wheels
	$(PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --dest .gpu-wheels -r benchmarks/gpu/wheels.txt \
		--python-version $(GPU_PYTHON) $(foreach each,_2_31 _2_28 _2_17 2014,--platform manylinux$(each)_$(GPU_MACHINE))

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/buf lint protos
	$(BIN)/python scripts/generate_stubs.py --check

stubs: dev
	$(BIN)/python scripts/generate_stubs.py

# PEERS is the path of one llama-server or of several.
benchmark: dev
	$(BIN)/python -m benchmarks.report --prompts "$(PROMPTS)" --peers $(PEERS) $(FLAGS)

benchmark-openvino: dev $(OPENVINO)/.installed
	$(BIN)/python -m benchmarks.report --prompts "$(PROMPTS)" --peers $(PEERS) --only openvino $(FLAGS)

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

# Torch's GPU builds bring the release that goes with them, which this leaves alone. It takes 1 GB, so `dev` omits it.
$(VENV)/.triton: $(VENV)/.dev
	$(BIN)/python -c 'import triton' 2>/dev/null || $(BIN)/pip install 'triton>=3.6'
	@touch $@

# OpenVINO's telemetry is turned off.
$(OPENVINO)/.installed:
	$(PYTHON) -m venv $(OPENVINO)
	$(OPENVINO)/bin/pip install --constraint constraints.txt openvino-genai optimum-intel nncf torch
	$(OPENVINO)/bin/pip uninstall --yes torchvision # unused here, and it does not load beside torch's CPU build
	$(OPENVINO)/bin/opt_in_out --opt_out
	@touch $@
