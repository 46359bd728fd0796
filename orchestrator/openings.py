"""Checks a request, and applies the model's defaults to it."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from secrets import randbits

from draftwire import limits
from draftwire.errors import ContextLengthError, require, require_at_most
from draftwire.generation import Chat, Infill, Prompt, Request
from draftwire.images.content import MeasuredImage, images_in
from draftwire.info import ModelInfo
from draftwire.prediction import Prediction
from draftwire.sampling import SEEDS, Opening, SamplingOptions, SamplingParams
from orchestrator.choice import Choice, ChoiceOptions
from orchestrator.text.output import OutputOptions
from orchestrator.text.syntax import with_syntax, with_thinking_budget
from orchestrator.text.truncation import newest_turns
from orchestrator.text.vocabulary import EncodedPrompt, Vocabulary

_INFILL_SHARE = 4  # an infill that is cut to fit leaves its output at most one part in this many of the context


def open_choices(
    requests: Sequence[Request],
    name: str,
    vocabulary: Vocabulary,
    model: ModelInfo,
    metadata: Mapping[str, str] | None = None,
) -> list[Choice]:
    """`metadata` goes to the services with each sequence."""
    for request in requests:  # before any of them is tokenized
        _validate(request)
        vocabulary.require_plausible(request.prompt, _readable(request, model))
    texts = {request.prediction for request in requests if request.prediction}
    predictions = {text: Prediction(vocabulary.encode_prediction(text, model.max_model_len)) for text in texts}
    word_lists = {tuple(request.bad_words) for request in requests}
    bad_words = {words: vocabulary.encode_bad_words(words) for words in word_lists}
    numbered = sum(request.n for request in requests) > 1
    choices: list[Choice] = []
    logprobs = 0
    for request in requests:
        prediction = predictions.get(request.prediction)
        first = _opening(request, vocabulary, model, prediction)
        first = replace(first, bad_words=bad_words[tuple(request.bad_words)])
        infill = request.prompt if isinstance(request.prompt, Infill) else None
        if infill:
            first = _for_infill(first, infill, request.ignore_eos, vocabulary)
        first, syntax = with_syntax(first, request.prompt, vocabulary)
        first = with_thinking_budget(first, request.prompt, vocabulary, request.thinking_token_budget)
        _validate_opening(request, first, model)
        if request.prompt_logprobs is not None:
            logprobs += request.n * first.prompt_length * (1 + request.prompt_logprobs)
        require(
            logprobs <= limits.MAX_PROMPT_LOGPROBS,
            f"the request asks for more than {limits.MAX_PROMPT_LOGPROBS} log-probabilities of its prompts",
        )
        options = ChoiceOptions(
            OutputOptions(syntax, request.skip_special_tokens, request.include_stop_str_in_output, infill),
            _echo(request, first, vocabulary),
            prediction,
            fills_context=first.prompt_length + _max_tokens(request, vocabulary, model) > model.max_model_len,
            prompt_only=request.max_tokens == 0,
            speculative_tokens=request.num_speculative_tokens,
            metadata=metadata or {},
            image_files=_image_files(request.prompt),
        )
        for opening in _seeded(first, request.n):
            own = f"{name}-{len(choices)}" if numbered else name
            choices.append(Choice(own, len(choices), opening, request.stop, vocabulary, options))
    return choices


def _opening(request: Request, vocabulary: Vocabulary, model: ModelInfo, prediction: Prediction | None) -> Opening:
    defaults, prompt = vocabulary.bundle, _prompt(request, vocabulary, model)
    tokens, max_tokens = prompt.tokens, _max_tokens(request, vocabulary, model)
    # A fresh seed is small enough for any JSON reader to hold exactly.
    options = SamplingOptions(seed=randbits(48)) | defaults.sampling_defaults | request.sampling
    # The tokens that a model suppresses stay so when a request has biases for others.
    biases = defaults.sampling_defaults.get("logit_bias", {})
    suppressed = {token: bias for token, bias in biases.items() if token < model.vocab_size}
    options["logit_bias"] = {**suppressed, **request.sampling.get("logit_bias", {})}
    sampling = SamplingParams(**options)
    require(sampling.min_tokens <= max_tokens, f"min_tokens {sampling.min_tokens} is more than max_tokens {max_tokens}")
    eos = () if request.ignore_eos else (token for token in defaults.eos_token_ids if token < model.vocab_size)
    return Opening(
        tuple(tokens),
        len(tokens),
        sampling,
        frozenset((*eos, *request.stop_token_ids)),
        min(len(tokens) + max_tokens, model.max_model_len),
        prompt_logprobs=request.prompt_logprobs,
        cache_salt=hashlib.sha256(request.cache_salt.encode()).digest() if request.cache_salt else b"",
        prediction=prediction.tokens if prediction else (),
        images=prompt.images,
    )


def _image_files(prompt: Prompt) -> dict[bytes, bytes]:
    images = images_in(prompt.messages) if isinstance(prompt, Chat) else ()
    return {image.digest: image.data for image in images if isinstance(image, MeasuredImage)}


def _for_infill(opening: Opening, infill: Infill, ignore_eos: bool, vocabulary: Vocabulary) -> Opening:
    """The client has made no prediction of the suffix, so the usage says nothing of how that fared."""
    stops = opening.stop_token_ids.union(() if ignore_eos else vocabulary.infill.stop_token_ids)
    prediction = opening.prediction or tuple(vocabulary.infill.prediction(infill))
    return replace(opening, stop_token_ids=stops, prediction=prediction)


def _max_tokens(request: Request, vocabulary: Vocabulary, model: ModelInfo) -> int:
    """It may be any size, since the end of the context ends the output anyway."""
    if request.max_tokens is None:
        return vocabulary.bundle.max_tokens or model.max_model_len
    return max(request.max_tokens, 1)  # the round that scores a prompt gives one token


def _prompt(request: Request, vocabulary: Vocabulary, model: ModelInfo) -> EncodedPrompt:
    context, most = model.max_model_len, _truncated_length(request, model)
    prompt, readable, add_special = request.prompt, _readable(request, model), request.add_special_tokens
    encoded: EncodedPrompt | None
    if isinstance(prompt, Chat):
        encode = partial(vocabulary.encode_chat, context=readable, add_special_tokens=add_special)
        encoded = newest_turns(prompt, most, encode) if most else encode(prompt)
    elif most and isinstance(prompt, Infill):
        encoded = EncodedPrompt(vocabulary.encode_infill(prompt, readable, add_special, most))
    else:
        tokens = vocabulary.encode(prompt, readable, add_special)
        encoded = EncodedPrompt(tokens[-most:] if most else tokens)
    if encoded is None:
        cause = f"the chat's system messages, tools and last turn are over the {most} tokens that it is cut to"
        raise ContextLengthError.of(context, cause)
    if len(encoded) >= context:
        cause = f"the prompt has {len(encoded)} tokens, which leaves no room in the context of {context}"
        raise ContextLengthError.of(context, cause)
    return encoded


def _truncated_length(request: Request, model: ModelInfo) -> int | None:
    context, most = model.max_model_len, request.truncate_prompt_tokens
    if most != -1:
        return most and min(most, context - 1)
    reserved = request.max_tokens or 1
    if isinstance(request.prompt, Infill):
        reserved = min(request.max_tokens or context, max(context // _INFILL_SHARE, 1))
    require(
        reserved < context,
        f"the prompt cannot be truncated to leave room for max_tokens {reserved} in the context of {context}",
    )
    return context - reserved


def _readable(request: Request, model: ModelInfo) -> int:
    """The most tokens that the prompt may have before it is truncated."""
    return max(model.max_model_len, limits.MAX_READ_TOKENS if request.truncate_prompt_tokens else 0)


def _echo(request: Request, opening: Opening, vocabulary: Vocabulary) -> str | None:
    if not request.echo and request.prompt_logprobs is None:
        return None
    if isinstance(request.prompt, str) and not request.truncate_prompt_tokens:
        return request.prompt
    return vocabulary.decode(opening.tokens)


def _seeded(opening: Opening, count: int) -> Iterator[Opening]:
    sampling = opening.sampling
    return (replace(opening, sampling=replace(sampling, seed=(sampling.seed + i) % SEEDS)) for i in range(count))


def _validate(request: Request) -> None:
    require(1 <= request.n <= limits.MAX_CHOICES, f"n must be from 1 to {limits.MAX_CHOICES}, not {request.n}")
    least = 0 if request.echo or request.prompt_logprobs is not None else 1
    require(
        request.max_tokens is None or request.max_tokens >= least,
        f"max_tokens must be at least 1, or 0 with echo or prompt_logprobs, not {request.max_tokens}",
    )
    kept = request.truncate_prompt_tokens
    require(kept is None or kept == -1 or kept >= 1, f"truncate_prompt_tokens must be -1 or at least 1, not {kept}")
    budget = request.thinking_token_budget or 0
    require(budget >= 0, f"thinking_token_budget must be at least 0, not {budget}")
    chain = request.num_speculative_tokens or 0
    require(
        0 <= chain <= limits.MAX_TREE_NODES,
        f"num_speculative_tokens must be from 0 to {limits.MAX_TREE_NODES}, not {chain}",
    )
    require_at_most(limits.MAX_STOP_STRINGS, request.stop, "stop", "strings")
    require(
        all(0 < len(stop) <= limits.MAX_STOP_CHARACTERS for stop in request.stop),
        f"each stop string must have from 1 to {limits.MAX_STOP_CHARACTERS} characters",
    )
    require_at_most(limits.MAX_BAD_WORDS, request.bad_words, "bad_words")
    require(
        all(0 < len(word) <= limits.MAX_BAD_WORD_CHARACTERS for word in request.bad_words),
        f"each of bad_words must have from 1 to {limits.MAX_BAD_WORD_CHARACTERS} characters",
    )
    require(
        all(0 < len(tool.name) <= limits.MAX_TOOL_NAME for tool in getattr(request.prompt, "tools", ())),
        f"each tool's name must have from 1 to {limits.MAX_TOOL_NAME} characters",
    )


def _validate_opening(request: Request, opening: Opening, model: ModelInfo) -> None:
    opening.validate(model.vocab_size)
    if opening.has_grammar:
        constraint = "a JSON schema, a grammar, a strict tool or a forced call"
        require(not request.ignore_eos, f"ignore_eos cannot be used with {constraint}, after which only EOS may come")
        require(not opening.sampling.min_tokens, f"min_tokens cannot be used with {constraint}")
