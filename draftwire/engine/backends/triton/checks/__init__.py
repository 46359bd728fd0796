"""The self-check that comes before the kernels serve on a GPU, and the cases that it runs."""
