"""Starting the three programs for a benchmark."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from draftwire.client import Client
from draftwire.process.options import CapacityOptions
from draftwire.process.reporting import Reporter
from orchestrator.cli.connection import private_stack
from orchestrator.cli.options import StackOptions
from orchestrator.cli.stack import Stack

T = TypeVar("T")

UNCACHED = StackOptions(capacity=CapacityOptions(enable_prefix_caching=False))


@contextmanager
def running(options: StackOptions = UNCACHED, **changes: str) -> Iterator[tuple[Client, Stack]]:
    with private_stack(replace(options, **changes), Reporter()) as stack, Client(stack.address) as client:  # type: ignore[arg-type]
        client.complete("Hello", max_tokens=4)
        yield client, stack


def take_turns(names: Sequence[str], turns: int, work: Callable[[str, int], T]) -> dict[str, list[T]]:
    """Each name's result in each turn. The order is reversed every time, so that a steady drift favours none."""
    results: dict[str, list[T]] = {name: [] for name in names}
    for turn in range(turns):
        say(f"Turn {turn + 1} of {turns}")
        for name in names[:: -1 if turn % 2 else 1]:
            results[name].append(work(name, turn))
    return results


def pieces_of(items: Sequence[T], count: int, size: int, unit: str) -> list[list[T]]:
    if count * size > len(items):
        raise SystemExit(f"the sizes ask for {count} times {size} {unit}, and there are only {len(items)}")
    return [list(items[index * size : (index + 1) * size]) for index in range(count)]


def memory_mb(pid: int, field: str = "VmRSS") -> float:
    """Linux only. `VmHWM` is the peak."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """In Markdown."""
    first, *others = (f"| {' | '.join(cells)} |" for cells in (headings, *rows))
    return "\n".join([first, "|---" * len(headings) + "|", *others])
