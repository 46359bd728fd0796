"""A pass's inputs in one device buffer. It is refilled in place, so that a recorded graph sees each new pass."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch

from draftwire.engine.backends.torch.transfer import Uploaded, aligned, carve
from draftwire.engine.backends.triton.columns import BLOCK_COLUMNS, RECURRENCE_COLUMNS, ROW_COLUMNS
from draftwire.engine.backends.triton.placement import WAVE as WAVE
from draftwire.engine.backends.triton.placement import Placement
from draftwire.engine.backends.triton.triton_cache import TritonCache
from draftwire.engine.models.layers.cache.layout import Layout
from draftwire.engine.models.layers.cache.spec import Paged

BUCKETS = (4, 16, 32, 64, 96, 128, 192, 256, 320, 384, WAVE)  # a longer pass hides the cost of launching it

_ROOM_FOR_A_ROW = 1 << 13  # entries of lists, which are the pages of 131,072 tokens
_BLOCK_SIZES = 4  # that the kernels of one model may ask for
_PADDING = (-1, 0, 0, 0, 0, 0)


class PagedEntry(NamedTuple):
    """How a kernel finds a sequence's vectors: page p is in the frame `lists[PAGES + p * groups + group]`."""

    vectors: torch.Tensor  # [vectors, slots, size], whose slots may be further apart than their size
    rows: torch.Tensor  # [rows, ROW_COLUMNS]
    group: int
    groups: int


class Tables:
    """For passes of up to `rows` rows, and `room` entries of lists."""

    placement: Placement

    def __init__(self, cache: TritonCache, rows: int, room: int, *, for_graphs: bool = False) -> None:
        self.cache = cache
        self.for_graphs = for_graphs
        spec = cache.plan.spec
        self.bucket = rows
        self._row_names = [f"rows {table}" for table in range(len(cache.plan.pages.tables))]
        parts: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {
            "live": (torch.int32, (1,)),  # rows
            "sequences": (torch.int32, (1,)),
            "tokens": (torch.int64, (rows,)),
            "outputs": (torch.int64, (rows,)),
            "rotations": (torch.float32, (rows, spec.ropes.width)),
            "recurrences": (torch.int64, (rows if spec.recurrent else 1, RECURRENCE_COLUMNS.value)),
        }
        parts |= dict.fromkeys(self._row_names, (torch.int32, (rows, ROW_COLUMNS.value)))
        for place in range(_BLOCK_SIZES):
            parts[f"blocks {place}"] = torch.int32, (rows * BLOCK_COLUMNS.value,)
            parts[f"waves {place}"] = torch.int32, (rows // WAVE + 2,)
        self._fixed_bytes = sum(aligned(*part) for part in parts.values())
        parts["lists"] = torch.int32, (room,)  # last, so that only what is in use is uploaded

        size = self._fixed_bytes + aligned(*parts["lists"])
        self._host_buffer = torch.empty(size, dtype=torch.uint8)
        self._buffer = torch.empty(size, dtype=torch.uint8, device=cache.items.device)
        self._host_buffer[: self._fixed_bytes] = 0
        on_host = carve(self._host_buffer, parts.values())
        self._host = {name: part.numpy() for name, part in zip(parts, on_host, strict=True)}
        self._device = device = dict(zip(parts, carve(self._buffer, parts.values()), strict=True))
        self.lists, self.rotations = device["lists"], device["rotations"]
        self.live, self.sequences, self.recurrences = device["live"], device["sequences"], device["recurrences"]
        self._block_sizes: list[int] = []

    def add_numbers(self, name: str, numbers: Sequence[int]) -> Uploaded:
        """The "tokens" or the "outputs", which go up with the next placement."""
        self._host[name][: len(numbers)] = array("q", numbers)  # which reads a list faster than numpy does
        return Uploaded(numbers, self._device[name][: len(numbers)])

    def place(self, placement: Placement) -> None:
        self.placement, host, rows = placement, self._host, len(placement.layout.positions)
        host["live"][0], host["sequences"][0] = rows, len(placement.recurrences)
        for name, own in zip(self._row_names, placement.rows, strict=True):
            host[name][:rows], host[name][rows:] = own, _PADDING
        host["lists"][: len(placement.lists)] = placement.lists
        if rows:
            self.cache.write_rotations(placement.layout, host["rotations"][:rows])
        if placement.recurrences:
            host["recurrences"][: len(placement.recurrences)] = placement.recurrences
        for place, members in enumerate(self._block_sizes):
            blocks, waves = placement.blocks(members)
            host[f"blocks {place}"][: len(blocks)] = blocks
            host[f"waves {place}"][: len(waves)] = waves
        used = self._fixed_bytes + 4 * len(placement.lists)
        source = self._host_buffer[:used]
        if self._buffer.is_cuda:  # a large copy from pageable memory would wait for the pass that is running
            source = source.pin_memory()
        self._buffer[:used].copy_(source, non_blocking=True)

    def paged(self, entry: Paged) -> PagedEntry:
        plan = self.cache.plan.pages
        table, group, _, _ = plan.places[entry.name]
        rows = self._device[self._row_names[table]]
        return PagedEntry(self.cache.entries[entry.name], rows, group, plan.tables[table].groups)

    def blocks(self, members: int) -> tuple[torch.Tensor, torch.Tensor]:
        """As `Placement.blocks`. The first call uploads them, and so must come before a recording."""
        if members not in self._block_sizes:
            self._block_sizes.append(members)
            self.place(self.placement)
        place = self._block_sizes.index(members)
        return self._device[f"blocks {place}"], self._device[f"waves {place}"]


class TablePool:
    """All the graphs of a back end share one `Tables` for each cache and bucket. Any other pass gets its own."""

    _latest: Tables | None = None

    def __init__(self, *, for_graphs: bool) -> None:
        self._buckets = BUCKETS if for_graphs else ()
        self._shared: dict[tuple[TritonCache, int], Tables] = {}

    def upload(self, layout: Layout, tokens: Sequence[int], outputs: Sequence[int]) -> tuple[Uploaded, Uploaded]:
        placement = Placement(layout)
        tables = self._latest = self._tables_for(placement)
        uploaded = tables.add_numbers("tokens", tokens), tables.add_numbers("outputs", outputs)
        tables.place(placement)
        return uploaded

    def holding(self, layout: Layout) -> Tables:
        if not self._latest or self._latest.placement.layout is not layout:
            placement = Placement(layout)
            self._latest = self._tables_for(placement)
            self._latest.place(placement)
        return self._latest

    def _tables_for(self, placement: Placement) -> Tables:
        cache, rows, room = placement.layout.cache, len(placement.layout.positions), len(placement.lists)
        assert isinstance(cache, TritonCache)
        for bucket in () if placement.layout.has_image else self._buckets:
            if rows <= bucket and room <= bucket * _ROOM_FOR_A_ROW:
                if (cache, bucket) not in self._shared:
                    self._shared[cache, bucket] = Tables(cache, bucket, bucket * _ROOM_FOR_A_ROW, for_graphs=True)
                return self._shared[cache, bucket]
        return Tables(cache, rows, room)
