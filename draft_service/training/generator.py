"""The target writes texts, many at once, through the scheduler that serves it."""

from collections.abc import Callable, Iterator, Sequence

import torch

from draft_service.training.text_requests import TextRequest
from draft_service.training.texts import Text
from draftwire.engine.runner import Runner, Segment
from draftwire.engine.sampling.draws import NO_TOKEN
from draftwire.engine.sampling.penalties import Penalties, draws_for
from draftwire.engine.scheduler import DECODE_ROWS, CachedSequence, Scheduler
from draftwire.errors import DraftwireError
from draftwire.sampling import Opening

_PASS_ROWS = 2048  # beside running texts, prompts get an eighth of this


class _PartialText(CachedSequence):
    """A text while it is written. All its slots are reserved at the start, so it never loses its cache."""

    def __init__(self, request: TextRequest, short_context: int) -> None:
        super().__init__()
        self.request = request
        self.slots = sum(len(turn.given) + turn.most for turn in request.turns)
        self.short_rope = self.slots <= short_context  # for the whole text, so that LongRoPE keeps one set of factors
        self.tokens: list[int] = []
        self.cached = 0  # how many of them came from the prefix cache, and so gave no states
        self.states: list[torch.Tensor] = []
        self.finished = False
        self._answer: int | None = None  # where it starts
        self._later_turns = list(request.turns)
        self._start_turn()

    @property
    def wants_token(self) -> bool:
        return len(self.tokens) < self.opening.max_length

    def reusable_prefix(self) -> Sequence[int]:
        return self.request.preamble

    def add(self, token: int) -> None:
        stops = token in self.opening.stop_token_ids
        if not (stops and self._later_turns):
            self.tokens.append(token)
        if self.wants_token and not stops:
            return
        if self._later_turns:
            self._start_turn()
        else:
            self.finished = True

    def text(self) -> Text | None:
        """None unless the answer has a token to guess, which its first is not."""
        if self._answer is None or len(self.tokens) < self._answer + 2 or not self.states:
            return None
        states = torch.cat(self.states)[: len(self.tokens) - 1 - self.cached]
        positions = self.cached + 1 + torch.arange(len(states))
        return Text(states, torch.tensor(self.tokens)[positions], positions >= self._answer)

    def _start_turn(self) -> None:
        turn = self._later_turns.pop(0)
        self.tokens += turn.given
        length = len(self.tokens)
        self.opening = Opening(tuple(self.tokens), length, turn.sampling, turn.stop_ids, length + turn.most)
        self.penalties = Penalties.of(self.opening, self.tokens)
        if not turn.most:
            self._answer = 0
        elif not self._later_turns:
            self._answer = length


class TextGenerator:
    def __init__(self, runner: Runner, taps: tuple[int, ...], dtype: torch.dtype, at_once: int) -> None:
        self.tokens = 0  # run so far
        self._runner = runner
        self._scheduler = Scheduler(runner, at_once, _PASS_ROWS)
        self._taps = taps
        self._dtype = dtype
        self._at_once = at_once

    def generate(
        self, requests: Iterator[tuple[int, TextRequest]], must_stop: Callable[[], bool]
    ) -> Iterator[tuple[int, TextRequest, Text]]:
        """Each numbered request with its text. Once it must stop, it gives the texts as far as they have come."""
        running: dict[int, _PartialText] = {}
        while True:
            stopping = must_stop()
            for number, partial in list(running.items()):
                if stopping or partial.finished:
                    self._scheduler.release(running.pop(number))
                    if text := partial.text():
                        yield number, partial.request, text
            while not stopping and len(running) < self._at_once and (numbered := next(requests, None)):
                number, request = numbered
                running[number] = _PartialText(request, self._runner.capabilities.short_context)
            if not running:
                return
            self._step(list(running.values()))

    def _step(self, texts: Sequence[_PartialText]) -> None:
        granted = self._scheduler.reserve(texts, [text.slots for text in texts])
        segments = self._segments(granted)
        output = self._scheduler.run(list(segments.values()))
        self.tokens += self._scheduler.pass_rows
        for text, segment in segments.items():
            length = self._runner.length(text.number)
            if not text.states:
                text.cached = length - segment.rows
            text.states.append(output.taps[text.number].to("cpu", self._dtype, copy=True))
            text.finished = length == len(text.tokens) and not text.wants_token
        if sampled := [text for text, segment in segments.items() if segment.outputs]:
            draws = draws_for(sampled, range(len(sampled)), [0] * len(sampled), lambda draw: ())
            for text, token in zip(sampled, self._runner.sampler.sample(output.logits, draws).tokens, strict=True):
                if token == NO_TOKEN:
                    raise DraftwireError("the target's logits are not finite")
                text.add(int(token))

    def _segments(self, texts: Sequence[_PartialText]) -> dict[_PartialText, Segment]:
        backlogs = {text: text.tokens[self._runner.length(text.number) :] for text in texts}
        rows = {text: len(backlog) for text, backlog in backlogs.items()}
        if prompts := [text for text in texts if rows[text] > DECODE_ROWS]:
            shares = self._scheduler.share_prefill([rows[text] for text in prompts], len(texts) - len(prompts))
            rows.update(zip(prompts, shares, strict=True))
        segments = {}
        for text, backlog in backlogs.items():
            if rows[text]:
                outputs = int(text.wants_token and rows[text] == len(backlog))
                segments[text] = Segment(text.number, backlog[: rows[text]], outputs=outputs, taps=self._taps)
        return segments
