"""The drafters that `auto` can find for a target, the best first. Finding them takes no torch."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from draft_service.mtp_layers import declares_mtp_layers
from draftwire.engine.weights.formats.gguf.gguf_files import choose_file, gguf_heads
from draftwire.engine.weights.repository import Repository, place_and_file
from draftwire.errors import ConfigError

# A pattern for the names of the targets that are large enough to gain, and their publisher's small model. The pattern
# may match any part of a name, so a GGUF, a quantized copy or a fine-tuned model finds it too. The first match counts.
SIBLINGS = {
    r"SmolLM2-(360M|1\.7B)-Instruct": "HuggingFaceTB/SmolLM2-135M-Instruct",
    r"SmolLM2-(360M|1\.7B)": "HuggingFaceTB/SmolLM2-135M",
    r"Qwen2\.5-Coder-(7|14|32)B-Instruct": "Qwen/Qwen2.5-Coder-0.5B-Instruct",
    r"Qwen2\.5-Coder-(7|14|32)B": "Qwen/Qwen2.5-Coder-0.5B",
    r"Qwen2\.5-(7|14|32|72)B-Instruct": "Qwen/Qwen2.5-0.5B-Instruct",
    r"Qwen3-(8|14|32|235|Coder-480)B": "Qwen/Qwen3-0.6B",
    r"Qwen3\.[56]-(9|27|122|397)B": "Qwen/Qwen3.5-0.8B",
    r"Llama-3\.[13]-(8|70|405)B-Instruct": "meta-llama/Llama-3.2-1B-Instruct",
    r"gemma-3-(4|12)b-it": "google/gemma-3-270m-it",
    r"gemma-3-27b-it": "google/gemma-3-1b-it",
    **{f"gemma-4-{size}-it": f"google/gemma-4-{size}-it-assistant" for size in ("E2B", "E4B", "12B", "26B-A4B", "31B")},
    r"granite-3\.[123]-8b-instruct": "ibm-granite/granite-3.1-1b-a400m-instruct",
    r"OLMo-2-\d+-(13|32)B-Instruct": "allenai/OLMo-2-0425-1B-Instruct",
}

_FILE_TYPE = re.compile(r"([-._](UD-)?(I?Q\d\w*|B?F16|F32|MXFP4))?(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)


@dataclass(frozen=True)
class Candidate:
    model: str
    description: str
    revision: str | None = None
    is_head: bool = False  # which was published with the target, and reads its hidden states


def candidates(target: str, revision: str | None) -> Iterator[Candidate]:
    """Each is looked for only once those before it have been turned down."""
    if declares_mtp_layers(target, revision):
        yield Candidate(target, "the target's own MTP layer", revision, is_head=True)
    for head in _heads_beside(target, revision):
        yield Candidate(head, f"{head}, a head beside the target", revision, is_head=True)
    if sibling := sibling_of(target):
        is_head = sibling.endswith("-assistant")
        yield Candidate(sibling, f"{sibling}, a small model of the target's family", is_head=is_head)


def sibling_of(target: str) -> str | None:
    """A row's drafter may refer to the groups of its pattern, as \\1."""
    for pattern, drafter in SIBLINGS.items():
        if found := re.search(pattern, target, re.IGNORECASE):
            return found.expand(drafter)
    return None


def _heads_beside(target: str, revision: str | None) -> list[str]:
    """One of each kind, in 8 bits if there is a choice."""
    try:
        place, wanted = place_and_file(target)
        repository = Repository(place, revision)
        kinds = gguf_heads(repository)
        # A repository is for one model, but a folder may hold any number.
        own_name = choose_file(repository, wanted) if kinds and Path(place).expanduser().is_dir() else None
    except ConfigError:  # a name about which the target service has more to say
        return []
    heads = []
    for files in kinds.values():
        suitable = [name for name in files if not own_name or _is_named_for(name, own_name)]
        if suitable:
            heads.append(min(suitable, key=lambda name: "q8_0" not in name.lower()))
    return [f"{place}:{name}" for name in heads]


def _is_named_for(head: str, model: str) -> bool:
    """As mtp-Acme-9B-Q8_0.gguf is for Acme-9B-Q4_K_M.gguf."""
    stem = _FILE_TYPE.sub("", Path(head).name).partition("-")[2]
    return Path(model).name.lower().startswith(stem.lower())
