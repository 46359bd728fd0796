"""The Triton runner on a GPU: `make check-gpu`, or `python -m benchmarks.gpu report`."""
