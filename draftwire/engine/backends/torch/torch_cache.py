"""The torch backend's KV cache, and attention that reads it where it lies.

Every row of a pass attends to the same leading slots of the cache, its *extent*, and a mask hides what is not the
row's own. So no sequence's pages are gathered, and a pass's shapes depend on nothing but its rows and its extent.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from draftwire.engine.backends.torch.device_cache import DeviceCache
from draftwire.engine.backends.torch.torch_indexer import hidden_slots
from draftwire.engine.backends.torch.transfer import upload
from draftwire.engine.models.layers.cache.layout import Layout, Slots, Span
from draftwire.engine.models.layers.cache.plan import PAGE, CachePlan
from draftwire.engine.models.layers.ops import Attention, Indexer, Mask
from draftwire.process.progress import count_step
from draftwire.tree import ROOT


class TorchCache(DeviceCache):
    """Its plan has one table of one group, so a page is a frame."""

    def __init__(self, plan: CachePlan, frames: int, dtype: torch.dtype, device: torch.device) -> None:
        self.slots = frames * PAGE  # one more takes what padding rows write
        super().__init__(plan, self.slots + 1, dtype, device)
        self._cleared = 0
        self._planes = torch.arange(len(self.items), device=device)[:, None]

    def clear_up_to(self, extent: int) -> None:
        """A mask does not hide a NaN. Clearing as late as this leaves the host's memory untouched until it is used."""
        if extent > self._cleared:
            self.items[:, self._cleared : extent].zero_()
            self._cleared = extent

    def copy(self, sources: Slots, destinations: Slots) -> None:
        origins, ends = upload(torch.from_numpy(np.concatenate([sources, destinations])), self.items.device)
        # CUDA splits `index_copy_` into a launch for every 2 GiB that it steps over. With both axes indexed, it is one.
        self.items[self._planes, ends] = self.items.index_select(1, origins)


def slots_in_use(spans: Sequence[Span]) -> int:
    """Up to the end of the highest frame that these sequences hold."""
    return PAGE * (1 + max(max(span.tables[0].frames) for span in spans))


class Placement:
    """Where the rows of a padded pass write, and what they see. It is worked out on the host."""

    def __init__(self, spans: Sequence[Span], rows: int, extent: int) -> None:
        self.spans = spans
        self._shape = rows, extent
        self.slots = [_slots(span) for span in spans]

    def written(self, spare: int) -> NDArray[np.intp]:
        """[rows]: each one's slot, which for padding is `spare`."""
        own = [
            slots[span.first_slot - span.slots :][: span.rows]
            for span, slots in zip(self.spans, self.slots, strict=True)
        ]
        padding = self._shape[0] - sum(span.rows for span in self.spans)
        return np.concatenate([*own, np.full(padding, spare)])

    def visible(self, window: int, mask: Mask) -> NDArray[np.bool_]:
        """[rows, extent]."""
        visible, first = np.zeros(self._shape, bool), 0
        for span, slots in zip(self.spans, self.slots, strict=True):
            visible[first : first + span.rows, slots] = _visible(span, window, mask)[:, -len(slots) :]
            first += span.rows
        visible[first:, 0] = True  # a padding row that saw nothing would divide by zero
        return visible


class PagedContext:
    """For passes of one shape. `place` refills the same tensors, so a recorded graph sees each new layout."""

    def __init__(self, cache: TorchCache, rows: int, extent: int) -> None:
        self.cache = cache
        self._device = cache.items.device
        self._shape = rows, extent
        self.rotations = torch.zeros(rows, cache.plan.spec.ropes.width, device=self._device)
        self._written = torch.zeros(rows, dtype=torch.int64, device=self._device)
        self._masks: dict[tuple[int, Mask], torch.Tensor] = {}
        self._biases: dict[tuple[int, Mask], torch.Tensor] = {}
        self._placement = Placement((), rows, extent)
        self.replayable = True

    def place(self, layout: Layout) -> None:
        self.cache.clear_up_to(self._shape[1])
        self._placement = Placement(layout.spans, *self._shape)
        self._written.copy_(self._upload(self._placement.written(self.cache.slots)))
        self.rotations.copy_(self._upload(layout.rotations(padding=self._shape[0] - len(layout.positions))))
        for kind, mask in self._masks.items():
            mask.copy_(self._mask(*kind))

    def read_spans(self) -> list[Span]:
        """For an operation that does other things in other passes of the same shape, and so cannot be recorded."""
        self.replayable = False
        return list(self._placement.spans)

    def end_pass(self) -> None:
        self._biases.clear()

    def store(self, attention: Attention, vectors: torch.Tensor) -> None:
        # One sequence's overflow must not reach the others, which read its slots with a weight of zero.
        finite = vectors.nan_to_num(0.0, 0.0, 0.0)
        self.cache.entries[attention.cache.name].index_copy_(1, self._written, finite.transpose(0, 1))

    def hide_blocks(self, indexer: Indexer, queries: torch.Tensor) -> torch.Tensor:
        """From [rows, heads, size] to [rows, extent]."""
        (keys,) = self.cache.entries[indexer.cache.name]
        hidden, first = torch.zeros(self._shape, dtype=torch.bool, device=self._device), 0
        for span in self.read_spans():
            rows, slots = slice(first, first + span.rows), self._upload(_slots(span))
            visible = _visible(span, 0, Mask.CAUSAL)
            hidden[rows, slots] = hidden_slots(queries[rows], keys[slots], _positions(span), visible, indexer.shape)
            first = rows.stop
        return hidden

    def attend(self, attention: Attention, queries: torch.Tensor, hidden: torch.Tensor | None = None) -> torch.Tensor:
        count_step()
        if (kind := (attention.window, attention.mask)) not in self._masks:
            self._masks[kind] = self._mask(*kind)
        if kind not in self._biases:  # given a boolean mask, attention would do this again in every layer
            self._biases[kind] = queries.new_full(self._shape, -torch.inf).masked_fill_(self._masks[kind], 0)
        stored = self.cache.entries[attention.cache.name][:, : self._shape[1]]
        keys, values = keys_and_values(attention, stored.transpose(0, 1))
        bias = self._biases[kind] if hidden is None else self._biases[kind].masked_fill(hidden, -torch.inf)
        if attention.cap or attention.sinks is not None:
            return unfused_attention(queries, keys, values, bias, attention)
        return masked_attention(queries, keys, values, bias, attention.scale or None)

    def _mask(self, window: int, mask: Mask) -> torch.Tensor:
        return self._upload(self._placement.visible(window, mask))

    def _upload(self, values: NDArray[np.generic]) -> torch.Tensor:
        return upload(torch.from_numpy(values), self._device)


