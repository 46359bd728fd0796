"""The messages of common.proto."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, TypeVar, cast

from google.protobuf.message import Message

from draftwire import limits
from draftwire.errors import DraftwireError, error_for_status, require, require_at_most, status_details
from draftwire.hidden_states import FINAL_NORM, HiddenStateIndices, HiddenStates, Rows
from draftwire.images.spans import ImageSpan
from draftwire.info import PROTOCOL
from draftwire.logprobs import Logprob, TokenLogprobs
from draftwire.sampling import (
    Frame,
    FrameSchema,
    OpenedSequence,
    Opening,
    SamplingOptions,
    SamplingParams,
    ThinkingBudget,
)
from draftwire.v1 import common_pb2 as pb

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Flat = TypeVar("Flat", bound="DataclassInstance")
Errors = dict[int, DraftwireError]  # by sequence

_DTYPES = {"float32": pb.D_TYPE_FLOAT32, "float16": pb.D_TYPE_FLOAT16, "bfloat16": pb.D_TYPE_BFLOAT16}
_DTYPE_NAMES = {number: name for name, number in _DTYPES.items()}


def decode_flat(kind: type[Flat], message: Message) -> Flat:
    """A dataclass whose fields are scalars with the same names as the message's."""
    return kind(**{field.name: getattr(message, field.name) for field in fields(kind)})


def optional(message: Message, name: str, default: Any = None) -> Any:
    return getattr(message, name) if message.HasField(name) else default


def encode_sampling(options: Mapping[str, Any]) -> pb.SamplingParams:
    return pb.SamplingParams(**options)


def decode_sampling(message: pb.SamplingParams) -> SamplingOptions:
    require_at_most(limits.MAX_LOGIT_BIASES, message.logit_bias, "logit_bias")
    require_at_most(limits.MAX_ALLOWED_TOKENS, message.allowed_token_ids, "allowed_token_ids")
    options = {field.name: value for field, value in message.ListFields()}
    if message.logit_bias:
        options["logit_bias"] = dict(message.logit_bias)
    if message.allowed_token_ids:
        options["allowed_token_ids"] = tuple(message.allowed_token_ids)
    if message.choice:
        require_at_most(limits.MAX_SCHEMA_BYTES, message.choice, "choice")
        options["choice"] = tuple(message.choice)
    return cast(SamplingOptions, options)


def encode_opening(opening: Opening) -> pb.Opening:
    return pb.Opening(
        tokens=opening.tokens,
        prompt_length=opening.prompt_length,
        sampling=encode_sampling(vars(opening.sampling)),
        stop_token_ids=sorted(opening.stop_token_ids),
        max_length=opening.max_length,
        frame=_encode_frame(opening.frame) if opening.frame else None,
        prompt_logprobs=opening.prompt_logprobs,
        cache_salt=opening.cache_salt,
        prediction=opening.prediction,
        tokenizer_fingerprint=opening.tokenizer_fingerprint,
        thinking_budget=pb.ThinkingBudget(**vars(opening.thinking_budget)) if opening.thinking_budget else None,
        bad_words=[pb.BadWord(tokens=word) for word in opening.bad_words],
        images=[pb.ImageSpan(**vars(span)) for span in opening.images],
    )


def _encode_frame(frame: Frame) -> pb.Frame:
    return pb.Frame(lark=frame.lark, schemas=[pb.FrameSchema(**vars(schema)) for schema in frame.schemas])


def _decode_frame(message: pb.Frame) -> Frame:
    require_at_most(limits.MAX_CHAT_VALUES, message.schemas, "the frame", "schemas")
    return Frame(message.lark, tuple(decode_flat(FrameSchema, schema) for schema in message.schemas))


def _decode_budget(message: pb.ThinkingBudget) -> ThinkingBudget:
    markers = {name: tuple(getattr(message, name)) for name in ("open", "close", "resume", "answer")}
    return ThinkingBudget(tokens=message.tokens, begun=message.begun, **markers)


def _decode_bad_words(words: Sequence[pb.BadWord]) -> tuple[tuple[int, ...], ...]:
    limit = limits.MAX_BAD_WORD_TOKENS
    require_at_most(limit, words, "bad_words")
    require(sum(len(word.tokens) for word in words) <= limit, f"bad_words has more than {limit} tokens")
    return tuple(tuple(word.tokens) for word in words)


