"""The flags of `vllm serve`, up to vLLM 0.36.

A command's own flag comes before this table. A name that is in neither is the target's: --dtype is --target-dtype.
"""

import json
from collections.abc import Callable

from draftwire.errors import ConfigError
from draftwire.process.commands.foreign.rules import Flags, Rule, by_value, no_effect, only, refused, same_as
from draftwire.process.commands.foreign.speculative_config import drafter_flags
from draftwire.process.commands.json_flags import read_object

_REPLICAS = "run a draftwire-target for each replica, behind draftwire serve --target ADDR..."
_ONE_HOST = "give --tensor-parallel-size; for several hosts, start draftwire-target with torchrun"
_NO_PLUGINS = "no plugin is run; leave out it and its parser, and the form is found from the chat template"
_OWN_TOKENIZER = "the model's own tokenizer.json is always used; --chat-template replaces its template"
_TEXT_ONLY = "Draftwire generates text, and has no embeddings or scores"
_LOADERS = "auto hf safetensors fastsafetensors instanttensor runai_streamer pt gguf"  # which read the same weights

# The drafter runs beside the target here, whichever way these would have compiled it in.
_NEURON_SPECULATION = ("enable_eagle_speculation", "enable_fused_speculation", "speculation_length")


def _neuron_config(text: str) -> Flags:
    if fields := {key: value for key, value in read_object(text).items() if key not in _NEURON_SPECULATION}:
        yield "--override-neuron-config", json.dumps(fields)


def _additional_config(text: str) -> Flags:
    config = read_object(text)
    if others := config.keys() - {"override_neuron_config", "neuron_config"}:
        raise ConfigError(f"its key {min(others)!r:.100} has no equal here; --override-neuron-config sets up Neuron")
    for key in read_object(json.dumps(config.get("neuron_config", {}))):
        if not key.endswith("_buckets"):  # those are only the shapes that vLLM compiles for
            raise ConfigError(f"neuron_config's {key!r:.100} has no equal here; for all_greedy, give temperature 0")
    return _neuron_config(json.dumps(config.get("override_neuron_config", {})))


def _structured_outputs(text: str) -> Flags:
    for key, value in read_object(text).items():
        if key == "reasoning_parser":
            yield "--reasoning-parser", str(value)
        elif key != "backend" and value:
            raise ConfigError(f"its key {key!r:.100} has no equal here")