def keys_and_values(attention: Attention, vectors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """From [slots, vectors, size]. They are the same where the cache has no values."""
    return vectors[:, : attention.cache.heads], vectors[:, -attention.cache.heads :]


def masked_attention(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor, scale: float | None = None
) -> torch.Tensor:
    """Queries are [rows, heads, head_size], keys and values [slots, kv_heads, head_size], the mask [rows, slots]."""
    # Each KV head is a batch entry, whose group of queries shares it by a stride of zero: the fused kernel that takes
    # a mask on CUDA has no grouped-query mode, and the fallback would copy the cache.
    q = queries.unflatten(1, (keys.shape[1], -1)).permute(1, 2, 0, 3)
    k, v = (part.transpose(0, 1)[:, None].expand(-1, q.shape[1], -1, -1) for part in (keys, values))
    return functional.scaled_dot_product_attention(q, k, v, mask, scale=scale).permute(2, 0, 1, 3).flatten(1, 2)


def unfused_attention(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, bias: torch.Tensor, attention: Attention
) -> torch.Tensor:
    """As `masked_attention`, whose kernel has neither a cap nor sinks."""
    grouped = queries.unflatten(1, (keys.shape[1], -1)) * (attention.scale or queries.shape[-1] ** -0.5)
    scores = torch.einsum("rkgd,skd->kgrs", grouped, keys).float()
    if attention.cap:
        scores = attention.cap * torch.tanh(scores / attention.cap)
    scores = scores + bias
    total = scores.logsumexp(dim=-1, keepdim=True)
    if attention.sinks is not None:
        total = total.logaddexp(attention.sinks.view(keys.shape[1], -1, 1, 1))
    return torch.einsum("kgrs,skd->rkgd", (scores - total).exp().to(values.dtype), values).flatten(1, 2)


def _slots(span: Span) -> NDArray[np.intp]:
    """Where the sequence's slots are, from the first that it still has."""
    (table,) = span.tables
    slots = np.array(table.frames, np.intp)[:, None] * PAGE + np.arange(PAGE)
    return slots.ravel()[: span.slots - table.dropped * PAGE]


def _positions(span: Span) -> NDArray[np.intp]:
    """Of all the sequence's slots."""
    positions = np.arange(span.slots)
    for node, parent in enumerate(span.parents):
        positions[span.trunk + node] = span.trunk if parent == ROOT else positions[span.trunk + parent] + 1
    return positions


def _visible(span: Span, window: int, mask: Mask) -> NDArray[np.bool_]:
    """[rows, slots]: what each row sees."""
    slots, positions = np.arange(span.slots), _positions(span)
    own = slice(span.first_slot, span.first_slot + span.rows)
    visible = (slots <= slots[own, None]) | (span.is_image and mask is Mask.IMAGE_FULL)
    if nodes := min(span.rows, len(span.parents)):
        visible[-nodes:, span.trunk :] = True if mask is Mask.BLOCK_FULL else ancestry(span.parents)[-nodes:]
    if window:
        is_in_block = mask in (Mask.BLOCK_CAUSAL, Mask.BLOCK_FULL)
        visible &= positions >= (span.trunk if is_in_block else positions[own, None] + 1) - window
    return visible


def ancestry(parents: Sequence[int]) -> NDArray[np.bool_]:
    """[nodes, nodes]: for each node of a tree, itself and its ancestors."""
    ancestors = np.eye(len(parents), dtype=bool)
    for node, parent in enumerate(parents):
        if parent != ROOT:
            ancestors[node] |= ancestors[parent]
    return ancestors
