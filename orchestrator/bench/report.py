"""A sweep as a table, and as a chart."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from draftwire.process.escaping import one_line
from orchestrator.bench.figures import Level

_HEADINGS = (
    "requests",
    "decode\ntok/s",
    "prefill\ntok/s",
    "tokens\na chunk",
    "first token ms\np50/p90/p99",
    "ms a token\np50/p90/p99",
)


def print_level(level: Level) -> None:
    title = f"{level.concurrency} at once: {level.total_tok_s:.1f} tokens a second in all, prefill included"
    columns = (Column(heading, justify="right") for heading in _HEADINGS)
    table = Table("category", *columns, title=title, title_justify="left", box=None, pad_edge=False)
    for name, figures in [*level.categories.items(), ("all", level.overall)]:
        rates = f"{figures.decode_tok_s:.1f}", f"{figures.prefill_tok_s:.1f}", f"{figures.tokens_per_chunk:.2f}"
        spreads = (
            "/".join(f"{ms:.0f}" for ms in each.values()) for each in (figures.first_token_ms, figures.ms_per_token)
        )
        table.add_row(Text(one_line(name)), str(figures.requests), *rates, *spreads)
    Console(width=None if Console().is_terminal else 120).print(table, "")


def draw_chart(levels: Sequence[Level], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11 if len(levels) > 1 else 7, 4), layout="constrained")
    by_category = figure.add_subplot(1, min(len(levels), 2), 1)
    names, height = list(levels[0].categories), 0.8 / len(levels)
    for index, level in enumerate(levels):
        places = [row - 0.4 + height * (index + 0.5) for row in range(len(names))]
        speeds = [level.categories[name].decode_tok_s for name in names]
        by_category.barh(places, speeds, height, label=f"{level.concurrency} at once")
    by_category.set_yticks(range(len(names)), list(map(one_line, names)), parse_math=False)
    by_category.invert_yaxis()
    by_category.set_xlabel("decode tokens a second, for each stream")
    by_category.legend()
    if len(levels) > 1:
        total = figure.add_subplot(1, 2, 2)
        total.plot([str(level.concurrency) for level in levels], [level.total_tok_s for level in levels], marker="o")
        total.set(xlabel="streams at once", ylabel="tokens a second in all", ylim=(0, None))
    figure.savefig(path)
