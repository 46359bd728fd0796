"""The Triton back end, which is exact on one GPU architecture. No GPU has run it: see docs/gpu.md."""
