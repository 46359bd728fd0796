"""The keys of a vLLM config file that are spelt otherwise here, or that change nothing here."""

import json
from collections.abc import Iterator
from typing import Any

Flags = Iterator[tuple[str, str]]  # names, with the text that one would type for each

# These tune vLLM's own scheduler, kernels and logs. A model that needs remote code is refused when it loads.
_NO_EFFECT = (
    "async-scheduling",
    "block-size",
    "compilation-config",
    "disable-custom-all-reduce",
    "disable-log-requests",
    "disable-log-stats",
    "disable-uvicorn-access-log",
    "distributed-executor-backend",
    "enable-chunked-prefill",
    "enable-prompt-tokens-details",
    "language-model-only",
    "limit-mm-per-prompt",
    "swap-space",
    "trust-remote-code",
    "uvicorn-log-level",
)
_AS_HERE = {
    "cpu-offload-gb": ("0",),
    "data-parallel-size": ("1",),
    "generation-config": ("auto",),
    "load-format": ("auto", "safetensors", "gguf"),
    "pipeline-parallel-size": ("1",),
    "task": ("auto", "generate"),
    "tokenizer-mode": ("auto",),
}
_DTYPES = {"half": "float16", "float": "float32"}
# A checkpoint says these of itself. fp8 is not among them, since vLLM also takes it as an order to round the weights.
_STORED_FORMATS = ("auto-round", "awq", "compressed-tensors", "gguf", "gptq", "moe_wna16", "mxfp4")

_DRAFTER_FLAGS = {
    "draft_tensor_parallel_size": "draft-tensor-parallel-size",
    "enforce_eager": "draft-enforce-eager",
    "model": "draft-model",
    "num_speculative_tokens": "num-speculative-tokens",
    "quantization": "draft-quantization",
    "revision": "draft-revision",
    "speculative_token_tree": "speculative-token-tree",
}
# The planner or the draft checkpoint decides these, and none could change the output.
_DRAFTER_TUNING = ("disable_", "draft_sample_method", "max_model_len", "parallel_drafting", "prompt_lookup_", "suffix_")


def as_our_flags(name: str, text: str) -> Flags:
    """None, one or several. Raises ValueError for a value that has no equal here."""
    if name == "speculative-config":
        yield from _drafter_flags(text)
    elif name in _AS_HERE:
        if text.lower() not in _AS_HERE[name]:
            raise ValueError(f"{name} can only be {' or '.join(_AS_HERE[name])} here")
    elif name.endswith("dtype"):
        yield name, _DTYPES.get(text.lower(), text.lower())
    elif name.endswith("quantization") and text.lower() == "fp8":
        raise ValueError(f"leave {name} out for a checkpoint that is in FP8, or give int8 to round one that is not")
    elif name.endswith("quantization") and text.lower().removesuffix("_marlin") in _STORED_FORMATS:
        return
    elif name.removeprefix("no-") not in _NO_EFFECT:
        yield name, text


def _drafter_flags(text: str) -> Flags:
    try:
        config: dict[str, Any] = {key: value for key, value in json.loads(text).items() if value is not None}
    except (ValueError, AttributeError, RecursionError):
        raise ValueError("speculative-config must be a mapping, or JSON for one") from None
    method = str(config.pop("method", config.get("model"))).strip("[]")
    if method in ("ngram", "ngram_gpu", "suffix"):
        config["model"] = "suffix"
    elif method.endswith("mtp"):
        config.setdefault("model", "auto")
    if "model" not in config:
        raise ValueError("speculative-config needs a model, or the method ngram, suffix or mtp")
    if "speculative_token_tree" in config:
        config.pop("num_speculative_tokens", None)  # vLLM needs both, and the tree says it all
    for key, value in config.items():
        if key in _DRAFTER_FLAGS:
            yield from as_our_flags(_DRAFTER_FLAGS[key], str(value))
        elif not key.startswith(_DRAFTER_TUNING):
            raise ValueError(f"speculative-config's {key!r:.100} has no equal here")
