"""What a paged runner runs: a whole decoder, or a draft head."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import torch

from draftwire.engine.models.layers.cache.layout import Layout
from draftwire.engine.models.layers.cache.spec import CacheSpec


class Network(Protocol):
    cache: CacheSpec

    def forward(
        self, tokens: Sequence[int], features: torch.Tensor | None, layout: Layout, taps: tuple[int, ...]
    ) -> tuple[torch.Tensor, Mapping[int, torch.Tensor]]:
        """From [rows] tokens and [rows, width] features: the state that logits come from, and each tap's rows."""

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        """[rows, width] to [rows, vocabulary]."""
