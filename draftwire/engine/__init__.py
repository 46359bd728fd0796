"""Running a model: loading it, passes over trees of tokens, the KV cache, sampling and batching."""
