"""What the target is asked to write: the answer to one of the user's prompts, or a prompt and then its answer."""

import logging
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from draftwire.errors import ConfigError, first_line
from draftwire.info import TokenizerBundle
from draftwire.sampling import SamplingParams

log = logging.getLogger(__name__)

_MARK = "DraftwireUserTurn"
_HELD_OUT_EVERY = 8
_MOST_HELD_OUT = 32
_UNAIDED_EVERY = 5  # of the invented prompts; the others are given their first word
_SHORTEST_PROMPT = 4  # tokens, when it is invented
_TEMPERATURES = (0.0, 0.6, 0.9)  # of answers: clients ask for all of these
_MIN_P = 0.02  # keeps a small model from wandering into noise
_PROMPT_MIN_P = 0.001  # looser, for a variety of subjects
_WORD = re.compile(r" [^\W\d_]{4,}")  # a token that is a whole word, or starts one


@dataclass(frozen=True)
class Turn:
    """Tokens that are given, then up to `most` that the target samples. A stop id is left to the next turn."""

    given: tuple[int, ...]
    sampling: SamplingParams
    stop_ids: frozenset[int]
    most: int


@dataclass(frozen=True)
class Brief:
    turns: tuple[Turn, ...]  # the last is the answer
    held_out: bool = False
    preamble: tuple[int, ...] = ()  # what every text starts with, and so may come from the prefix cache

    def cacheable(self) -> tuple[int, ...]:
        return self.preamble


class Briefs:
    """A brief depends only on its number, so a resumed run goes on with new ones."""

    def __init__(self, bundle: TokenizerBundle, prompts: Sequence[str], longest: int, seed: int) -> None:
        self._tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer.from_str(bundle.tokenizer_json), **bundle.special_tokens
        )
        self._template = bundle.chat_templates.get("default")
        self._eos = frozenset(bundle.eos_token_ids)
        self._seed = seed
        self._prompts = random.Random(seed).sample(prompts, len(prompts))
        self._held_out = min(_MOST_HELD_OUT, -(-len(prompts) // _HELD_OUT_EVERY) or _MOST_HELD_OUT)
        before, _, after = self._render(_MARK).partition(_MARK)
        self._before, self._after = self._encode(before), self._encode(after, start=False)
        self._answer_room = longest // 2
        self._prompt_room = longest - self._answer_room - len(self._before) - len(self._after)
        if self._prompt_room < 1:
            least = 2 * (len(self._before) + len(self._after) + 1)
            raise ConfigError(f"the chat template leaves no room for a prompt: --max-model-len must be {least} or more")
        self._told_of_cut = False

    def __getitem__(self, number: int) -> Brief:
        group, place = divmod(number, _HELD_OUT_EVERY)
        held_out = place == 0 and group < self._held_out
        index = number - min(group + 1, self._held_out)  # among the texts for training
        seed = (self._seed << 32) + number
        # Held-out answers are greedy, so their tokens are what a guess has to match.
        temperature = 0.0 if held_out else _TEMPERATURES[index % len(_TEMPERATURES)]
        turns = []
        if not self._prompts:
            given = self._after
            # Without a BOS, a text starts where another has ended.
            opening = self._before or tuple(sorted(self._eos))[:1] or self._encode("\n")[:1]
            opening += self._first_word(seed)[: self._prompt_room // 2] if number % _UNAIDED_EVERY else ()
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
        return Brief(
            (*turns, Turn(given, answering, self._eos, self._answer_room)),
            held_out,
            self._preamble(turns[0].given if turns else given),
        )

    def _preamble(self, tokens: tuple[int, ...]) -> tuple[int, ...]:
        return self._before if tokens[: len(self._before)] == self._before and tokens != self._before else ()

    def _first_word(self, seed: int) -> tuple[int, ...]:
        """Left to itself, a model asks about the same few subjects, and a head learns only those."""
        return self._encode(random.Random(seed).choice(self._words), start=False) if self._words else ()

    @cached_property
    def _words(self) -> list[str]:
        tokenizer = self._tokenizer.backend_tokenizer
        texts = tokenizer.decode_batch([[token, token] for token in range(tokenizer.get_vocab_size())])
        # Some decoders drop the space that starts a text, which the second copy keeps.
        words = (text[len(text) // 2 :] for text in texts)
        return [word.strip().capitalize() for word in words if _WORD.fullmatch(word)]

    def _prompt(self, text: str) -> tuple[int, ...]:
        tokens, room = self._encode(self._render(text)), len(self._before) + self._prompt_room
        as_text = self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        if self._template and as_text != self._tokenizer.encode(text, add_special_tokens=False):
            tokens = (*self._before, *as_text, *self._after)  # as in serving, a special token's spelling stays text
        if len(tokens) <= room + len(self._after):
            return tokens
        if not self._told_of_cut:
            log.warning("prompts are cut to %d tokens; a larger --max-model-len keeps more", self._prompt_room)
            self._told_of_cut = True
        return tokens[:room] + self._after

    def _render(self, text: str) -> str:
        if not self._template:
            return text
        try:
            rendered = self._tokenizer.apply_chat_template(
                [{"role": "user", "content": text}],
                chat_template=self._template,
                add_generation_prompt=True,
                tokenize=False,
            )
        except Exception as error:  # a template is a program
            raise ConfigError(f"the target's chat template refused a user's turn: {first_line(error)}") from None
        return str(rendered)

    def _encode(self, text: str, start: bool = True) -> tuple[int, ...]:
        """A template writes its own BOS."""
        return tuple(self._tokenizer.encode(text, add_special_tokens=start and not self._template))
