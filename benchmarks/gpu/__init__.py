"""The Triton runner on a GPU: `make check-gpu`."""
