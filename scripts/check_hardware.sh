#!/bin/sh
# Runs the runners' tests, those of any CUDA or Neuron device here included, and then the benchmark with these flags.
set -eu
cd "$(dirname "$0")/.."
if [ -z "${PYTHON:-}" ]; then
    PYTHON=$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python3)
fi
"$PYTHON" -m pytest -rs tests/draftwire/engine/runners
"$PYTHON" benchmarks/accelerator.py passes "$@"
