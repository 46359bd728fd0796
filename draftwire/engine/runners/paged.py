"""The runner for any backend with a paged cache: it keeps the books, and the backend does the arithmetic."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple, cast

import numpy as np
import torch

from draftwire.engine.backends.torch.device_sampler import DeviceSampler
from draftwire.engine.backends.torch.transfer import Downloads, Uploaded, select_rows, wait_for
from draftwire.engine.models.layers.cache.layout import Layout, Span
from draftwire.engine.models.layers.cache.plan import PAGE, pages_for
from draftwire.engine.models.layers.ops import Backend, UploadsWholePasses
from draftwire.engine.models.network import Network
from draftwire.engine.runner import Capabilities, Output, Segment
from draftwire.engine.runners.page_tables import (
    HeldPages,
    cached_prefixes,
    in_every_group,
    longest_sequence,
    open_tables,
)
from draftwire.engine.runners.pages import PagePool, page_key
from draftwire.engine.runners.recurrent_states import RecurrentStates
from draftwire.engine.sampling.draws import Draws, Picks
from draftwire.hidden_states import FINAL_NORM
from draftwire.images.grid import grid_positions
from draftwire.images.spans import ImageSpan, spans_between
from draftwire.limits import MAX_TREE_NODES
from draftwire.process.options import PREFILL_ROWS
from draftwire.sampling import SamplingParams
from draftwire.tree import NO_TREE, TokenTree, depths_of

_WARM_UP = -1  # its sequence
_WARM_UP_OUTPUTS = 64  # enough for every shape in which an output head is compiled
_WARM_UP_SAMPLING = SamplingParams(top_k=2, logprobs=1)  # which needs every kernel of a sampler

Features = Callable[[int], torch.Tensor | None]  # a draft head's, for so many rows


def no_features(rows: int) -> None:
    return None


def lookahead(prefill_rows: int) -> int:
    """The most slots past its trunk that a sequence fills in one round: a chunk of its prompt, and a drafter's tree."""
    return prefill_rows + 2 * (MAX_TREE_NODES + PAGE)


class LargestPass(NamedTuple):
    """On a device whose memory is shared out at the start."""

    prefill_rows: int
    outputs: int  # rows that need logits

    @property
    def rows(self) -> int:
        return self.prefill_rows + self.outputs


@dataclass(slots=True)
class _Cached:
    """What one sequence has in the cache. Its slots are the trunk's, then the branch's."""

    key: bytes | None  # of the last full page; None once its pages are not to be shared
    keys: list[bytes]  # of all the full pages that it shares
    tables: list[HeldPages]
    trunk: list[int]
    short_rope: bool
    images: Sequence[ImageSpan]
    branch: TokenTree = NO_TREE
    reserved: int = 0  # slots, in whole pages
    started: int = 0  # the same, of the pages that a pass has written to


