"""The tables of the comparison."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from benchmarks.compare import OURS, PASS_ROWS, PLAIN, Result, Turns, decode_speed, prefill_speed, total_speed
from benchmarks.harness import table
from orchestrator.bench.timing import Sample


class Measure(NamedTuple):
    title: str
    turns: Turns
    speed: Callable[[Sequence[Sequence[Sample]]], float]

    def cell(self, name: str) -> str:
        return f"{self.speed(self.turns[name]):.1f}" if name in self.turns else ""

    def best_peer(self) -> str:
        return max(self.turns.keys() - {OURS, PLAIN}, key=lambda name: self.speed(self.turns[name]))

    def against(self, name: str) -> str:
        theirs = self.speed(self.turns[name])
        return f"{self.speed(self.turns[OURS]) / theirs:.2f}" if theirs else ""


def _measures(result: Result) -> Iterator[Measure]:
    if short := result.parts.get("short"):
        yield Measure(f"Decode, {len(short[OURS])} prompts", short, decode_speed)
        yield Measure("Prefill, the same", short, prefill_speed)
    if long := result.parts.get("long"):
        length = statistics.mean(sample.prompt_tokens for [sample] in long[OURS])
        yield Measure(f"Decode after {length:,.0f} tokens", long, decode_speed)
        yield Measure("Prefill of those", long, prefill_speed)
    if streams := result.parts.get("streams"):
        yield Measure(f"{len(streams[OURS][0])} streams, in all", streams, total_speed)


def against_the_best(result: Result) -> str:
    rows = []
    for measure in _measures(result):
        best = measure.best_peer()
        speeds = map(measure.cell, (OURS, PLAIN, best))
        rows.append([measure.title, *speeds, f"**{measure.against(best)}**", measure.against(PLAIN), best])
    headings = "Tokens a second", OURS, PLAIN, "The best peer", "Against it", "Against our plain", "Which it was"
    return "\n\n".join([table(headings, rows), "\n".join(_remarks(result))])


def _remarks(result: Result) -> Iterator[str]:
    if short := result.parts.get("short"):
        best = Measure("", short, decode_speed).best_peer()
        pairs = [(decode_speed([a]), decode_speed([b])) for a, b in zip(short[OURS], short[best], strict=True)]
        if ratios := [ours / theirs for ours, theirs in pairs if ours and theirs]:
            spread = f"{min(ratios):.2f} to {max(ratios):.2f} times the best peer's"
            yield f"- By prompt, decoding is {spread}, with a median of {statistics.median(ratios):.2f}."
    same = [
        drafted.token_ids == plain.token_ids
        for turns in result.parts.values()
        for ours, plains in zip(turns.get(OURS, ()), turns.get(PLAIN, ()), strict=True)
        for drafted, plain in zip(ours, plains, strict=True)
    ]
    if same:
        yield f"- {sum(same)} of our {len(same)} answers have the same tokens with the drafter as without."
    if result.pass_ms:
        ms = dict(zip(PASS_ROWS, result.pass_ms, strict=True))
        sizes, times = ", ".join(map(str, ms)), ", ".join(f"{each:.1f}" for each in ms.values())
        yield f"- Our passes of {sizes} rows take {times} ms: 4 rows cost **{ms[4] / ms[1]:.2f}** times as much as 1."


def by_setup(result: Result) -> str:
    """A cell is empty where the trial ruled the set-up out."""
    trial = result.parts.get("trial", {})
    measures = [Measure("Trial: decode", trial, decode_speed), Measure("Trial: prefill", trial, prefill_speed)]
    measures += _measures(result)
    names = dict.fromkeys([OURS, PLAIN, *(name for turns in result.parts.values() for name in turns)])
    rows = ([name, *(measure.cell(name) for measure in measures)] for name in names)
    return table(["Tokens a second", *(measure.title for measure in measures)], rows)
