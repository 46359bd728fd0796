"""The runner for any backend with a paged KV cache: it keeps the books, and the backend does the arithmetic."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

import torch

from draftwire.engine.backends.torch.device_sampler import DeviceSampler
from draftwire.engine.backends.torch.transfer import Downloads, select_rows, wait_for
from draftwire.engine.models.layers.layout import PAGE, Layout, Span, pages_for
from draftwire.engine.models.layers.ops import Backend
from draftwire.engine.models.layers.rope import LongRope
from draftwire.engine.models.network import Network
from draftwire.engine.runner import Capabilities, Output, Segment
from draftwire.engine.runners.pages import PagePool, page_key
from draftwire.engine.runners.recurrent_states import RecurrentStates
from draftwire.engine.sampling.draws import Draws
from draftwire.sampling import SamplingParams
from draftwire.tree import NO_TREE, TokenTree

_WARM_UP = -1  # its sequence
_WARM_UP_OUTPUTS = 64  # enough for every shape in which an output head is compiled
_WARM_UP_SAMPLING = SamplingParams(top_k=2, logprobs=1)  # which needs every kernel of a sampler


@dataclass
class _Cached:
    """What one sequence has in the cache. Its slots are the trunk's, then the branch's."""

    key: bytes | None  # of the last full page; None once its pages are not to be shared
    keys: list[bytes] = field(default_factory=list)  # of all the full pages that it shares
    pages: list[int] = field(default_factory=list)
    trunk: list[int] = field(default_factory=list)
    branch: TokenTree = NO_TREE
    short_rope: bool = False

    def slot(self, index: int) -> int:
        return self.pages[index // PAGE] * PAGE + index % PAGE


class PagedRunner:
    def __init__(
        self, network: Network, backend: Backend, slots: int, *, prefix_reuse: bool = True, states: int = 64
    ) -> None:
        """`states` is how many recurrent states there is room for, if the network has linear attention."""
        rope = network.cache_shape.rope
        short_context = rope.short_context if isinstance(rope, LongRope) else 0
        self.capabilities = Capabilities(prefix_reuse=prefix_reuse, short_context=short_context)
        self.sampler = backend.sampler
        self._backend = backend
        self._network = network
        self._pool = PagePool(pages_for(slots), pages_for(backend.cacheable_slots or slots))
        self._storage = backend.cache(network.cache_shape, self._pool.total)
        self._page_bytes = PAGE * backend.slot_bytes(network.cache_shape)
        self._sequences: dict[int, _Cached] = {}
        recurrent = network.cache_shape.recurrent
        self._states = RecurrentStates(recurrent, backend.device, states) if recurrent else None

    @property
    def total_slots(self) -> int:
        return self._pool.total * PAGE

    @property
    def free_slots(self) -> int:
        return self._pool.available * PAGE

    def limit_growth(self, ceiling: Callable[[int], int]) -> None:
        """`ceiling` is given the bytes that the cache has filled, and says to how many it may grow for now."""
        self._pool.ceiling = lambda written: ceiling(written * self._page_bytes) // self._page_bytes

    def warm_up(self, features: Callable[[int], torch.Tensor | None] = lambda rows: None) -> None:
        """Prepare what the first passes would, before any sequence is open. `features` gives a head's for some rows."""
        for wanted_rows, slots in self._backend.warm_up_passes(self._network.cache_shape, self.total_slots):
            rows = min(wanted_rows, slots)
            self.open(_WARM_UP)
            self.stop_sharing(_WARM_UP)
            self.reserve(_WARM_UP, slots)
            segment = Segment(_WARM_UP, [0] * rows, outputs=min(rows, _WARM_UP_OUTPUTS), features=features(rows))
            self.sampler.sample(self.run([segment]).logits, Draws([0], [_WARM_UP_SAMPLING], [0]))
            self.release(_WARM_UP)

    def open(self, sequence: int, prefix: Sequence[int] = (), salt: int = 0, short_rope: bool = False) -> None:
        # The two sets of factors give the same tokens other keys and values, so neither finds the other's pages.
        key = page_key(b"%d %d" % (salt, short_rope), ()) if self.capabilities.prefix_reuse else None
        keys = self._pool.published_keys(key, prefix) if key else []
        if self._states:
            keys = keys[: self._states.open(sequence, keys)]
        pages = [page for page in map(self._pool.share, keys) if page is not None]
        trunk = list(prefix[: len(keys) * PAGE])
        self._sequences[sequence] = _Cached(keys[-1] if keys else key, keys, pages, trunk, short_rope=short_rope)

    def length(self, sequence: int) -> int:
        return len(self._sequences[sequence].trunk)

    def can_reserve(self, sequence: int, slots: int) -> bool:
        more = pages_for(slots) - len(self._sequences[sequence].pages)
        if more > self._pool.available or (self._states and not self._states.can_reserve(sequence)):
            return False
        # A sequence that is alone has nothing to wait for, so it may always reach the context that was promised.
        return len(self._sequences) == 1 or self._pool.has_memory_for(more)

    def reserve(self, sequence: int, slots: int) -> None:
        pages = self._sequences[sequence].pages
        pages.extend(self._pool.take() for _ in range(pages_for(slots) - len(pages)))
        if self._states:
            self._states.reserve(sequence)

    def branch(self, sequence: int) -> TokenTree:
        return self._sequences[sequence].branch

    def commit(self, paths: Mapping[int, Sequence[int]]) -> None:
        moves = []
        for sequence, path in paths.items():
            cached = self._sequences[sequence]
            base = len(cached.trunk)
            moves += [(cached.slot(base + node), cached.slot(base + i)) for i, node in enumerate(path) if node != i]
            if self._states:
                self._states.commit(sequence, len(cached.branch), path)
            cached.trunk.extend(cached.branch.tokens[node] for node in path)
            cached.branch = NO_TREE
            self._publish(cached)
        if moves:
            self._storage.copy(*zip(*moves, strict=True))

    def stop_sharing(self, sequence: int) -> None:
        self._sequences[sequence].key = None

    def release(self, sequence: int) -> None:
        self._pool.give_back(self._sequences.pop(sequence).pages)
        if self._states:
            self._states.release(sequence)

    @torch.no_grad()
    def run(self, batch: Sequence[Segment]) -> Output:
        positions: list[int] = []
        layout = Layout(self._storage, [self._place(segment, positions) for segment in batch], positions)
        tokens = [token for segment in batch for token in (*segment.trunk, *segment.branch.tokens)]
        features = [segment.features for segment in batch if segment.features is not None]
        taps = tuple(sorted({tap for segment in batch for tap in segment.taps}))
        states, tapped = self._network.forward(tokens, torch.cat(features) if features else None, layout, taps)

        wanted: list[int] = []
        own_taps = {}
        for segment, end in zip(batch, accumulate(span.rows for span in layout.spans), strict=True):
            cached = self._sequences[segment.sequence]
            self._publish(cached)
            if self._states:
                self._states.publish(segment.sequence, cached.keys)
            wanted += range(end - segment.outputs, end)
            if segment.taps:
                rows = slice(end - segment.rows, end)
                own_taps[segment.sequence] = torch.stack([tapped[tap][rows] for tap in segment.taps], 1)
        if len(wanted) < len(tokens):
            states = select_rows(states, wanted)
        return Output(self._logits(states), states, Downloads(own_taps))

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
        old = cached.branch
        first_slot = len(cached.trunk) + len(old)
        # The kernels trust these, so they are checked here.
        if (segment.trunk and old) or not segment.rows or first_slot + segment.rows > len(cached.pages) * PAGE:
            raise ValueError("a segment must have rows, fit its reservation, and not extend a trunk that has a branch")
        if not all(-1 <= parent < node for node, parent in enumerate(segment.branch.parents, len(old))):
            raise ValueError("a branch node must come after its parent")
        if cached.short_rope and len(cached.trunk) + len(segment.trunk) > self.capabilities.short_context:
            raise ValueError("a sequence with LongRoPE's short factors has outgrown them")
        self._pool.mark_written(cached.pages[first_slot // PAGE : pages_for(first_slot + segment.rows)])
        positions.extend(range(first_slot, first_slot + len(segment.trunk)))
        cached.trunk.extend(segment.trunk)
        cached.branch = TokenTree(old.tokens + segment.branch.tokens, old.parents + segment.branch.parents)
        positions.extend(len(cached.trunk) - 1 + depth for depth in cached.branch.depths[len(old) :])
        span = Span(
            segment.rows,
            first_slot,
            len(cached.trunk),
            cached.branch.parents,
            cached.pages,
            short_rope=cached.short_rope,
        )
        if self._states:
            return replace(span, recurrence=self._states.advance(segment.sequence, span, store=bool(cached.key)))
        return span

    def _publish(self, cached: _Cached) -> None:
        while cached.key and (start := len(cached.keys) * PAGE) + PAGE <= len(cached.trunk):
            cached.key = page_key(cached.key, cached.trunk[start : start + PAGE])
            self._pool.publish(cached.pages[len(cached.keys)], cached.key)
            cached.keys.append(cached.key)
