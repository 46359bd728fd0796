"""The memory that windows save, at published models' shapes: python -m benchmarks.windows

The real runner keeps the books of a 16-bit cache, while a network that computes nothing reads the chats.
"""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import NamedTuple

import torch

from benchmarks.harness import table
from draftwire.engine.backends.cpu.cpu_backend import CpuBackend
from draftwire.engine.backends.cpu.cpu_cache import CpuCache
from draftwire.engine.models.layers.cache.layout import Layout
from draftwire.engine.models.layers.cache.plan import PAGE, CachePlan
from draftwire.engine.models.layers.cache.spec import CacheSpec, Paged
from draftwire.engine.runner import Segment
from draftwire.engine.runners.paged import PagedRunner
from draftwire.process.options import PREFILL_ROWS

CACHE_BYTES = 16 << 30
LONG_CHAT, USUAL_CHAT = 32768, 8192


class Model(NamedTuple):
    layers: int
    kv_heads: int
    head_size: int
    window: int
    period: int  # the last of each so many layers has no window


MODELS = {
    "Gemma 3 4B": Model(34, 4, 256, window=1024, period=6),
    "Gemma 3 27B": Model(62, 16, 128, window=1024, period=6),
    "gpt-oss-20b": Model(24, 8, 64, window=128, period=2),
}


class _NoMemory(CpuBackend):
    def cache(self, plan: CachePlan, frames: int) -> CpuCache:
        return super().cache(plan, 1)


class _NoArithmetic:
    def __init__(self, model: Model) -> None:
        self.cache = CacheSpec()
        for layer in range(1, model.layers + 1):
            window = model.window if layer % model.period else 0
            self.cache.add(Paged(str(layer), model.kv_heads, model.head_size, window))

    def forward(
        self, tokens: Sequence[int], features: torch.Tensor | None, layout: Layout, taps: tuple[int, ...]
    ) -> tuple[torch.Tensor, Mapping[int, torch.Tensor]]:
        return torch.empty(len(tokens), 0), {}

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        return states


def read_chat(runner: PagedRunner, sequence: int, tokens: int) -> bool:
    """Whether there was room for it. It is left as it is while decoding."""
    runner.open(sequence)
    for start in range(0, tokens, PREFILL_ROWS):
        if not runner.can_reserve(sequence, tokens):
            return False
        runner.reserve(sequence, tokens)
        runner.run([Segment(sequence, [0] * min(PREFILL_ROWS, tokens - start))])
    runner.reserve(sequence, tokens)
    return True


def measure(model: Model) -> tuple[float, int]:
    """The MiB that a long chat holds, and how many usual ones fit."""
    backend, network = _NoMemory(torch.bfloat16), _NoArithmetic(model)
    slot_bytes = backend.plan(network.cache).pages.slot_bytes
    runner = PagedRunner(network, backend, CACHE_BYTES // slot_bytes // PAGE * PAGE, prefix_reuse=False)
    read_chat(runner, -1, LONG_CHAT)
    held = (runner.total_slots - runner.free_slots) * slot_bytes
    runner.release(-1)
    return held / 2**20, next(chat for chat in count() if not read_chat(runner, chat, USUAL_CHAT))


def main() -> None:
    rows = []
    for name, model in MODELS.items():
        (whole, few), (held, many) = measure(model._replace(window=0)), measure(model)
        rows.append([name, f"{held:,.0f} ({whole:,.0f})", f"{held / whole:.0%}", f"{many} ({few})"])
    long, usual = f"MiB for {LONG_CHAT:,} tokens", f"Chats of {USUAL_CHAT:,} tokens in {CACHE_BYTES >> 30} GiB"
    print(table(["With windows (and with every token kept)", long, "Share", usual], rows))


if __name__ == "__main__":
    main()
