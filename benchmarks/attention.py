"""The CPU's attention alone, at the end of a context of random keys and values."""

from collections.abc import Callable
from functools import partial

import torch

from draftwire.engine.backends.cpu.cpu_backend import CpuBackend
from draftwire.engine.models.layers.cache.layout import Layout, PageTable, Span
from draftwire.engine.models.layers.cache.plan import pages_for
from draftwire.engine.models.layers.cache.spec import CacheSpec, Paged
from draftwire.engine.models.layers.config import DecoderConfig
from draftwire.engine.models.layers.ops import Attention


class FilledCache:
    def __init__(self, config: DecoderConfig, backend: CpuBackend, layers: int, tokens: int) -> None:
        spec = CacheSpec(config.ropes)
        entries = [spec.add(Paged(str(layer), config.kv_heads, config.head_size)) for layer in range(layers)]
        attentions = [Attention(entry, config.heads) for entry in entries]
        plan = backend.plan(spec)
        self.layer_bytes = plan.pages.slot_bytes // layers  # of a token
        self._tokens = tokens
        self._cache = backend.cache(plan, pages_for(tokens))
        self._attend = backend.compile(lambda ops, x: [ops.attend(x, each) for each in attentions][-1:])
        store = backend.compile(lambda ops, x: [ops.store(x, each) for each in attentions][-1:])
        rows = torch.randn(tokens, (config.heads + 2 * config.kv_heads) * config.head_size)
        (self._queries,) = store(rows, layout=self._last(tokens))

    def attention(self, rows: int) -> Callable[[], object]:
        """Of the last rows, in all the layers."""
        return partial(self._attend, self._queries[-rows:], layout=self._last(rows))

    def _last(self, rows: int) -> Layout:
        first, table = self._tokens - rows, PageTable(range(pages_for(self._tokens)))
        return Layout(self._cache, [Span(rows, first, self._tokens, (), [table])], range(first, self._tokens))
