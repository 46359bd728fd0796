#!/bin/sh
# Runs the runners' tests, those of any CUDA or Neuron device here included, and then the benchmark with these flags.
set -eu
cd "$(dirname "$0")/.."
if [ -z "${PYTHON:-}" ]; then
    PYTHON=$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python3)
fi
runners=tests/draftwire/engine/runners
failed=""

check() {
    "$PYTHON" -m pytest -rs "$@" || failed="$failed
  $*"
}

check "$runners" -k "not neuron-device and not -native"
if [ -e /dev/neuron0 ]; then
    # A process keeps the NeuronCores that it took, and NxD the sizes of its groups, so each model gets a process.
    check "$runners/test_conformance.py" -k "neuron-device or -native"
    tests=$("$PYTHON" -m pytest --collect-only -q "$runners/neuron" "$runners/test_static.py" -k "neuron-device or -native")
    set -f # their names have brackets
    for test in $(echo "$tests" | grep ::); do
        check "$test"
    done
    [ $# -gt 0 ] || set -- --tensor-parallel-size 2 # the default model does not fit one core
fi
if [ -n "$failed" ]; then
    echo "These failed:$failed" >&2
    exit 1
fi
"$PYTHON" benchmarks/accelerator.py passes "$@"
