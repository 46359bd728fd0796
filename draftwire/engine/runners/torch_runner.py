"""The paged runner on a torch device: it samples there, and waits for the device once in a pass."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from draftwire.engine.backends.torch.torch_backend import TorchBackend
from draftwire.engine.backends.torch.transfer import download, upload
from draftwire.engine.models.layers.layout import PAGE, Layout, Span, pages_for
from draftwire.engine.models.network import Network
from draftwire.engine.runner import NO_LOGITS, Output, Segment
from draftwire.engine.runners.paged import PagedRunner
from draftwire.engine.sampling.device_sampler import draw_tokens


class TorchRunner(PagedRunner):
    # Attention reads the cache up to the highest page in use, so finished prompts must not push that up for ever.
    _cacheable_pages = 8192 // PAGE

    def __init__(
        self, network: Network, backend: TorchBackend, slots: int, *, prefix_reuse: bool = True, states: int = 64
    ) -> None:
        super().__init__(network, backend, slots, prefix_reuse=prefix_reuse, states=states)
        self.capabilities = replace(self.capabilities, sampling=True)
        self._backend = backend

    @torch.no_grad()
    def warm_up(self, features: Callable[[int], torch.Tensor | None] = lambda rows: None) -> None:
        """Run every bucket, before any sequence is open. `features` gives a head's for a number of rows."""
        if self._states:
            return  # no pass of such a network can be recorded
        for rows, extent in self._backend.warm_up_shapes(self.total_slots):
            span = Span(rows, 0, rows, (), [extent // PAGE - 1] * pages_for(rows))
            states, _ = self._network.forward(
                [0] * rows, features(rows), Layout(self._storage, [span], range(rows)), ()
            )
            self._network.logits(states)

    def _select(self, states: torch.Tensor, rows: list[int]) -> torch.Tensor:
        return states.index_select(0, upload(torch.tensor(rows, dtype=torch.int64), states.device))

    def _outputs(
        self, segments: Sequence[Segment], states: torch.Tensor, taps: Sequence[torch.Tensor | None]
    ) -> list[Output]:
        counts = [segment.outputs for segment in segments]
        wanted = {("taps", index): own for index, own in enumerate(taps) if own is not None}
        if len(states):
            logits = self._network.logits(states).split(counts)
            draws = {index: segment.draw for index, segment in enumerate(segments) if segment.draw and counts[index]}
            wanted |= {("logits", i): logits[i] for i, count in enumerate(counts) if count and i not in draws}
            if draws:
                tokens = draw_tokens(torch.cat([logits[index] for index in draws]), list(draws.values()))
                wanted |= zip((("tokens", i) for i in draws), tokens.split([counts[i] for i in draws]), strict=True)
        host = dict(zip(wanted, download(list(wanted.values())), strict=True))
        return [
            Output(
                segment.rows,
                host["logits", index].float().numpy() if ("logits", index) in host else NO_LOGITS,
                own,
                host.get(("taps", index)),
                host["tokens", index].tolist() if ("tokens", index) in host else None,
            )
            for index, (segment, own) in enumerate(zip(segments, states.split(counts), strict=True))
        ]
