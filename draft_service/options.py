"""The draft service's flags."""

from dataclasses import dataclass, field
from typing import Literal

from draftwire.process.commands.json_flags import require_object
from draftwire.process.flags import flag
from draftwire.process.options import (
    DEFAULT_DRAFT,
    DRAFT_ADDRESS,
    CapacityOptions,
    DeviceOptions,
    DrafterOptions,
    ServerOptions,
)


@dataclass(frozen=True)
class TargetChoice:
    target_model: str | None = flag(None, "The target to draft for. Default: the one that a head names.")
    target_revision: str | None = flag(None, "That target's revision.")
    target_hf_overrides: str | None = flag(None, "Its --hf-overrides, for its own MTP layer.", callback=require_object)


@dataclass(frozen=True)
class DraftOptions:
    model: str = flag(
        DEFAULT_DRAFT,
        "A draft model or head, as a hub name, a folder or a GGUF; suffix; or auto, which finds one for the target.",
    )
    listen: str = flag(DRAFT_ADDRESS, "The gRPC address.")
    metrics_listen: str | None = flag(None, "An HTTP address for Prometheus metrics.")
    target: TargetChoice = field(default_factory=TargetChoice)
    device: DeviceOptions = field(default_factory=DeviceOptions)
    capacity: CapacityOptions = field(default_factory=CapacityOptions)
    drafter: DrafterOptions = field(default_factory=DrafterOptions)
    server: ServerOptions = field(default_factory=ServerOptions)


@dataclass(frozen=True)
class TrainOptions:
    target_model: str | None = flag(None, "The model to draft for, as a hub name or a folder. Required.")
    output: str | None = flag(None, "The folder for the head. An interrupted run there is resumed. Required.")
    method: Literal["eagle3", "medusa", "mtp"] = flag(
        "eagle3", "The kind of head. mtp learns the most in a short time."
    )
    prompts: str | None = flag(None, "JSONL, CSV, or a prompt on each line. Default: the target invents them.")
    minutes: float = flag(30.0, "The time for everything, over all attempts.")
    max_texts: int | None = flag(None, "Stop writing at this many texts, if there is time left.", min=2)
    max_epochs: int = flag(20, "Stop training after this many passes over them, if there is time left.", min=1)
    max_disk_gb: float = flag(20.0, "Stop writing when the texts' hidden states take this much.")
    max_model_len: int = flag(512, "The longest text: up to half is the prompt, and half the answer.", min=16)
    draft_vocab_size: int = flag(8192, "The head guesses among this many of the commonest tokens.", min=2)
    seed: int = flag(0, "Decides the texts and the first weights.", min=0, max=(1 << 32) - 1)
    target_revision: str | None = flag(None, "The target's branch, tag or commit on the Hub.")
    device: str = flag("auto", "cpu, cuda, cuda:1, mps or another torch device; auto is the best present.")
    quantization: Literal["none", "int8", "int4"] = flag("none", "Of the target while it writes, on the CPU.")
    threads: int | None = flag(None, "CPU threads. Default: one for each core.", min=1, max=1024)
    max_num_seqs: int = flag(64, "The most texts that are written at once.", min=1)
    conversations: str | None = flag(None, "Learn from these, in OpenAI's, Anthropic's or ShareGPT's JSON.")
    runner: Literal["auto", "torch"] = flag("auto", "What the target writes with; auto is the exact kernels.")
