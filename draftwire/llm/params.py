"""vLLM's sampling parameters, and the request that they make of a prompt."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Self, cast

from draftwire.errors import require
from draftwire.generation import Prompt, Request
from draftwire.json_limits import schema_text
from draftwire.limits import MAX_SEQUENCE_TOKENS
from draftwire.sampling import SEEDS, SamplingOptions


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """What the output is held to. Give one of them."""

    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None

    def options(self) -> dict[str, Any]:
        given = {name: value for name, value in vars(self).items() if value is not None and value is not False}
        require(len(given) == 1, "structured_outputs needs one of json, regex, choice, grammar and json_object")
        require(self.choice is None or self.choice, "the list of choices is empty")
        if self.json_object:
            return {"json_schema": schema_text({"type": "object"})}
        if self.json is None:
            return given
        return {"json_schema": self.json if isinstance(self.json, str) else schema_text(self.json)}


@dataclass(kw_only=True)
class SamplingParams:
    """The defaults are vLLM's. `temperature` and the four after it take the model's own if they are None."""

    n: int = 1
    temperature: float | None = 1.0
    top_p: float | None = 1.0
    top_k: int | None = 0
    min_p: float | None = 0.0
    repetition_penalty: float | None = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    max_tokens: int | None = 16  # None is the rest of the context
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    thinking_token_budget: int | None = None
    truncate_prompt_tokens: int | None = None
    # These two have no effect: there is always text, and no space is ever added to it.
    detokenize: bool = True
    spaces_between_special_tokens: bool = True
    # These two are not vLLM's, and change only the speed.
    prediction: str = ""
    num_speculative_tokens: int | None = None

    def clone(self) -> Self:
        return deepcopy(self)

    def request(self, prompt: Prompt, default_seed: int) -> Request:
        """It asks for an echo, since a result has its prompt's tokens."""
        return Request(
            prompt,
            sampling=self._sampling(default_seed),
            max_tokens=MAX_SEQUENCE_TOKENS if self.max_tokens is None else self.max_tokens,
            stop=_as_list(self.stop),
            stop_token_ids=_as_list(self.stop_token_ids),
            ignore_eos=self.ignore_eos,
            n=self.n,
            echo=True,
            prompt_logprobs=_as_count(self.prompt_logprobs),
            prediction=self.prediction,
            skip_special_tokens=self.skip_special_tokens,
            include_stop_str_in_output=self.include_stop_str_in_output,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            num_speculative_tokens=self.num_speculative_tokens,
            thinking_token_budget=_unless_off(self.thinking_token_budget),
            bad_words=_as_list(self.bad_words),
        )

    def _sampling(self, default_seed: int) -> SamplingOptions:
        seed = _unless_off(self.seed)
        options = {name: getattr(self, name, None) for name in SamplingOptions.__annotations__}
        options["seed"] = default_seed if seed is None else int(seed) % SEEDS
        options["logprobs"] = _as_count(self.logprobs)
        options["logit_bias"] = {int(token): bias for token, bias in (self.logit_bias or {}).items()}
        if self.top_k == -1:
            options["top_k"] = 0
        if self.structured_outputs:
            options |= self.structured_outputs.options()
        given = {name: value for name, value in options.items() if value is not None}
        return cast(SamplingOptions, given)


def _as_list(items: str | Sequence[Any] | None) -> list[Any]:
    if items is None:
        return []
    return [items] if isinstance(items, str) else list(items)


def _as_count(count: int | None) -> int | None:
    """True stands for 1."""
    return None if count is None else int(count)


def _unless_off(value: int | None) -> int | None:
    return None if value == -1 else value
