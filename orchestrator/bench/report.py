"""A sweep as a table, and as a chart."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from draftwire.process.escaping import one_line
from orchestrator.bench.comparison import Comparison
from orchestrator.bench.figures import Level

_SPEED_HEADINGS = "requests", "decode\ntok/s", "prefill\ntok/s"
_SPREAD_HEADINGS = "first token ms\np50/p90/p99", "ms a token\np50/p90/p99"
_COMPARISON_HEADINGS = (
    "requests",
    "plain\ntok/s",
    "drafted\ntok/s",
    "speed-up",
    "tokens\na round",
    "accepted",
    "same\ntokens",
)


def print_level(level: Level) -> None:
    title = f"{level.concurrency} at once: {level.total_tok_s:.1f} tokens a second in all, prefill included"
    step = "round" if level.overall.tokens_per_round else "chunk"
    table = _table(title, (*_SPEED_HEADINGS, f"tokens\na {step}", *_SPREAD_HEADINGS))
    for name, figures in [*level.categories.items(), ("all", level.overall)]:
        per_step = figures.tokens_per_round or figures.tokens_per_chunk
        rates = f"{figures.decode_tok_s:.1f}", f"{figures.prefill_tok_s:.1f}", f"{per_step:.2f}"
        spreads = (
            "/".join(f"{ms:.0f}" for ms in each.values()) for each in (figures.first_token_ms, figures.ms_per_token)
        )
        table.add_row(Text(one_line(name)), str(figures.requests), *rates, *spreads)
    _console().print(table, "")


def print_comparison(level: Comparison) -> None:
    table = _table(f"{level.concurrency} at once: each stream's decode speed", _COMPARISON_HEADINGS)
    for name, contrast in [*level.categories.items(), ("all", level.overall)]:
        requests, speedups = contrast.plain.requests, contrast.speedups
        spread = f" ({min(speedups):.2f} to {max(speedups):.2f})" if len(speedups) > 1 else ""
        table.add_row(
            Text(one_line(name)),
            str(requests),
            f"{contrast.plain.decode_tok_s:.1f}",
            f"{contrast.drafted.decode_tok_s:.1f}",
            f"{contrast.speedup:.2f}x{spread}" if contrast.speedup else "too short",
            f"{contrast.drafted.tokens_per_round:.2f}",
            f"{contrast.acceptance:.0%}" if contrast.draft_tokens else "",
            f"{contrast.same} of {requests}",
        )
    _console().print(table)
    print(
        f"All streams, prefill included: {level.plain_total_tok_s:.1f} tokens a second plain, "
        f"{level.drafted_total_tok_s:.1f} drafted, {level.total_speedup:.2f}x."
    )
    if not level.overall.draft_tokens:
        print("No round had a proposal; `draftwire status` says why.")
    for difference in dict.fromkeys(level.differences):
        print(f"Prompt {difference.prompt} differed from token {difference.token} on.")
    print("" if level.differences else "Every request had the same tokens with drafting and without.\n")


def _table(title: str, headings: Sequence[str]) -> Table:
    columns = (Column(heading, justify="right") for heading in headings)
    return Table("category", *columns, title=title, title_justify="left", box=None, pad_edge=False)


def _console() -> Console:
    return Console(width=None if Console().is_terminal else 120)


def draw_chart(levels: Sequence[Level], path: str) -> None:
    bars = {each.concurrency: {name: own.decode_tok_s for name, own in each.categories.items()} for each in levels}
    _draw(bars, "decode tokens a second, for each stream", {"": [level.total_tok_s for level in levels]}, path)


def draw_comparison(levels: Sequence[Comparison], path: str) -> None:
    bars = {each.concurrency: {name: own.speedup for name, own in each.categories.items()} for each in levels}
    plain, drafted = [each.plain_total_tok_s for each in levels], [each.drafted_total_tok_s for each in levels]
    _draw(bars, "decode speed with drafting, over that without", {"plain": plain, "drafted": drafted}, path)


def _draw(bars: dict[int, dict[str, float]], label: str, totals: dict[str, list[float]], path: str) -> None:
    """`bars` are by concurrency and category. Each of `totals` has a value for each concurrency."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11 if len(bars) > 1 else 7, 4), layout="constrained")
    by_category = figure.add_subplot(1, min(len(bars), 2), 1)
    names, height = list(next(iter(bars.values()))), 0.8 / len(bars)
    for index, (concurrency, values) in enumerate(bars.items()):
        places = [row - 0.4 + height * (index + 0.5) for row in range(len(names))]
        by_category.barh(places, [values.get(name, 0) for name in names], height, label=f"{concurrency} at once")
    by_category.set_yticks(range(len(names)), list(map(one_line, names)), parse_math=False)
    by_category.invert_yaxis()
    by_category.set_xlabel(label)
    figure.legend(loc="outside upper left", ncols=len(bars))
    if len(totals) > 1:
        by_category.axvline(1, color="black", linewidth=0.8)  # where drafting begins to pay
    if len(bars) > 1:
        total = figure.add_subplot(1, 2, 2)
        for name, speeds in totals.items():
            total.plot(list(map(str, bars)), speeds, marker="o", label=name)
        total.set(xlabel="streams at once", ylabel="tokens a second in all", ylim=(0, None))
        if len(totals) > 1:
            total.legend()
    figure.savefig(path)
