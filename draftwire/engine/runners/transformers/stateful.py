"""The runner for a transformers model whose state cannot be rolled back, such as Mamba. It verifies no proposal."""

from collections.abc import Sequence
from typing import Any

import torch

from draftwire.engine.runner import Capabilities, Output, Segment
from draftwire.engine.runners.transformers.module import TransformersModel, cache_of
from draftwire.engine.runners.unpaged import UnpagedRunner, joined


class StatefulRunner(UnpagedRunner):
    """It calls the model as `generate` does: with the whole prompt, and then with one token at a time."""

    def __init__(self, model: TransformersModel, slots: int, longest: int) -> None:
        able = Capabilities(
            trees=False,
            chunked_prefill=False,
            prefix_reuse=False,
            max_nodes=0,
            sequence_slots=min(slots, longest),
            short_context=model.short_context,
        )
        super().__init__(able, slots)
        self._model = model
        self._caches: dict[int, Any] = {}

    def release(self, sequence: int) -> None:
        super().release(sequence)
        self._caches.pop(sequence, None)

    @torch.no_grad()
    def run(self, batch: Sequence[Segment]) -> Output:
        return joined([self._forward(segment) for segment in batch])

    def _forward(self, segment: Segment) -> Output:
        if segment.branch or segment.outputs > 1:
            raise ValueError("this runner takes no proposal")
        held = self._extend(segment)
        tokens = held.trunk
        cache = self._caches.get(segment.sequence) if segment.rows == 1 else None
        start = 0 if cache is None else len(tokens) - 1
        positions = torch.arange(start, len(tokens), device=self._model.module.device)
        wanted = {"cache_position": positions, "position_ids": positions[None], "logits_to_keep": 1}
        options = {name: value for name, value in wanted.items() if name in self._model.arguments}
        result = self._model(tokens[start:], cache, short_rope=held.short_rope, **options)
        self._caches[segment.sequence] = cache_of(result)
        logits = result.logits[0, result.logits.shape[1] - segment.outputs :]
        return Output(logits, torch.empty(segment.outputs, 0))
