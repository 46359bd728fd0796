"""vLLM's `LLM`, as a thin layer over the client."""

import os
import random
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import count
from typing import Any, Self

from tqdm.auto import tqdm

from draftwire.client import Client, ClientTls
from draftwire.errors import ConfigError, InvalidRequestError, UnavailableError, require
from draftwire.generation import Chat, Prompt, Request
from draftwire.llm.answering import Answering, PromptError
from draftwire.llm.outputs import Metric, RequestOutput, metrics_of
from draftwire.llm.params import SamplingParams
from draftwire.llm.prompts import (
    Message,
    PromptType,
    cache_salt_of,
    each_conversation,
    each_prompt,
    read_message,
    read_prompt,
    read_tool,
)
from draftwire.llm.server import OwnServer
from draftwire.process.flags import variable_for
from draftwire.process.options import CapacityOptions
from draftwire.wire.generation import encode_request

Params = SamplingParams | Sequence[SamplingParams] | None
Bar = bool | Callable[..., Any]

# Each request that has been sent holds a thread, which gRPC wakes ten times a second.
_QUEUED = 16  # beyond those that our own server runs
_AT_ONCE_ELSEWHERE = 256
_TOKENIZATION = {"add_special_tokens", "truncate_prompt_tokens"}


class LLM:
    """A model to generate with. It starts the three programs, unless it is given an orchestrator's `address`.

    Every other keyword is a flag of `draftwire up`, which takes vLLM's too: `max_model_len=4096`, or
    `speculative_config={"model": ...}`. The programs end with `close()`, with this object, or with this process.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        address: str | None = None,
        api_key: str | None = None,
        tls: ClientTls | None = None,
        seed: int | None = 0,
        hf_token: str | bool | None = None,
        **settings: Any,
    ) -> None:
        """`seed` decides the seeds of the requests that have none, so that a script gives the same results again."""
        self._seeds = random.Random(seed)
        self._ids = count()
        self._at_once = _AT_ONCE_ELSEWHERE
        self._revision = settings.get("revision")
        self._source = os.fspath(model) if model else None
        self._server = None if address else OwnServer()
        self._stop = weakref.finalize(self, self._server.stop if self._server else lambda: None)
        try:
            if self._server:
                variables = _secrets(api_key, hf_token)
                address = self._server.start({"target_model": self._source, **settings}, variables)
                self._at_once = int(settings.get("max_num_seqs") or CapacityOptions.max_num_seqs) + _QUEUED
            elif settings:
                raise ConfigError(f"{next(iter(settings))} sets up a server, so it cannot be used with an address")
            self.address = str(address)
            self._client = partial(Client, self.address, api_key=api_key, tls=tls)
            with self._client() as client:
                wanted = None if self._server else self._source
                self.model = client.info().for_model(wanted).model.name or wanted or ""
        except BaseException:
            self.close()
            raise

    def generate(
        self,
        prompts: PromptType | Iterable[PromptType],
        sampling_params: Params = None,
        *,
        use_tqdm: Bar = True,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **unsupported: Any,
    ) -> list[RequestOutput]:
        """A result for each prompt, in order. `sampling_params` is one for all of them, or one for each."""
        _refuse(unsupported)
        return self._run(each_prompt(prompts), read_prompt, sampling_params, tokenization_kwargs or {}, use_tqdm)

    def chat(
        self,
        messages: Iterable[Message] | Iterable[Sequence[Message]],
        sampling_params: Params = None,
        use_tqdm: Bar = True,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **unsupported: Any,
    ) -> list[RequestOutput]:
        """A result for each conversation. As in vLLM, its text has the model's thinking and calls as it wrote them."""
        _refuse(unsupported)

        def read_chat(conversation: Iterable[Message]) -> Chat:
            return Chat(
                messages=list(map(read_message, conversation)),
                template_kwargs={"add_generation_prompt": add_generation_prompt, **(chat_template_kwargs or {})},
                tools=list(map(read_tool, tools or ())),
                continue_final_message=continue_final_message,
                raw_output=True,
            )

        return self._run(each_conversation(messages), read_chat, sampling_params, tokenization_kwargs or {}, use_tqdm)

    def get_default_sampling_params(self) -> SamplingParams:
        """They leave to the model's generation_config.json what that can decide."""
        return SamplingParams(temperature=None, top_p=None, top_k=None, min_p=None, repetition_penalty=None)

    def get_metrics(self) -> list[Metric]:
        """The server's counts since it started, under vLLM's names."""
        with self._connect() as client:
            return metrics_of(client.info().for_model(self.model))

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as transformers loads it in this process."""
        return self._tokenizer

    def close(self) -> None:
        """Stop the programs that it started, and wait until they have ended."""
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"LLM(model={self.model!r})"

    @cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self._source or self.model, revision=self._revision)

    def _connect(self) -> Client:
        if not self._stop.alive:
            raise ConfigError("this LLM has been closed")
        return self._client()

    def _run(
        self,
        prompts: list[Any],
        read: Callable[[Any], Prompt],
        params: Params,
        tokenization: Mapping[str, Any],
        use_tqdm: Bar,
    ) -> list[RequestOutput]:
        _refuse({name: value for name, value in tokenization.items() if name not in _TOKENIZATION})
        fields = {name: value for name, value in tokenization.items() if name in _TOKENIZATION}
        requests = []
        for index, (given, own) in enumerate(zip(prompts, self._for_each(params, len(prompts)), strict=True)):
            try:
                request = own.request(read(given), default_seed=self._seeds.getrandbits(48))
                requests.append(replace(request, model=self.model, cache_salt=cache_salt_of(given), **fields))
                encode_request(requests[-1])  # to refuse what cannot be sent before anything runs
            except InvalidRequestError as error:
                raise PromptError(str(error), index, [None] * len(prompts)) from error
        return self._answer(requests, use_tqdm)

    def _for_each(self, params: Params, prompts: int) -> Sequence[SamplingParams]:
        if params is None:
            params = self.get_default_sampling_params()
        if isinstance(params, SamplingParams):
            return [params] * prompts
        if not isinstance(params, Sequence) or len(params) != prompts:
            raise ValueError(f"sampling_params must be one of draftwire's SamplingParams, or a list of {prompts}")
        return params

    def _answer(self, requests: list[Request], use_tqdm: Bar) -> list[RequestOutput]:
        answering = Answering(requests, [str(next(self._ids)) for _ in requests], self._at_once)
        new_bar = use_tqdm if callable(use_tqdm) else partial(tqdm, disable=not use_tqdm)
        try:
            with new_bar(total=len(requests), desc="Processed prompts", dynamic_ncols=True) as bar:
                return answering.run(self._connect(), bar)
        except PromptError as error:
            if self._server and isinstance(error.__cause__, UnavailableError):
                error.args = (self._server.failure() or error.args[0],)
            raise


def _secrets(api_key: str | None, hf_token: str | bool | None) -> dict[str, str]:
    """They go by environment, which other users cannot read as they can a command line."""
    variables = {variable_for("api-key"): api_key, "HF_TOKEN": hf_token}
    return {name: value for name, value in variables.items() if isinstance(value, str)}


def _refuse(arguments: Mapping[str, Any]) -> None:
    """vLLM's other arguments are taken where they cannot change an answer."""
    remedies = {"lora_request": "; give LLM(lora=...)", "chat_template": "; give LLM(chat_template=...)"}
    for name, value in arguments.items():
        is_harmless = value is None or name == "priority" or (name, value) == ("chat_template_content_format", "auto")
        require(is_harmless, f"{name} is not supported{remedies.get(name, '')}")
