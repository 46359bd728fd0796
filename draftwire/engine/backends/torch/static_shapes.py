"""The few shapes that a static back end compiles, and the cutting of any pass into them."""

from collections.abc import Iterator
from dataclasses import replace

from draftwire.engine.backends.torch.torch_cache import slots_in_use
from draftwire.engine.models.layers.cache.layout import Layout, Span

ROWS = (8, 32, 256)  # a chain, a tree or a few streams, and a piece of a prompt
_LEAST_EXTENT = 2048
_EXTENT_GROWTH = 4


def rows_for(rows: int) -> int:
    return min(size for size in ROWS if size >= rows)


def extents(slots: int) -> Iterator[int]:
    """How much of a cache of this size attention may read."""
    extent = _LEAST_EXTENT
    while extent < slots:
        yield extent
        extent *= _EXTENT_GROWTH
    yield slots


def extent_for(layout: Layout, slots: int) -> int:
    used = slots_in_use(layout.spans)
    return next(extent for extent in extents(slots) if extent >= used)


def pieces(layout: Layout) -> Iterator[Layout]:
    """Passes that each fit a shape, and that do the same one after the other as `layout` does at once."""
    spans: list[Span] = []
    start = stop = 0
    for span in (part for whole in layout.spans for part in _cut(whole)):
        if stop - start + span.rows > ROWS[-1]:
            yield Layout(layout.cache, spans, layout.positions[start:stop])
            spans, start = [], stop
        spans.append(span)
        stop += span.rows
    yield Layout(layout.cache, spans, layout.positions[start:stop])


def _cut(span: Span) -> list[Span]:
    """From its end, which keeps a branch whole: the rows of a block may all see each other."""
    parts: list[Span] = []
    for end in range(span.first_slot + span.rows, span.first_slot, -ROWS[-1]):
        first, trunk = max(end - ROWS[-1], span.first_slot), min(span.trunk, end)
        part = replace(span, rows=end - first, first_slot=first, trunk=trunk, parents=span.parents[: end - trunk])
        parts.insert(0, part)
    return parts
