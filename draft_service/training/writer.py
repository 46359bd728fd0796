"""The target writes texts, many at once, through the scheduler that serves it."""

import functools
from collections.abc import Callable, Iterator

import torch

from draft_service.training.briefs import Brief
from draft_service.training.texts import Text
from draftwire.engine.runner import Draw, Output, Runner, Segment
from draftwire.engine.sampling.sampler import Sampler
from draftwire.engine.scheduler import Job, Scheduler, Work, run_whole
from draftwire.errors import DraftwireError
from draftwire.sampling import Opening

_PASS_ROWS = 2048  # beside running texts, prompts get an eighth of this


class Writer:
    def __init__(self, runner: Runner, taps: tuple[int, ...], dtype: torch.dtype, at_once: int) -> None:
        self.tokens = 0  # run so far
        self._runner = runner
        self._taps = taps
        self._dtype = dtype
        self._at_once = at_once

    def write(
        self, briefs: Iterator[tuple[int, Brief]], must_stop: Callable[[], bool]
    ) -> Iterator[tuple[int, Brief, Text]]:
        """Each numbered brief with its text. Once it must stop, it gives the texts as far as they have come."""
        scheduler = Scheduler(self._runner, self._at_once, _PASS_ROWS)
        running: dict[int, tuple[Brief, Work, _PartialText]] = {}
        while True:
            stopping = must_stop()
            for number, (brief, work, partial) in list(running.items()):
                if work.result.done() and (error := work.result.exception()):
                    raise error
                if stopping or work.result.done():
                    scheduler.remove(number)
                    del running[number]
                    if text := partial.text():
                        yield number, brief, text
            while not stopping and len(running) < self._at_once and (numbered := next(briefs, None)):
                number, brief = numbered
                slots = sum(len(turn.given) + turn.most for turn in brief.turns)
                work = Work(number, self._job(number, brief, partial := _PartialText()), slots, brief.cacheable)
                work.length = functools.partial(int, slots)  # fixed, so that LongRoPE keeps one set of factors
                running[number] = brief, work, partial
                scheduler.add(work)
            if not running:
                return
            scheduler.admit()
            scheduler.step()

    def _job(self, sequence: int, brief: Brief, partial: "_PartialText") -> Job[None]:
        def keep(output: Output) -> None:
            assert output.taps is not None
            partial.states.append(output.taps.to("cpu", self._dtype, copy=True))
            self.tokens += output.rows

        tokens, partial.cached = partial.tokens, self._runner.length(sequence)
        for turn in brief.turns:
            tokens += turn.given
            if not turn.most:
                partial.answer = 0
                yield from run_whole(Segment(sequence, tokens[self._runner.length(sequence) :], taps=self._taps), keep)
                return
            is_answer = turn is brief.turns[-1]
            partial.answer = len(tokens) if is_answer else None
            sampler = Sampler(
                Opening(tuple(tokens), len(tokens), turn.sampling, turn.stop_ids, len(tokens) + turn.most)
            )
            shortest = len(tokens) + turn.sampling.min_tokens  # below that, the host must rule out the stop ids
            while not sampler.finished:
                on_device = self._runner.capabilities.sampling and len(sampler.tokens) >= shortest
                draw = Draw(turn.sampling, [len(tokens)]) if on_device else None
                fresh = tokens[self._runner.length(sequence) :]
                output = yield from run_whole(Segment(sequence, fresh, outputs=1, taps=self._taps, draw=draw), keep)
                if (token := output.tokens[0] if output.tokens else sampler.sample(output.logits[0])) < 0:
                    raise DraftwireError("the target's logits are not finite")
                sampler.commit(token)
                if is_answer or token not in turn.stop_ids:
                    tokens.append(token)


class _PartialText:
    """A text while it is written."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.cached = 0  # how many of them came from the prefix cache, and so gave no states
        self.states: list[torch.Tensor] = []
        self.answer: int | None = None  # where it starts

    def text(self) -> Text | None:
        """None unless the answer has a token to guess, which its first is not."""
        if self.answer is None or len(self.tokens) < self.answer + 2 or not self.states:
            return None
        states = torch.cat(self.states)[: len(self.tokens) - 1 - self.cached]
        positions = self.cached + 1 + torch.arange(len(states))
        return Text(states, torch.tensor(self.tokens)[positions], positions >= self.answer)