def decode_opening(message: pb.Opening) -> Opening:
    require_at_most(limits.MAX_SEQUENCE_TOKENS, message.tokens, "the opening", "tokens")
    require_at_most(limits.MAX_STOP_TOKENS, message.stop_token_ids, "stop_token_ids")
    require_at_most(limits.MAX_SEQUENCE_TOKENS, message.prediction, "the prediction", "tokens")
    require_at_most(len(message.tokens), message.images, "the opening", "spans of images")
    return Opening(
        tuple(message.tokens),
        message.prompt_length,
        SamplingParams(**decode_sampling(message.sampling)),
        frozenset(message.stop_token_ids),
        message.max_length,
        _decode_frame(message.frame) if message.HasField("frame") else None,
        optional(message, "prompt_logprobs"),
        message.cache_salt,
        tuple(message.prediction),
        message.tokenizer_fingerprint,
        _decode_budget(message.thinking_budget) if message.HasField("thinking_budget") else None,
        _decode_bad_words(message.bad_words),
        images=tuple(decode_flat(ImageSpan, span) for span in message.images),
    )


def encode_opened(opened: OpenedSequence) -> pb.OpenedSequence:
    return pb.OpenedSequence(sequence=opened.id, opening=encode_opening(opened.opening), metadata=opened.metadata)


def decode_opened(message: pb.OpenedSequence) -> OpenedSequence:
    return OpenedSequence(message.sequence, decode_opening(message.opening), dict(message.metadata))


def split(items: list[int], counts: Sequence[int], groups: int, what: str) -> list[list[int]]:
    """A packed list as its groups."""
    require(len(counts) == groups and sum(counts) == len(items), f"the counts do not fit the {what}")
    return [items[start:end] for start, end in pairwise(accumulate(counts, initial=0))]


@contextmanager
def blaming(sequences: Iterable[int], errors: Errors | None) -> Iterator[None]:
    """An error in the block ends these sequences alone. With no `errors` to put it in, it is raised."""
    try:
        yield
    except DraftwireError as error:
        if errors is None:
            raise
        errors.update(dict.fromkeys(sequences, error))


def encode_errors(errors: Mapping[int, DraftwireError]) -> list[pb.SequenceError]:
    return [
        pb.SequenceError(sequence=sequence, status=error.status, details=status_details(error))
        for sequence, error in errors.items()
    ]


def decode_errors(messages: Iterable[pb.SequenceError]) -> Errors:
    return {message.sequence: error_for_status(message.status, message.details) for message in messages}


def require_content(message: Message) -> None:
    require(message.ListFields(), f"the message holds nothing that protocol {PROTOCOL} has")


def encode_indices(indices: HiddenStateIndices) -> pb.HiddenStateIndices:
    return pb.HiddenStateIndices(
        layers=[tap for tap in indices.taps if tap != FINAL_NORM],
        final_norm=FINAL_NORM in indices.taps,
        rows=pb.HiddenStateRows.ValueType(indices.rows.value),
        sparse_final_norm=indices.sparse_final_norm,
    )


def decode_indices(message: pb.HiddenStateIndices) -> HiddenStateIndices:
    require(0 <= message.rows <= max(Rows), f"hidden-state rows {message.rows} is not a known value")
    require_at_most(limits.MAX_TAPS, message.layers, "the list of hidden-state layers")
    taps = (*message.layers, *[FINAL_NORM] * message.final_norm)
    return HiddenStateIndices(taps, Rows(message.rows), message.sparse_final_norm)


def encode_states(sequence: int, states: HiddenStates) -> pb.HiddenStates:
    dtype = _DTYPES[states.dtype]
    return pb.HiddenStates(sequence=sequence, start=states.start, shape=states.shape, dtype=dtype, data=states.data)


def decode_states(message: pb.HiddenStates) -> HiddenStates:
    """They are yet to be checked, and a fourth dimension is enough to have them refused."""
    return HiddenStates(message.start, tuple(message.shape[:4]), _DTYPE_NAMES.get(message.dtype, ""), message.data)


def encode_logprobs(logprobs: TokenLogprobs) -> pb.TokenLogprobs:
    return pb.TokenLogprobs(
        chosen=pb.Logprob(**vars(logprobs.chosen)), top=[pb.Logprob(**vars(entry)) for entry in logprobs.top]
    )


def decode_logprobs(message: pb.TokenLogprobs) -> TokenLogprobs:
    return TokenLogprobs(decode_flat(Logprob, message.chosen), tuple(decode_flat(Logprob, top) for top in message.top))
