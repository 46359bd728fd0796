"""Draftwire: speculative decoding as gRPC services."""

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from draftwire.llm import (
        LLM,
        CompletionOutput,
        RequestOutput,
        SamplingParams,
        StructuredOutputsParams,
        TextPrompt,
        TokensPrompt,
    )

__all__ = [
    "LLM",
    "CompletionOutput",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]

# gRPC's C core reads this as it loads. Its own log lines would repeat, less clearly, the errors that we report.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")


def __getattr__(name: str) -> Any:
    """The Python API loads at first use, since every program imports this package and none of them needs it."""
    if name not in __all__:
        raise AttributeError(f"module 'draftwire' has no attribute {name!r}")
    import draftwire.llm

    return getattr(draftwire.llm, name)
