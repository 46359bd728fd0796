"""The flags of llama.cpp's `llama-server`."""

import json
import re
from collections.abc import Callable
from pathlib import Path

from draftwire.errors import ConfigError
from draftwire.process.commands.foreign.rules import Flags, Rule, by_value, no_effect, only, refused, same_as
from draftwire.process.commands.json_flags import read_object
from draftwire.process.json_file import read_text

_SAMPLING = "--override-generation-config"
_TEMPLATE = "--default-chat-template-kwargs"
_NO_SAMPLER = "this sampler is not built; there are --temp, --top-k, --top-p, --min-p and the three penalties"


def _hub_model(text: str) -> Flags:
    parts = read_object(text)
    if "repo" not in parts:
        raise ConfigError("it needs -hf, for the repository")
    name = str(parts["repo"])
    if "file" in parts:
        name = f"{name.partition(':')[0]}:{parts['file']}"
    yield "--target-model", name


def _threads(text: str) -> Flags:
    """The drafter has as many as the target, unless it is given its own."""
    counts = read_object(text)
    if "target" in counts:
        yield "--target-threads", str(counts["target"])
    yield "--draft-threads", str(counts.get("draft", counts.get("target")))


def _cache_types(text: str) -> Flags:
    types = {"keys": "f16", "values": "f16"} | read_object(text)
    if all(each == "q8_0" for each in types.values()):
        yield "--kv-cache-dtype", "int8"
    elif not all(each in ("f16", "bf16") for each in types.values()):
        raise ConfigError("the cache has 16 bits, or on a CPU 8 with both -ctk q8_0 and -ctv q8_0")


def _on_cpu_at_zero(device_flag: str) -> Rule:
    """A model runs on one kind of device, so any other number of layers is all of them."""
    return Rule(lambda text: [(device_flag, "cpu")] if text == "0" else [])


def _speculation_types(text: str) -> Flags:
    """A head's own files say what kind it is."""
    types = text.split(",")
    if types == ["none"]:
        yield "--draft-model", "none"
    elif all(each.startswith("ngram") for each in types):
        yield "--draft-model", "suffix"


def _rope_scaling(text: str) -> Flags:
    """Earlier releases of vLLM have this flag too, with the whole section as JSON."""
    if text.lstrip().startswith("{"):
        yield "--hf-overrides", json.dumps({"rope_scaling": read_object(text)})
    else:
        yield "--hf-overrides.rope_scaling.rope_type", "default" if text == "none" else text


def _each_of(name: str) -> Rule:
    return Rule(lambda text: [(name, item.strip()) for item in text.split(",")])


def _keys_in_file(path: str) -> Flags:
    lines = map(str.strip, read_text(Path(path).expanduser()).splitlines())
    keys = [line for line in lines if line and not line.startswith("#")]
    if not keys:
        raise ConfigError(f"{path} has no key, which would leave the server open to everyone")
    return [("--api-key", key) for key in keys]


