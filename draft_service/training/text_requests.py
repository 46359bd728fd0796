"""What the target is asked to write: the answer to one of the user's prompts, or a prompt and then its answer."""

import itertools
import logging
import random
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from draft_service.training.chat_format import ChatFormat
from draft_service.training.conversation_file import for_template
from draft_service.training.prompt_starts import PromptStarts
from draftwire.errors import ConfigError
from draftwire.info import TokenizerBundle
from draftwire.process.prompt_file import FilePrompt
from draftwire.sampling import SamplingParams

log = logging.getLogger(__name__)

_MARK = "DraftwireUserTurn"
HELD_OUT_EVERY = 8
_MOST_HELD_OUT = 32
_SHORTEST_PROMPT = 4  # tokens, when it is invented
_TEMPERATURES = (0.0, 0.7, 0.9, 1.0)  # of answers: clients ask for all of these, and varied text teaches more
_MIN_P = 0.02  # keeps a small model from wandering into noise
_PROMPT_MIN_P = 0.001  # looser, for a variety of subjects


@dataclass(frozen=True)
class Turn:
    """Tokens that are given, then up to `most` that the target samples. A stop id is left to the next turn."""

    given: tuple[int, ...]
    sampling: SamplingParams
    stop_ids: frozenset[int]
    most: int


@dataclass(frozen=True)
class TextRequest:
    turns: tuple[Turn, ...]  # the last is the answer, unless it samples nothing: then all of it is learnt
    held_out: bool = False
    preamble: tuple[int, ...] = ()  # what every text starts with, and so may come from the prefix cache


class PromptRequests:
    """A request depends only on its number, so a resumed run goes on with new ones."""

    def __init__(self, bundle: TokenizerBundle, prompts: Sequence[FilePrompt], longest: int, seed: int) -> None:
        self._format = ChatFormat(bundle)
        self._eos = frozenset(bundle.eos_token_ids)
        self._seed = seed
        self._prompts = random.Random(seed).sample(prompts, len(prompts))
        self._held_out = count_held_out(len(prompts)) or _MOST_HELD_OUT
        before, _, after = self._render(FilePrompt("", _MARK)).partition(_MARK)
        self._before, self._after = self._format.encode(before), self._format.encode(after, start=False)
        self._answer_room = longest // 2
        self._prompt_room = longest - self._answer_room - len(self._before) - len(self._after)
        if self._prompt_room < 1:
            least = 2 * (len(self._before) + len(self._after) + 1)
            raise ConfigError(f"the chat template leaves no room for a prompt: --max-model-len must be {least} or more")
        self._told_of_cut = False

    def numbered(self, done: Collection[int]) -> Iterator[tuple[int, TextRequest]]:
        return ((number, self[number]) for number in itertools.count(max(done, default=-1) + 1))

    def __getitem__(self, number: int) -> TextRequest:
        group, place = divmod(number, HELD_OUT_EVERY)
        held_out = place == 0 and group < self._held_out
        index = number - min(group + 1, self._held_out)  # among the texts for training
        seed = (self._seed << 32) + number
        # Held-out answers are greedy, so their tokens are what a guess has to match.
        temperature = 0.0 if held_out else _TEMPERATURES[index % len(_TEMPERATURES)]
        turns = []
        if not self._prompts:
            given = self._after
            # Without a BOS, a text starts where another has ended.
            opening = self._before or tuple(sorted(self._eos))[:1] or self._format.encode("\n")[:1]
            opening += self._format.encode(self._starts.choose(seed), start=False)[: self._prompt_room // 2]
            room = self._prompt_room + len(self._before) - len(opening)
            # Where nothing marks the end of a prompt, it is a few tokens for the answer to continue.
            most = room if given else min(room, _SHORTEST_PROMPT)
            inventing = SamplingParams(min_p=_PROMPT_MIN_P, seed=seed, min_tokens=_SHORTEST_PROMPT)
            turns.append(Turn(opening, inventing, self._eos | frozenset(given[:1]), most))
        elif held_out:
            given = self._prompt(self._prompts[group])
        else:
            lap, index = divmod(index, len(self._prompts) - self._held_out)
            given = self._prompt(self._prompts[self._held_out + index])
            temperature = _TEMPERATURES[-1] if lap else temperature  # a second greedy answer would be the same
        answering = SamplingParams(temperature, min_p=_MIN_P, seed=seed)
        return TextRequest(
            (*turns, Turn(given, answering, self._eos, self._answer_room)),
            held_out,
            self._preamble(turns[0].given if turns else given),
        )

    def _preamble(self, tokens: tuple[int, ...]) -> tuple[int, ...]:
        return self._before if tokens[: len(self._before)] == self._before and tokens != self._before else ()

    @cached_property
    def _starts(self) -> PromptStarts:
        return PromptStarts(self._format.tokenizer)

    def _prompt(self, prompt: FilePrompt) -> tuple[int, ...]:
        tokens, room = self._format.encode(self._render(prompt)), len(self._before) + self._prompt_room
        if len(tokens) <= room + len(self._after):
            return tokens
        if not self._told_of_cut:
            log.warning("prompts are cut to %d tokens; a larger --max-model-len keeps more", self._prompt_room)
            self._told_of_cut = True
        if prompt.chat:  # its question is at its end
            return tokens[:1] + tokens[1 - room - len(self._after) :]
        return tokens[:room] + self._after

    def _render(self, prompt: FilePrompt) -> str:
        messages = [for_template(message, "--prompts") for message in prompt.fields["messages"]]
        return self._format.render(messages, prompt.fields.get("tools"))


def count_held_out(texts: int) -> int:
    return min(_MOST_HELD_OUT, -(-texts // HELD_OUT_EVERY))
