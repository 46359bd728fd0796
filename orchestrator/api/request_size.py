"""Only images may make a request large. That is checked on its bytes, since parsing can take fifty times their size."""

import re
from collections.abc import Iterator
from itertools import islice

from draftwire.errors import OverloadedError, TooLargeError
from draftwire.limits import MAX_CHAT_VALUES, MAX_REQUEST_BYTES, MAX_TEXT_BYTES

_TOO_MUCH_TEXT = f"without its images, the request is larger than {MAX_TEXT_BYTES} bytes"
_JSON_IMAGE = re.compile(rb'"data(:[^",]{0,200},|"\s{0,20}:\s{0,20}")')  # a data URL begins, or Anthropic's source
_PROTO_IMAGES = ((2, 1, 7, 2), (2, 1, 7, 3))  # chat.messages.parts.image and .image_url
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type


def require_size(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        raise TooLargeError(f"the body is larger than {MAX_REQUEST_BYTES} bytes")


def require_short_json(data: bytes) -> None:
    require_size(len(data))
    position = images = 0
    while len(data) - images > MAX_TEXT_BYTES:
        found = _JSON_IMAGE.search(data, position, images + MAX_TEXT_BYTES)
        if not found or (position := data.find(b'"', found.end())) < 0:
            raise TooLargeError(_TOO_MUCH_TEXT)
        images += position - found.end()


def require_short_message(data: bytes) -> None:
    """For a `GenerateRequest`. The status is the one that gRPC gives a message that is too large."""
    if len(data) <= MAX_TEXT_BYTES:
        return
    fields = islice(_fields(memoryview(data), ()), MAX_CHAT_VALUES)
    if len(data) - sum(size for path, size in fields if path in _PROTO_IMAGES) > MAX_TEXT_BYTES:
        raise OverloadedError(_TOO_MUCH_TEXT)


def _fields(message: memoryview, parents: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], int]]:
    """The path and the size of each field, down to those on the way to an image."""
    while message:
        tag, message = _varint(message)
        path, wire_type = (*parents, tag >> 3), tag & 7
        size = _FIXED_BYTES.get(wire_type, 0)
        if wire_type in (_VARINT, _DELIMITED):
            number, message = _varint(message)
            size = min(number, len(message)) if wire_type == _DELIMITED else 0
        yield path, size
        if wire_type == _DELIMITED and path == _PROTO_IMAGES[0][:-1][: len(path)]:
            yield from _fields(message[:size], path)
        message = message[size:]


def _varint(message: memoryview) -> tuple[int, memoryview]:
    """The number, and what follows it."""
    number = 0
    for index, byte in enumerate(message[:10]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, message[index + 1 :]
    return 0, message[:0]
