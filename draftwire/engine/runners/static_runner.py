"""The paged runner on the static back end. It has run only on the CPU."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from draftwire.engine.backends.compiled_taps import CompiledTaps, parse_taps
from draftwire.engine.backends.torch.static_backend import StaticBackend
from draftwire.engine.models.decoder import Decoder
from draftwire.engine.models.layers.cache.layout import Layout
from draftwire.engine.models.network import Network
from draftwire.engine.runner import Output, Segment
from draftwire.engine.runners.paged import PagedRunner
from draftwire.hidden_states import FINAL_NORM


class StaticRunner(PagedRunner):
    """After `warm_up`, no traffic compiles anything."""

    def __init__(self, network: Network, backend: StaticBackend, slots: int, **options: Any) -> None:
        taps: tuple[int, ...] = (FINAL_NORM,)
        if isinstance(network, Decoder):
            taps = parse_taps(backend.aux_layers, network.layers)
        self._taps = CompiledTaps(taps)
        super().__init__(_SameTaps(network, taps), backend, slots, **options)

    def run(self, batch: Sequence[Segment]) -> Output:
        return super().run([replace(each, taps=self._taps.granted(each.taps)) for each in batch])


class _SameTaps:
    """A network that always gives the same taps, since each other choice of them would be a program of its own."""

    def __init__(self, network: Network, taps: tuple[int, ...]) -> None:
        self.cache = network.cache
        self._network = network
        self._layers = tuple(tap for tap in taps if tap != FINAL_NORM)

    def forward(
        self, tokens: Sequence[int], features: torch.Tensor | None, layout: Layout, taps: tuple[int, ...]
    ) -> tuple[torch.Tensor, Mapping[int, torch.Tensor]]:
        states, tapped = self._network.forward(tokens, features, layout, self._layers)
        return states, {**tapped, FINAL_NORM: states}

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        return self._network.logits(states)
