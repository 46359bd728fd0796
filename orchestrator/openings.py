"""Checks a request, and applies the model's defaults to it."""

import secrets
from collections.abc import Sequence
from dataclasses import replace

from draftwire import limits
from draftwire.errors import require, require_at_most
from draftwire.generation import Request
from draftwire.info import ModelInfo
from draftwire.sampling import SEEDS, Opening, SamplingOptions, SamplingParams
from orchestrator.choice import Choice
from orchestrator.text.vocabulary import Vocabulary


def open_choices(requests: Sequence[Request], name: str, vocabulary: Vocabulary, model: ModelInfo) -> list[Choice]:
    for request in requests:  # before any of them is tokenized
        _validate(request)
        vocabulary.require_plausible(request.prompt, model.max_model_len)
    pairs = [(opening, request.stop) for request in requests for opening in _openings(request, vocabulary, model)]
    return [
        Choice(f"{name}-{index}" if len(pairs) > 1 else name, index, opening, stops, vocabulary)
        for index, (opening, stops) in enumerate(pairs)
    ]


def _openings(request: Request, vocabulary: Vocabulary, model: ModelInfo) -> list[Opening]:
    defaults = vocabulary.bundle
    tokens = vocabulary.encode(request.prompt, model.max_model_len)
    require(
        len(tokens) < model.max_model_len,
        f"the prompt has {len(tokens)} tokens, which leaves no room in the context of {model.max_model_len}",
    )
    max_tokens = request.max_tokens or defaults.max_tokens or model.max_model_len
    # A fresh seed is small enough for any JSON reader to hold exactly.
    sampling = SamplingParams(
        **SamplingOptions(seed=secrets.randbits(48)) | defaults.sampling_defaults | request.sampling
    )
    require(sampling.min_tokens <= max_tokens, f"min_tokens {sampling.min_tokens} is more than max_tokens {max_tokens}")
    eos = () if request.ignore_eos else (token for token in defaults.eos_token_ids if token < model.vocab_size)
    first = Opening(
        tuple(tokens),
        len(tokens),
        sampling,
        frozenset((*eos, *request.stop_token_ids)),
        min(len(tokens) + max_tokens, model.max_model_len),
    )
    first.validate(model.vocab_size)
    return [replace(first, sampling=replace(sampling, seed=(sampling.seed + i) % SEEDS)) for i in range(request.n)]


def _validate(request: Request) -> None:
    require(1 <= request.n <= limits.MAX_CHOICES, f"n must be from 1 to {limits.MAX_CHOICES}, not {request.n}")
    require(
        request.max_tokens is None or request.max_tokens >= 1,
        f"max_tokens must be at least 1, not {request.max_tokens}",
    )
    require_at_most(limits.MAX_STOP_STRINGS, request.stop, "stop", "strings")
    require(
        all(0 < len(stop) <= limits.MAX_STOP_CHARACTERS for stop in request.stop),
        f"each stop string must have from 1 to {limits.MAX_STOP_CHARACTERS} characters",
    )
    if "json_schema" in request.sampling:
        require(not request.ignore_eos, "ignore_eos cannot be used with a JSON schema, after which only EOS may come")
        require(not request.sampling.get("min_tokens"), "min_tokens cannot be used with a JSON schema")