# A key has the spellings of one flag, or several flags with the same rule.
RULES = {
    "--speculative-config -sc": Rule(drafter_flags, "object"),
    "--spec-method": same_as("--speculative-config.method"),
    "--spec-model --speculative-model": same_as("--speculative-config.model"),
    "--spec-tokens": same_as("--speculative-config.num_speculative_tokens"),
    "--speculative-draft-tensor-parallel-size": same_as("--draft-tensor-parallel-size"),
    "-tp --tensor-parallel": same_as("--tensor-parallel-size"),
    "-q": same_as("--quantization"),
    "--device-memory-utilization": same_as("--gpu-memory-utilization"),
    "--max-num-queued-reqs": same_as("--max-num-queued"),
    "--shutdown-timeout": same_as("--drain-seconds"),
    "--rope-theta": same_as("--hf-overrides.rope_theta"),
    "--override-neuron-config": Rule(_neuron_config),
    "--additional-config": Rule(_additional_config),
    "--structured-outputs-config": Rule(_structured_outputs),
    "--model-impl": by_value(
        {"auto vllm": [], "transformers": [("--runner", "transformers")]}, "it can only be auto or transformers here"
    ),
    # Taken at the values that ask for nothing else.
    "--task --convert": only("auto generate none", _TEXT_ONLY),
    "--load-format": only(_LOADERS, "the weights are read from transformers' files or a GGUF, so leave it out"),
    "--config-format": only("auto hf", "the model is read from config.json or a GGUF, so leave it out"),
    "--tokenizer-mode": only("auto hf", _OWN_TOKENIZER),
    "--chat-template-content-format": only("auto string"),
    "--logprobs-mode": only("raw_logprobs"),
    "--response-role": only("assistant"),
    "--mamba-cache-dtype --mamba-ssm-cache-dtype": only("auto float32"),
    "--data-parallel-size -dp --data-parallel-size-local -dpl": only("1", _REPLICAS),
    "--pipeline-parallel-size -pp --prefill-context-parallel-size -pcp --nnodes": only("1", _ONE_HOST),
    "--node-rank": only("0", _ONE_HOST),
    # Refused, with what to do instead.
    "--data-parallel-rank --data-parallel-start-rank --data-parallel-address": refused(_REPLICAS),
    "--headless": refused(_ONE_HOST, "nothing"),
    "--tokenizer --tokenizer-revision": refused(_OWN_TOKENIZER),
    "--hf-config-path": refused("--hf-overrides changes the model's config"),
    "--hf-token": refused("set HF_TOKEN, which other users cannot read as they can a command line"),
    "--device-ids": refused("set CUDA_VISIBLE_DEVICES, or give --target-device cuda:N"),
    "--enable-lora": refused("a request cannot choose an adapter; --lora merges one into the model", "nothing"),
    "--lora-modules": refused("a request cannot choose an adapter; --lora merges one into the model", "values"),
    "--reasoning-parser-plugin --tool-parser-plugin": refused(_NO_PLUGINS),
    "--grpc-port": refused("--listen is the address of Draftwire's own gRPC API"),
    "--ssl-cert-reqs": refused("--ssl-ca-certs alone demands a certificate of every client"),
    # A model that needs its own code is refused when it loads.
    "--trust-remote-code": no_effect("nothing"),
    "--code-revision": no_effect(),
    # Images.
    "--limit-mm-per-prompt": no_effect(),
    "--allowed-local-media-path": no_effect(),
    "--disable-chunked-mm-input --skip-mm-profiling": no_effect("nothing"),
    "--mm-encoder-attn-backend --mm-encoder-tp-mode --mm-processor-cache-gb --mm-processor-cache-type": no_effect(),
    # vLLM's kernels.
    """--attention-backend --attention-config -ac --compilation-config -cc --gdn-prefill-backend --kernel-config
    --guided-decoding-backend --linear-backend --mamba-backend --max-cudagraph-capture-size --max-seq-len-to-capture
    --kda-decode-backend --kda-prefill-backend --moe-backend --optimization-level -O --performance-mode""": no_effect(),
    "--disable-cascade-attn --enable-flashinfer-autotune -O0 -O1 -O2 -O3": no_effect("nothing"),
    "--cudagraph-capture-sizes --cuda-graph-sizes": no_effect("values"),
    # Its scheduler, its cache, and where it keeps the weights.
    """--block-size --cpu-offload-gb --kv-offloading-backend --kv-offloading-size --long-prefill-token-threshold
    --mamba-block-size --mamba-cache-mode --max-logprobs --max-num-scheduled-tokens --model-loader-extra-config
    --ngram-prompt-lookup-max --ngram-prompt-lookup-min --num-gpu-blocks-override --num-scheduler-steps
    --prefix-caching-hash-algo --safetensors-load-strategy --scheduling-policy --speculative-max-model-len
    --stream-interval --swap-space""": no_effect(),
    """--async-scheduling --disable-hybrid-kv-cache-manager --enable-chunked-prefill --enable-sleep-mode
    --use-v2-block-manager""": no_effect("nothing"),
    # How its processes share the work.
    """--all2all-backend --api-server-count -asc --data-parallel-rpc-port --decode-context-parallel-size -dcp
    --distributed-executor-backend --eplb-config --master-addr --master-port --max-parallel-loading-workers
    --renderer-num-workers --data-parallel-backend --distributed-timeout-seconds
    --expert-placement-strategy""": no_effect(),
    """--disable-custom-all-reduce --disable-frontend-multiprocessing --enable-dbo --enable-ep-weight-filter
    --enable-eplb --enable-expert-parallel -ep --numa-bind""": no_effect("nothing"),
    # Its logs, and what is always reported here.
    "--disable-access-log-for-endpoints --max-log-len --uvicorn-log-level": no_effect(),
    """--disable-fastapi-docs --disable-log-requests --disable-log-stats --disable-uvicorn-access-log
    --enable-log-requests --enable-prompt-tokens-details --enable-request-id-headers --enable-server-load-tracking
    --cudagraph-metrics --enable-log-outputs --enable-mfu-metrics --kv-cache-metrics --use-tqdm-on-load""": no_effect(
        "nothing"
    ),
}

# A checkpoint says these of itself. fp8 is not among them, since vLLM also takes it as an order to round the weights.
_STORED_FORMATS = (
    *("auto-round", "auto_awq", "auto_gptq", "awq", "compressed-tensors", "gguf", "gpt_oss_mxfp4", "gptq"),
    *("modelopt", "modelopt_fp4", "moe_wna16", "mxfp4"),
)


def _quantization(text: str) -> str | None:
    if text.lower().startswith("fp8"):
        raise ConfigError("leave it out for a checkpoint that is in FP8, or give int8 to round one that is not")
    if text.lower().removesuffix("_marlin") in _STORED_FORMATS:
        return None
    return text.lower()


def _kv_cache_dtype(text: str) -> str:
    if text.lower().startswith("fp8"):
        raise ConfigError("there is no FP8 cache; leave it out for 16 bits, or on a CPU give int8")
    return {"bfloat16": "auto", "float16": "auto"}.get(text.lower(), text.lower())


def _runner(text: str) -> str | None:
    if text == "pooling":
        raise ConfigError(_TEXT_ONLY)
    return None if text == "generate" else text


# For flags of ours that have vLLM's name and other values: from its value to ours, or to None if it has no effect.
VALUES: dict[str, Callable[[str], str | None]] = {
    "--dtype": lambda text: {"half": "float16", "float": "float32"}.get(text.lower(), text.lower()),
    "--kv-cache-dtype": _kv_cache_dtype,
    "--log-level": str.lower,
    "--quantization": _quantization,
    "--runner": _runner,
}
