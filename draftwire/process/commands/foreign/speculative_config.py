"""vLLM's --speculative-config."""

import json

from draftwire.errors import ConfigError
from draftwire.process.commands.foreign.rules import Flags
from draftwire.process.commands.json_flags import read_object

_KEYS = {
    "draft_tensor_parallel_size": "--draft-tensor-parallel-size",
    "enforce_eager": "--draft-enforce-eager",
    "model": "--draft-model",
    "num_speculative_tokens": "--num-speculative-tokens",
    "revision": "--draft-revision",
    "speculative_token_tree": "--speculative-token-tree",
}
# How the other keys begin. The planner or the draft checkpoint decides these, and a drafter cannot change the output.
_TUNING = (
    *("attention_backend", "code_revision", "disable_", "draft_", "dspark_", "enable_adaptive_verification"),
    *("index_share_", "kv_cache_dtype", "max_model_len", "moe_backend", "num_speculative_tokens_per_"),
    *("parallel_drafting", "prefill_", "prompt_lookup_", "speculator_options", "suffix_decoding_", "use_", "xpress_"),
)
_LOOKUPS = ("ngram", "[ngram]", "ngram_gpu", "suffix")
_INSIDE_THE_TARGET = ("mtp", "dspark")  # how such a method's name ends
_EXACT_REJECTION = ("standard", "strict", "probabilistic", "block")


def drafter_flags(text: str) -> Flags:
    config = {key.replace("-", "_"): value for key, value in read_object(text).items() if value is not None}
    if not config:
        return
    method = str(config.pop("method", config.get("model")))
    if method in _LOOKUPS:
        config["model"] = "suffix"
    elif method.endswith(_INSIDE_THE_TARGET):
        config.setdefault("model", "auto")
    if "model" not in config:
        raise ConfigError("it needs a model, or the method ngram, suffix or mtp")
    if config.pop("rejection_sample_method", "standard") not in _EXACT_REJECTION:
        raise ConfigError("that rejection_sample_method changes the output, which no drafter does here")
    if "speculative_token_tree" in config:
        config.pop("num_speculative_tokens", None)  # vLLM needs both, and the tree says it all
    if (quantization := config.pop("quantization", None)) in ("int8", "int4"):  # any other is the checkpoint's own
        yield "--draft-quantization", quantization
    for key, value in config.items():
        if key in _KEYS:
            yield _KEYS[key], value if isinstance(value, str) else json.dumps(value)
        elif not key.startswith(_TUNING):
            raise ConfigError(f"its key {key!r:.100} has no equal here")
