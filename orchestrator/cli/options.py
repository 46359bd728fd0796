"""The flags of the commands that start the three programs, or talk to them."""

from dataclasses import dataclass, field
from typing import Annotated, Literal, cast

from draftwire.process.commands.json_flags import require_object
from draftwire.process.flags import flag
from draftwire.process.options import (
    DEFAULT_TARGET,
    CapacityOptions,
    DeviceOptions,
    DrafterOptions,
    ImageOptions,
    VerifyOptions,
)
from draftwire.sampling import SamplingOptions, validate_ranges
from orchestrator.options import RoundOptions


@dataclass(frozen=True)
class StackOptions:
    """The models."""

    target_model: str | None = flag(
        None,
        f"A hub name, a folder, a GGUF or repo:Q4_K_M. Default: the one that a draft head names, or {DEFAULT_TARGET}.",
    )
    draft_model: str | None = flag(
        None,
        "A draft model or head; suffix; none; or auto, the default, which finds the best that there is.",
    )
    revision: str | None = flag(None, "The same as --target-revision.")
    capacity: CapacityOptions = field(default_factory=CapacityOptions)
    rounds: RoundOptions = field(default_factory=RoundOptions)
    verify: VerifyOptions = field(default_factory=VerifyOptions)
    images: ImageOptions = field(default_factory=ImageOptions)
    target: Annotated[DeviceOptions, "target"] = field(default_factory=DeviceOptions)
    draft: Annotated[DeviceOptions, "draft"] = field(default_factory=DeviceOptions)
    drafter: Annotated[DrafterOptions, "draft"] = field(default_factory=DrafterOptions)
    lora: str | None = flag(None, "The same as --target-lora.")
    kv_cache_dtype: Literal["auto", "int8"] = flag("auto", "The same as --target-kv-cache-dtype.")
    hf_overrides: str | None = flag(None, "The same as --target-hf-overrides.", callback=require_object)
    download_dir: str | None = flag(None, "Where models from the Hub are kept. Default: HF_HUB_CACHE.")


@dataclass(frozen=True)
class HttpFlags:
    """What clients see."""

    # Kubernetes sets DRAFTWIRE_PORT for a Service that is called draftwire, so these two have no variables.
    host: str | None = flag(None, "The host of --http. Default: 127.0.0.1.", envvar=None)
    port: int | None = flag(None, "The port of --http. With MODEL, it is 8000.", envvar=None, min=0, max=65535)


@dataclass(frozen=True)
class SamplingFlags:
    """Sampling, which by default is the model's."""

    temperature: float | None = flag(None, "0 is greedy. Default: the model's, or 1.")
    top_k: int | None = flag(None, "Keep this many of the likeliest tokens.")
    top_p: float | None = flag(None, "Keep the likeliest tokens, up to this probability.")
    min_p: float | None = flag(None, "Drop tokens less likely than this share of the likeliest.")
    repetition_penalty: float | None = flag(None, "Above 1, discourage tokens that have occurred.")
    seed: int | None = flag(None, "The same seed gives the same text. Default: a fresh one.")

    def validate(self) -> None:
        """Before a model is loaded for nothing."""
        validate_ranges(vars(self))

    def options(self) -> SamplingOptions:
        return cast(SamplingOptions, {name: value for name, value in vars(self).items() if value is not None})


@dataclass(frozen=True)
class BatchOptions:
    concurrency: int = flag(32, "Lines that are answered at once.", min=1, max=1024)


@dataclass(frozen=True)
class ChatOptions:
    history: str | None = flag(
        None, "The file of earlier messages, or none. Default: ~/.local/state/draftwire/chat_history."
    )


@dataclass(frozen=True)
class OutputFlags:
    max_tokens: int | None = flag(None, "The most tokens to generate. Default: the model's, or the whole context.")
    stop: list[str] | None = flag(None, "Text that ends the output. May be repeated.")
    ignore_eos: bool = flag(False, "Go on past the end-of-sequence token.")
    system: str | None = flag(None, "A system message.")
    sampling: SamplingFlags = field(default_factory=SamplingFlags)