class PagedRunner:
    def __init__(
        self,
        network: Network,
        backend: Backend,
        slots: int,
        *,
        prefix_reuse: bool = True,
        states: int = 64,
        prefill_rows: int = PREFILL_ROWS,
        largest: LargestPass | None = None,
    ) -> None:
        """There is room for `slots` tokens in every layer, and for `states` recurrent states if any layer has one."""
        plan = backend.plan(network.cache)
        self._plan = plan.pages
        frames = pages_for(slots) * plan.pages.groups
        self._pool = PagePool(frames, pages_for(backend.cacheable_slots) if backend.cacheable_slots else frames)
        self._storage = backend.cache(plan, frames)
        self._states = RecurrentStates(plan.states, backend.device, states) if plan.states.places else None
        self._sequences: dict[int, _Cached] = {}
        self._upload_pass = backend.upload_pass if isinstance(backend, UploadsWholePasses) else None
        self._largest = largest
        self._counts_written = False
        self._backend = backend
        self._network = network
        self.sampler = backend.sampler

        able = Capabilities(
            prefix_reuse=prefix_reuse,
            short_context=network.cache.ropes.short_context,
            prefill_rows=prefill_rows,
            max_outputs=largest.outputs if largest else None,
            runs_ahead=bool(self._upload_pass) and not self._states,  # stored states need their tokens at once
        )
        if any(table.window for table in plan.pages.tables):
            ahead = lookahead(prefill_rows)
            able = replace(able, lookahead=ahead, sequence_slots=longest_sequence(plan.pages, frames, ahead))
        self.capabilities = able

    @property
    def total_slots(self) -> int:
        return self._pool.total * PAGE // self._plan.groups

    @property
    def free_slots(self) -> int:
        return self._pool.available * PAGE // self._plan.groups

    def limit_growth(self, ceiling: Callable[[int], int]) -> None:
        """`ceiling` is given the bytes that the cache has filled, and says to how many it may grow for now."""
        size, self._counts_written = self._plan.frame_bytes, True
        self._pool.ceiling = lambda written: ceiling(written * size) // size

    def warm_up(self, features: Features = no_features, *, largest: bool = True) -> None:
        """Prepare what the first passes would, before any sequence is open."""
        for rows, slots in self._backend.warm_up_passes(self._network.cache, self.total_slots):
            self.try_pass(min(rows, slots), slots, features)
        # Last, so that its memory stays with this process: recording a graph gives all spare memory back.
        if self._largest and largest:
            rows = min(self._largest.rows, self.total_slots)
            self.try_pass(rows, rows, features)

    def try_pass(self, rows: int, slots: int, features: Features) -> None:
        """One that needs all the kernels and all the memory that any pass of so many rows does."""
        self.open(_WARM_UP)
        self.stop_sharing(_WARM_UP)
        self.reserve(_WARM_UP, slots)
        self._slide(self._sequences[_WARM_UP], pages_for(slots), lookahead=slots)
        outputs = min(rows, self.capabilities.max_outputs or _WARM_UP_OUTPUTS)
        logits = self.run([Segment(_WARM_UP, [0] * rows, outputs=outputs, features=features(rows))]).logits
        self.sampler.sample(logits, Draws(range(outputs), [_WARM_UP_SAMPLING] * outputs, range(outputs)))
        self._storage.copy(*np.zeros((2, self._plan.groups, 1), np.int64))
        self.release(_WARM_UP)

    def open(
        self,
        sequence: int,
        prefix: Sequence[int] = (),
        salt: int = 0,
        short_rope: bool = False,
        images: Sequence[ImageSpan] = (),
    ) -> None:
        # The two sets of factors give the same tokens other keys and values, so neither finds the other's pages.
        key = page_key(b"%d %d" % (salt, short_rope), ()) if self.capabilities.prefix_reuse else None
        keys = self._cached_prefix(key, prefix, images) if key else []
        if self._states:
            self._states.open(sequence, keys)
        tables = open_tables(self._pool, self._plan, keys)
        trunk = list(prefix[: len(keys) * PAGE])
        self._sequences[sequence] = _Cached(keys[-1] if keys else key, keys, tables, trunk, short_rope, images)

    def length(self, sequence: int) -> int:
        return len(self._sequences[sequence].trunk)

    def can_reserve(self, sequence: int, slots: int) -> bool:
        more = self._frames_needed(self._sequences[sequence], pages_for(slots), self.capabilities.lookahead)
        if more > self._pool.available or (self._states and not self._states.can_reserve(sequence)):
            return False
        # A sequence that is alone has nothing to wait for, so it may always reach the context that was promised.
        return len(self._sequences) == 1 or self._pool.has_memory_for(more)

    def reserve(self, sequence: int, slots: int) -> None:
        cached, pages = self._sequences[sequence], pages_for(slots)
        cached.reserved = max(cached.reserved, pages * PAGE)
        self._slide(cached, pages, self.capabilities.lookahead)
        if self._states:
            self._states.reserve(sequence)

    def branch(self, sequence: int) -> TokenTree:
        return self._sequences[sequence].branch

    def commit(self, paths: Mapping[int, Sequence[int]]) -> None:
        if self._states:
            self._states.commit({each: (len(self.branch(each)), path) for each, path in paths.items()})
        sources, destinations = [], []
        for sequence, path in paths.items():
            cached = self._sequences[sequence]
            trunk, tokens = cached.trunk, cached.branch.tokens
            base = len(trunk)
            for node in path:
                if base + node != len(trunk):
                    sources.append((cached.tables, base + node))
                    destinations.append((cached.tables, len(trunk)))
                trunk.append(tokens[node])
            cached.branch = NO_TREE
            if len(trunk) // PAGE > base // PAGE:
                self._publish(cached)
        if sources:
            slots = in_every_group(sources + destinations)
            self._storage.copy(slots[:, : len(sources)], slots[:, len(sources) :])

    def stop_sharing(self, sequence: int) -> None:
        self._sequences[sequence].key = None

    def release(self, sequence: int) -> None:
        for table in self._sequences.pop(sequence).tables:
            self._pool.give_back(table.pages)
        if self._states:
            self._states.release(sequence)

    def run(self, batch: Sequence[Segment]) -> Output:
        output = self._start(batch)
        for segment in batch:
            cached = self._sequences[segment.sequence]
            if len(cached.trunk) // PAGE > len(cached.keys):
                self._publish(cached)
            if self._states:
                self._states.publish(segment.sequence, cached.keys)
        return output

    def sample_and_run_ahead(
        self, logits: torch.Tensor, draws: Draws, batch: Sequence[Segment]
    ) -> tuple[Picks, Output]:
        drawing = cast(DeviceSampler, self.sampler).start(logits, draws)
        for segment in batch:
            segment.trunk = (0,)  # until the host has the token
        # A sequence that is given no token fails, so any other may stand in for it.
        output = self._start(batch, drawing.tokens.clamp(min=0))
        picks = drawing.finish()
        for segment, token in zip(batch, np.maximum(picks.tokens, 0).tolist(), strict=True):
            cached = self._sequences[segment.sequence]
            cached.trunk[-1] = token
            if not len(cached.trunk) % PAGE:
                self._publish(cached)
        return picks, output

    @torch.no_grad()
    def _start(self, batch: Sequence[Segment], drawn: torch.Tensor | None = None) -> Output:
        """`drawn` are [rows] tokens that only the device has yet, which take the place of the segments' own."""
        tokens: list[int] = []
        positions: list[int] = []
        all_taps: set[int] = set()
        spans, features = [], []
        outputs = 0
        for segment in batch:
            spans.append(self._place(segment, positions))
            tokens += segment.trunk
            tokens += segment.branch.tokens
            outputs += segment.outputs
            if segment.features is not None:
                features.append(segment.features)
            if segment.taps:
                all_taps.update(segment.taps)
        layout, taps = Layout(self._storage, spans, positions), tuple(sorted(all_taps))
        wanted = _output_rows(batch) if outputs < len(tokens) else []
        if self._upload_pass:
            tokens, wanted = self._upload_pass(layout, tokens, wanted)
        if drawn is not None:
            cast(Uploaded, tokens).on_device.copy_(drawn)
        states, tapped = self._network.forward(tokens, torch.cat(features) if features else None, layout, taps)
        if outputs < len(tokens):
            states = select_rows(states, wanted)
        return Output(self._logits(states), states, _own_taps(batch, taps, tapped))

    def _logits(self, states: torch.Tensor) -> torch.Tensor:
        if not len(states):
            wait_for(states.device)  # the caller times the pass, and no sampler will wait for it
            return states.new_empty(0, 0)
        logits = self._network.logits(states)
        if isinstance(self.sampler, DeviceSampler):
            self.sampler.note_pass(logits)
            return logits
        return logits.float()  # once, where the host's sampler would do it for each level of a tree

    def _place(self, segment: Segment, positions: list[int]) -> Span:
        """Add a segment to its sequence, and its rows' positions to `positions`."""
        cached = self._sequences[segment.sequence]
        trunk, branch, old_nodes = cached.trunk, segment.branch, len(cached.branch.tokens)
        first_slot, rows = len(trunk) + old_nodes, len(segment.trunk) + len(branch.tokens)
        end = first_slot + rows
        if old_nodes:
            branch = TokenTree(cached.branch.tokens + branch.tokens, cached.branch.parents + branch.parents)
        # The kernels trust these, so they are checked here.
        if (old_nodes and segment.trunk) or not rows or end > cached.reserved:
            raise ValueError("a segment must have rows, fit its reservation, and not extend a trunk that has a branch")
        if cached.short_rope and len(trunk) + len(segment.trunk) > self.capabilities.short_context:
            raise ValueError("a sequence with LongRoPE's short factors has outgrown them")
        parents = branch.parents
        depths = depths_of(parents)[old_nodes:] if parents else ()  # it refuses a node that comes before its parent
        if end > cached.started:
            self._start_pages(cached, first_slot, end)

        trunk += segment.trunk
        cached.branch, length = branch, len(trunk)
        positions += range(first_slot, length)
        for depth in depths:
            positions.append(length - 1 + depth)
        span = Span(rows, first_slot, length, parents, cached.tables, None, cached.short_rope, trunk, branch.tokens)
        if segment.sparse_final_norm or FINAL_NORM not in segment.taps:
            span.unread = rows - segment.outputs
        if cached.images:
            span.embeddings, span.is_image = segment.embeddings, segment.is_image
            if cached.images[0].columns:
                span.coordinates = partial(grid_positions, cached.images)
        if self._states:
            span.recurrence = self._states.advance(segment.sequence, span, store=bool(cached.key))
        return span

    def _start_pages(self, cached: _Cached, first_slot: int, end: int) -> None:
        """Before a pass writes to pages for the first time."""
        pages = pages_for(end)
        for table in cached.tables:
            if table.end < pages:  # a scheduler would have renewed the reservation
                ahead = end - len(cached.trunk)
                if self._frames_needed(cached, pages, ahead) > self._pool.available:
                    raise ValueError("a segment reaches past the lookahead, and there is no memory for the rest")
                self._slide(cached, pages, ahead)
            if self._counts_written:
                self._pool.mark_written(table.pages[first_slot // PAGE - table.first : pages - table.first])
        cached.started = pages * PAGE

    def _frames_needed(self, cached: _Cached, pages: int, lookahead: int) -> int:
        frames = 0
        for table in cached.tables:
            frames += table.frames_needed(len(cached.trunk), pages, lookahead)
        return frames

    def _slide(self, cached: _Cached, pages: int, lookahead: int) -> None:
        """Every table gives before any takes, so that a sequence never needs more than it ends up with."""
        if lookahead:
            for table in cached.tables:
                table.drop_behind(len(cached.trunk))
        for table in cached.tables:
            table.extend(pages, lookahead)

    def _cached_prefix(self, first_key: bytes, tokens: Sequence[int], images: Sequence[ImageSpan]) -> list[bytes]:
        """The keys of the most pages at whose end every entry can go on."""
        keys: list[bytes] = []
        count = 0
        for key, is_whole in cached_prefixes(self._pool, self._plan, _page_keys(first_key, tokens, images)):
            keys.append(key)
            if is_whole and (not self._states or self._states.is_stored(key)):
                count = len(keys)
        return keys[:count]

    def _publish(self, cached: _Cached) -> None:
        while cached.key and (start := len(cached.keys) * PAGE) + PAGE <= len(cached.trunk):
            cached.key = _next_key(cached.key, cached.trunk, cached.images, start)
            for table in cached.tables:
                table.publish(len(cached.keys), cached.key)
            cached.keys.append(cached.key)


def _next_key(key: bytes, tokens: Sequence[int], images: Sequence[ImageSpan], start: int) -> bytes:
    """All images have the same placeholders, so a page that has any is also named by the images' digests."""
    if images and (own := spans_between(images, start, start + PAGE)):
        key += repr(own).encode()
    return page_key(key, tokens[start : start + PAGE])


def _page_keys(key: bytes, tokens: Sequence[int], images: Sequence[ImageSpan]) -> Iterator[bytes]:
    for start in range(0, len(tokens) - PAGE + 1, PAGE):
        key = _next_key(key, tokens, images, start)
        yield key


def _output_rows(batch: Sequence[Segment]) -> list[int]:
    ends = accumulate([segment.rows for segment in batch])
    return [row for segment, end in zip(batch, ends, strict=True) for row in range(end - segment.outputs, end)]


def _own_taps(
    batch: Sequence[Segment], taps: tuple[int, ...], tapped: Mapping[int, torch.Tensor]
) -> Mapping[int, torch.Tensor]:
    """Each sequence's hidden states, which leave the device together."""
    if not taps:
        return {}
    rows: list[int] = []
    parts, first = {}, 0
    for segment in batch:
        if segment.taps:
            parts[segment.sequence] = slice(len(rows), len(rows) + segment.rows), list(map(taps.index, segment.taps))
            rows += range(first, first + segment.rows)
        first += segment.rows
    whole = torch.stack([tapped[tap] for tap in taps], 1)
    return Downloads(whole if len(rows) == first else select_rows(whole, rows), parts)
