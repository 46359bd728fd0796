"""What the server's flags give a request that does not say otherwise."""

import json
import random
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from draftwire.chat.chat_template import read_template
from draftwire.chat.forms import Parsers
from draftwire.errors import ConfigError, InvalidRequestError
from draftwire.generation import Request
from draftwire.info import TokenizerBundle
from draftwire.process.commands.json_flags import read_object
from draftwire.process.json_file import read_text
from draftwire.sampling import SamplingOptions, validate_ranges
from orchestrator.options import DefaultOptions, RoundOptions
from orchestrator.text.vocabulary import Vocabulary

# The fields of a generation config that are read.
_NUMBERS = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_LEAST_COUNTS = {"top_k": -1, "max_new_tokens": 1, "thinking_token_budget": 0}
_FIELDS = (*_NUMBERS, *_LEAST_COUNTS, "do_sample")


class RequestDefaults:
    def __init__(self, options: RoundOptions, seed: int | None = None) -> None:
        """Raises ConfigError for a flag that is wrong, before any model is known."""
        self._template = options.chat_template and read_template(options.chat_template)
        self._parsers = Parsers(options.reasoning_parser, options.tool_call_parser)
        self._template_kwargs = read_object(options.defaults.default_chat_template_kwargs)
        self._uses_models_own = options.defaults.generation_config == "auto"
        fields = _generation_config(options.defaults)
        self._most_tokens: int | None = fields.pop("max_new_tokens", None)
        self._thinking_budget: int | None = fields.pop("thinking_token_budget", None)
        self._sampling = cast(SamplingOptions, fields)
        self._seeds = None if seed is None else random.Random(seed)

    def vocabulary(self, bundle: TokenizerBundle) -> Vocabulary:
        """A target's, with these defaults over its own. The tokens that end its turn always stay."""
        if not self._uses_models_own:
            bundle = replace(bundle, sampling_defaults=SamplingOptions(), max_tokens=None)
        bundle = replace(
            bundle,
            sampling_defaults=bundle.sampling_defaults | self._sampling,
            max_tokens=self._most_tokens or bundle.max_tokens,
        )
        return Vocabulary(bundle, self._template, self._parsers, self._template_kwargs)

    def apply(self, request: Request) -> Request:
        if self._most_tokens and request.max_tokens:
            request = replace(request, max_tokens=min(request.max_tokens, self._most_tokens))
        if self._thinking_budget is not None and request.thinking_token_budget is None:
            request = replace(request, thinking_token_budget=self._thinking_budget)
        if self._seeds and "seed" not in request.sampling:
            request = replace(request, sampling=request.sampling | SamplingOptions(seed=self._seeds.getrandbits(48)))
        return request


def _generation_config(options: DefaultOptions) -> dict[str, Any]:
    fields = {}
    if options.generation_config not in ("auto", "vllm"):
        path = Path(options.generation_config, "generation_config.json").expanduser()
        text = read_text(path)
        try:
            fields = _checked({key: value for key, value in read_object(text).items() if key in _FIELDS})
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None
    try:
        return fields | _checked(read_object(options.override_generation_config))
    except ConfigError as error:
        raise ConfigError(f"--override-generation-config: {error}") from None


def _checked(given: dict[str, Any]) -> dict[str, Any]:
    """Under a request's names."""
    fields = {key: value for key, value in given.items() if value is not None}
    for key, value in fields.items():
        if key not in _FIELDS:
            raise ConfigError(f"{key!r:.100} is not one of {', '.join(_FIELDS)}")
        if key in _NUMBERS and type(value) not in (int, float):
            raise ConfigError(f"{key} must be a number, not {json.dumps(value):.80}")
        if key in _LEAST_COUNTS and not (type(value) is int and value >= _LEAST_COUNTS[key]):
            raise ConfigError(f"{key} must be a whole number from {_LEAST_COUNTS[key]} up, not {json.dumps(value):.80}")
    if not fields.pop("do_sample", True):
        fields["temperature"] = 0.0
    if fields.get("top_k") == -1:
        fields["top_k"] = 0
    try:
        validate_ranges(fields)
    except InvalidRequestError as error:
        raise ConfigError(str(error)) from None
    return fields
