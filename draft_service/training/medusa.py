"""Training Medusa: a few residual blocks for each offset, before one shared output matrix."""

from collections.abc import Sequence
from typing import Any

import torch

from draft_service.drafters.base.borrowing import TargetParts
from draft_service.drafters.base.head_parts import HeadParts
from draft_service.drafters.base.spec import HeadSpec
from draft_service.drafters.medusa import Medusa
from draft_service.training.student import Method, Tensors
from draft_service.training.texts import Batch
from draftwire.engine.backends.torch.torch_ops import TorchOps
from draftwire.engine.weights.settings import Settings

_BLOCKS = 3


class MedusaMethod(Method):
    depth = 3
    learning_rate = 4e-3

    @classmethod
    def for_target(cls, target: TargetParts, name: str, vocabulary: int, longest: int) -> Method:
        spec = HeadSpec("medusa", "vLLM", Settings({}, "the head's config"), layers=_BLOCKS, heads=cls.depth)
        spec.trained_for, spec.draft_vocab_size = name, min(vocabulary, target.config.size("vocab_size"))
        target.fit(spec, "the head")
        return cls(target, spec)

    def config(self) -> dict[str, Any]:
        """In vLLM's form, for heads that have biases and share one output matrix."""
        return {
            "architectures": ["MedusaModel"],
            "model_type": "medusa",
            "base_model_name_or_path": self.spec.trained_for,
            "hidden_size": self.spec.width,
            "vocab_size": self.spec.vocab_size,
            "truncated_vocab_size": self.spec.draft_vocab_size,
            "num_heads": self.spec.heads,
            "num_hidden_layers": self.spec.layers,
            "medusa_fc_bias": True,
            "original_lm_head": True,
        }

    def fixed_tensors(self, ids: torch.Tensor) -> Tensors:
        return super().fixed_tensors(ids) | ({"token_map": ids} if len(ids) < self.spec.vocab_size else {})

    def initial_tensors(self, generator: torch.Generator) -> Tensors:
        """Zeros, with which every head starts as the target's own."""
        width = self.spec.width
        return {
            f"blocks.{head}.layers.{block}.{name}": torch.zeros(shape)
            for head in range(self.spec.heads)
            for block in range(self.spec.layers)
            for name, shape in (("weight", (width, width)), ("bias", (width,)))
        }

    def states(self, parts: HeadParts, batch: Batch, depth: int) -> Sequence[torch.Tensor]:
        head = Medusa(parts)
        return head.run(TorchOps(), head.project(batch.states[:, -1]))[:depth]