RULES = {
    # The models.
    "-m": same_as("--target-model"),
    "-hf -hfr --hf-repo": same_as("--hub-model.repo"),
    "-hff --hf-file": same_as("--hub-model.file"),
    "-md --model-draft --spec-draft-model": same_as("--draft-model"),
    "-hfd -hfrd --hf-repo-draft --spec-draft-hf": same_as("--draft-model"),
    "--spec-type": Rule(_speculation_types),
    "--draft --draft-n --draft-max --spec-draft-n-max": same_as("--max-speculative-tokens"),
    "-c --ctx-size": same_as("--max-model-len", unset="0"),
    "--rope-scaling": Rule(_rope_scaling),
    "--rope-scale": same_as("--hf-overrides.rope_scaling.factor"),
    "--rope-freq-base": same_as("--hf-overrides.rope_theta", unset="0"),
    "--yarn-orig-ctx": same_as("--hf-overrides.original_max_position_embeddings", unset="0"),
    # Where they run.
    "-t": same_as("--thread-counts.target"),
    "-td --threads-draft --spec-draft-threads": same_as("--thread-counts.draft"),
    "-ngl --gpu-layers --n-gpu-layers": _on_cpu_at_zero("--target-device"),
    "-ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl": _on_cpu_at_zero("--draft-device"),
    "-dev": same_as("--target-device"),
    "-devd --device-draft --spec-draft-device": same_as("--draft-device"),
    "-np --parallel": same_as("--max-num-seqs", unset="-1"),
    "-ctk --cache-type-k": same_as("--cache-types.keys"),
    "-ctv --cache-type-v": same_as("--cache-types.values"),
    "--cache-prompt": Rule(lambda text: [("--enable-prefix-caching", text)], "nothing"),
    # The server.
    "-a --alias": _each_of("--served-model-name"),
    "--api-key-file": Rule(_keys_in_file),
    "--ssl-cert-file": same_as("--ssl-certfile"),
    "--ssl-key-file": same_as("--ssl-keyfile"),
    "--cors-origins": same_as("--allowed-origins"),
    "-v --verbose": by_value({"true": [("--log-level", "debug")], "false": []}, "it takes no value", "nothing"),
    # The defaults of requests.
    "-s": same_as("--seed"),
    "-n --predict --n-predict": same_as(f"{_SAMPLING}.max_new_tokens", unset="-1 -2"),
    "--temp --temperature": same_as(f"{_SAMPLING}.temperature"),
    "--top-k": same_as(f"{_SAMPLING}.top_k"),
    "--top-p": same_as(f"{_SAMPLING}.top_p"),
    "--min-p": same_as(f"{_SAMPLING}.min_p"),
    "--repeat-penalty": same_as(f"{_SAMPLING}.repetition_penalty"),
    "--presence-penalty": same_as(f"{_SAMPLING}.presence_penalty"),
    "--frequency-penalty": same_as(f"{_SAMPLING}.frequency_penalty"),
    "--reasoning-budget": same_as(f"{_SAMPLING}.thinking_token_budget", unset="-1"),
    "--chat-template-file": same_as("--chat-template"),
    "--chat-template-kwargs": same_as(_TEMPLATE),
    "-rea --reasoning": same_as(f"{_TEMPLATE}.enable_thinking", unset="auto")._replace(takes="nothing"),
    "--reasoning-effort": same_as(f"{_TEMPLATE}.reasoning_effort", unset="default"),
    "--reasoning-format": by_value(
        {"auto deepseek": [], "none": [("--reasoning-parser", "none")]}, "it can only be auto, deepseek or none here"
    ),
    # Taken at the values that ask for nothing else.
    "--jinja": only("true", "the chat template is always used; --chat-template replaces it", "nothing"),
    "--dry-multiplier --dynatemp-range --mirostat --xtc-probability": only("0 0.0", _NO_SAMPLER),
    "--typical --typical-p": only("1 1.0", _NO_SAMPLER),
    # Refused, with what to do instead.
    "--context-shift": refused("a reply ends with the context; truncate_prompt_tokens shortens a prompt", "nothing"),
    "--repeat-last-n": refused("the penalties count the whole text"),
    "--samplers --sampler-seq --sampling-seq": refused("the order is penalties, temperature, min-p, top-k, top-p"),
    "--grammar --grammar-file -j --json-schema": refused("give it in each request, as grammar or response_format"),
    "--override-kv": refused("--hf-overrides changes the model's config, by transformers' names"),
    "--embedding --embeddings --rerank --reranking": refused("Draftwire only generates text", "nothing"),
    "-hft": refused("set HF_TOKEN, which other users cannot read as they can a command line"),
    "--offline": refused("set HF_HUB_OFFLINE=1", "nothing"),
    "-mg --main-gpu": only("0", "give --target-device cuda:N"),
    "-ts --tensor-split": refused("--tensor-parallel-size splits a model evenly over GPUs"),
    # Images.
    "-mm": same_as("--mmproj"),
    "--no-mmproj": by_value({"true": [("--language-model-only", "true")], "false": []}, "", "nothing"),
    "--mmproj-offload": no_effect("nothing"),
    # llama.cpp's drafting, which the planner decides here.
    """--draft-min --draft-n-min --spec-draft-n-min --draft-p-min --spec-draft-p-min --draft-p-split -cd
    --ctx-size-draft -ctkd --cache-type-k-draft -ctvd --cache-type-v-draft --spec-ngram-mod-n-min
    --spec-ngram-mod-n-max --spec-ngram-mod-n-match""": no_effect(),
    "--spec-default": no_effect("nothing"),
    # Its kernels, its cache, and where it keeps the weights.
    """-b --batch-size -ub --ubatch-size -tb --threads-batch --threads-http --prio --poll --numa -sm --split-mode
    -ot --override-tensor -ncmoe --n-cpu-moe -lm --load-mode -fitt --fit-target -fitc --fit-ctx --keep --cache-reuse
    -cram --cache-ram -ctxcp --ctx-checkpoints -dt --defrag-thold -sps --slot-prompt-similarity""": no_effect(),
    """-fa --flash-attn -cb --cont-batching --mlock --mmap --repack --warmup -fit --fit -cmoe --cpu-moe -kvu
    --kv-unified --kv-offload -nkvo --swa-full""": no_effect("nothing"),
    # Its pages and logs.
    "-to --timeout -lv --verbosity --log-verbosity": no_effect(),
    """--metrics --slots --props --ui --webui --perf --log-colors --log-disable --log-prefix
    --log-timestamps""": no_effect("nothing"),
}

# What several flags say together, which the rules above gather as the keys of an object.
GATHERED = {
    "--hub-model": Rule(_hub_model, "object"),
    "--thread-counts": Rule(_threads, "object"),
    "--cache-types": Rule(_cache_types, "object"),
}


def _device(text: str) -> str:
    if gpu := re.fullmatch(r"(?:CUDA|ROCm)(\d+)", text):
        return f"cuda:{gpu[1]}"
    return "cpu" if text == "none" else text


def _unless_automatic(text: str) -> str | None:
    return None if text == "-1" else text


# For flags of ours that have llama.cpp's name and other values: from its value to ours, or to None for no effect.
VALUES: dict[str, Callable[[str], str | None]] = {
    "--device": _device,
    "--seed": _unless_automatic,
    "--threads": _unless_automatic,
}
