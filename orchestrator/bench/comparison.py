"""The same prompts with drafting and without, in turns, so that whatever else slows the server slows both."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, zip_longest
from statistics import median

from draftwire.process.prompt_file import FilePrompt
from orchestrator.bench.figures import Figures, ratio
from orchestrator.bench.options import BenchOptions
from orchestrator.bench.sending import enough_for, progress_bar, send_all
from orchestrator.bench.timing import Sample, Timer

_PROMPTS_FOR_A_STREAM = 4  # in one turn, so that all the streams are busy for most of it


@dataclass(frozen=True)
class Pair:
    number: int  # of the prompt, from 1
    repeat: int
    turn: int
    plain: Sample
    drafted: Sample

    @property
    def same(self) -> bool:
        return self.plain.token_ids == self.drafted.token_ids


@dataclass(frozen=True)
class Contrast:
    plain: Figures
    drafted: Figures
    speedup: float  # in decoding: the median of the next
    speedups: list[float]  # one for each repeat
    draft_tokens: int
    acceptance: float  # the share of those
    same: int  # requests whose tokens were the same both ways

    @classmethod
    def of(cls, pairs: Sequence[Pair]) -> "Contrast":
        plain, drafted = [pair.plain for pair in pairs], [pair.drafted for pair in pairs]
        repeats = sorted({pair.repeat for pair in pairs})
        speedups = [_speedup([pair for pair in pairs if pair.repeat == repeat]) for repeat in repeats]
        proposed = sum(each.draft_tokens for each in drafted)
        return cls(
            Figures.of(plain),
            Figures.of(drafted),
            round(median(speedups), 2),
            speedups,
            proposed,
            ratio(sum(each.accepted_tokens for each in drafted), proposed),
            sum(pair.same for pair in pairs),
        )


@dataclass(frozen=True)
class Difference:
    prompt: int  # from 1
    token: int  # the first that differs, from 1


@dataclass(frozen=True)
class Comparison:
    """One concurrency of a sweep."""

    concurrency: int
    plain_total_tok_s: float  # of all streams together, prefill included
    drafted_total_tok_s: float
    total_speedup: float
    overall: Contrast
    categories: dict[str, Contrast]
    differences: list[Difference]

    @classmethod
    def of(cls, concurrency: int, pairs: Sequence[Pair]) -> "Comparison":
        names = dict.fromkeys(pair.plain.category for pair in pairs)
        categories = {name: Contrast.of([pair for pair in pairs if pair.plain.category == name]) for name in names}
        turns: dict[int, list[Pair]] = {}
        for pair in pairs:
            turns.setdefault(pair.turn, []).append(pair)
        plain = _total_speed([[pair.plain for pair in turn] for turn in turns.values()])
        drafted = _total_speed([[pair.drafted for pair in turn] for turn in turns.values()])
        differences = [_difference(pair) for pair in pairs if not pair.same]
        return cls(concurrency, plain, drafted, ratio(drafted, plain), Contrast.of(pairs), categories, differences)


def run_pairs(timer: Timer, options: BenchOptions, prompts: Sequence[FilePrompt], concurrency: int) -> list[Pair]:
    """The pairs of the prompts that the server did not refuse."""
    sent, pairs, turns = enough_for(concurrency, prompts), [], count()
    with progress_bar(f"{concurrency} at once", 2 * options.repeats * len(sent)) as advance:
        for repeat in range(options.repeats):
            for place, indices in enumerate(_turns(len(sent), concurrency)):
                samples, turn = {}, next(turns)
                for drafting in (True, False) if (place + repeat) % 2 else (False, True):
                    send = partial(_send, timer, options, drafting)
                    samples[drafting] = send_all(send, [sent[index] for index in indices], concurrency, advance)
                for index, plain, drafted in zip(indices, samples[False], samples[True], strict=True):
                    pairs.append(Pair(index % len(prompts) + 1, repeat, turn, plain, drafted))
    return [pair for pair in pairs if pair.plain.chunks and pair.drafted.chunks]


def _send(timer: Timer, options: BenchOptions, drafting: bool, prompt: FilePrompt) -> Sample:
    # Without a salt of its own, the second of a pair would find its prompt cached, and a drafter its very answer.
    fields = {} if drafting else {"num_speculative_tokens": 0}
    return timer(options, prompt, cache_salt=secrets.token_hex(8), **fields)


def _turns(prompts: int, concurrency: int) -> Iterator[range]:
    turns = prompts if concurrency == 1 else max(prompts // (_PROMPTS_FOR_A_STREAM * concurrency), 1)
    return (range(turn, prompts, turns) for turn in range(turns))


def _speedup(pairs: Sequence[Pair]) -> float:
    plain, drafted = Figures.of([pair.plain for pair in pairs]), Figures.of([pair.drafted for pair in pairs])
    return ratio(drafted.decode_tok_s, plain.decode_tok_s)


def _total_speed(turns: Sequence[Sequence[Sample]]) -> float:
    seconds = sum(max(each.last_at for each in turn) - min(each.started for each in turn) for turn in turns)
    return ratio(sum(each.tokens for turn in turns for each in turn), seconds)


def _difference(pair: Pair) -> Difference:
    both = zip_longest(pair.plain.token_ids, pair.drafted.token_ids)
    return Difference(pair.number, next(place for place, (plain, drafted) in enumerate(both, 1) if plain != drafted))
