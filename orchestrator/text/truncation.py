"""Shortening a chat by whole turns. A turn is a user's message, with the replies, calls and results that follow it."""

from bisect import bisect_left
from collections.abc import Callable, Sized
from dataclasses import replace
from functools import cache
from typing import TypeVar

from draftwire.errors import ContextLengthError
from draftwire.generation import Chat

Tokens = TypeVar("Tokens", bound=Sized)

_INSTRUCTIONS = ("system", "developer")


def newest_turns(chat: Chat, most: int, encode: Callable[[Chat], Tokens]) -> Tokens | None:
    """The tokens of the system messages and of as many turns as fit in `most`. None if the last turn does not."""
    users = [index for index, message in enumerate(chat.messages) if message.get("role") == "user"]
    starts = sorted({0, *users}, reverse=True)

    @cache
    def tokens_of(turns: int) -> Tokens | None:
        start = starts[turns - 1]
        instructions = [message for message in chat.messages[:start] if message.get("role") in _INSTRUCTIONS]
        try:
            tokens = encode(replace(chat, messages=[*instructions, *chat.messages[start:]]))
        except ContextLengthError:
            return None
        return tokens if len(tokens) <= most else None

    # Doubling and then bisecting never renders more than twice as many turns as are kept.
    enough = 1
    while enough < len(starts) and tokens_of(enough) is not None:
        enough = min(2 * enough, len(starts))
    if tokens_of(enough) is not None:
        return tokens_of(enough)
    too_many = bisect_left(range(enough), True, lo=enough // 2 + 1, key=lambda turns: tokens_of(turns) is None)
    return tokens_of(too_many - 1) if too_many > 1 else None
