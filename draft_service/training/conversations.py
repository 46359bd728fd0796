"""Text requests from the user's own conversations. The target only reads them, but for the few that are held out."""

import random
import re
from collections.abc import Collection, Iterator, Sequence

import xxhash

from draft_service.training.chat_format import ChatFormat
from draft_service.training.conversation_file import Conversation
from draft_service.training.text_requests import HELD_OUT_EVERY, TextRequest, Turn, count_held_out
from draftwire.errors import ConfigError
from draftwire.info import TokenizerBundle
from draftwire.sampling import SamplingParams

_GREEDY = SamplingParams(temperature=0)


class Conversations:
    """All are rendered at once, so that a bad one is refused before any work. They are tokenized as needed."""

    def __init__(self, bundle: TokenizerBundle, conversations: Sequence[Conversation], longest: int, seed: int) -> None:
        self._format = ChatFormat(bundle)
        self._eos = frozenset(bundle.eos_token_ids)
        self._longest = longest
        by_text = {self._render(each, len(each.messages)): each for each in conversations}
        texts = random.Random(seed).sample(list(by_text), len(by_text))
        if len(texts) < 2:
            raise ConfigError("--conversations needs at least two different ones, because one is held out")
        held_out = count_held_out(len(texts))
        self._questions = [self._question(by_text[text]) for text in texts[:held_out]]
        self._texts = texts[held_out:]

    def numbered(self, done: Collection[int]) -> Iterator[tuple[int, TextRequest]]:
        return (each for each in enumerate(self._requests()) if each[0] not in done)

    def _requests(self) -> Iterator[TextRequest]:
        """One that is held out comes first, and then after every eighth, so that a short run has both kinds."""
        questions = map(self._held_out, self._questions)
        for index, piece in enumerate(self._pieces()):
            if index % HELD_OUT_EVERY == 0 and (request := next(questions, None)):
                yield request
            yield TextRequest((Turn(piece, _GREEDY, self._eos, most=0),))
        yield from questions

    def _pieces(self) -> Iterator[tuple[int, ...]]:
        """Each starts with its conversation's first token, which attention relies on. A shared preamble comes once."""
        seen = set()
        for tokens in map(self._format.encode, self._texts):
            for start in range(1, len(tokens), self._longest - 1):
                piece = (tokens[0], *tokens[start : start + self._longest - 1])
                digest = xxhash.xxh3_64_intdigest(repr(piece).encode())
                if digest not in seen:
                    seen.add(digest)
                    yield piece

    def _held_out(self, question: str) -> TextRequest:
        """The target answers it, because its own greedy tokens are what a guess has to match."""
        tokens, room = self._format.encode(question) or self._format.encode("\n"), self._longest // 2
        return TextRequest((Turn(tokens[:1] + tokens[1:][1 - room :], _GREEDY, self._eos, room),), held_out=True)

    def _question(self, conversation: Conversation) -> str:
        """What comes before its last answer."""
        answers = [index for index, message in enumerate(conversation.messages) if message["role"] == "assistant"]
        return self._render(conversation, max(answers, default=0) or len(conversation.messages), to_answer=True)

    def _render(self, conversation: Conversation, count: int, *, to_answer: bool = False) -> str:
        try:
            text = self._format.render(conversation.messages[:count], conversation.tools, to_answer=to_answer)
        except (ConfigError, RecursionError) as error:
            raise ConfigError(f"{conversation.where}: {error}") from None
        if re.search("[\ud800-\udfff]", text):
            raise ConfigError(f"{conversation.where}: it has a lone surrogate, which is not Unicode")
        return text
