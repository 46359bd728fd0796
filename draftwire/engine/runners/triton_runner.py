"""The paged runner on the Triton kernels: it samples on the device, and waits for that once in a pass."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from draftwire.engine.backends.torch.transfer import download, upload
from draftwire.engine.backends.triton.triton_backend import TritonBackend
from draftwire.engine.backends.triton.triton_program import BUCKETS
from draftwire.engine.models.network import Network
from draftwire.engine.runner import NO_LOGITS, Draw, Output, Segment
from draftwire.engine.runners.paged import PagedRunner
from draftwire.engine.sampling.kernel_sampler import DeviceLogits, Drawing
from draftwire.sampling import SamplingParams

_WARM_UP = -1  # its sequence


class TritonRunner(PagedRunner):
    def __init__(
        self, network: Network, backend: TritonBackend, slots: int, *, prefix_reuse: bool = True, states: int = 64
    ) -> None:
        super().__init__(network, backend, slots, prefix_reuse=prefix_reuse, states=states)
        self.capabilities = replace(self.capabilities, sampling=True, full_sampling=True)
        self._device = backend.device
        self._buckets = BUCKETS if backend.recorder else BUCKETS[:1]
        # A walk under a grammar draws once for each token, and must not queue behind the other sequences' next pass.
        self._side_stream = torch.cuda.Stream(self._device, priority=-1) if self._device.type == "cuda" else None

    def warm_up(self, features: Callable[[int], torch.Tensor | None] = lambda rows: None) -> None:
        """Compile every kernel and record every bucket."""
        draw = Draw(SamplingParams(top_k=2), [0], logprobs=1)
        # The largest first, so that the smaller graphs fit in the memory of those before them.
        for rows in sorted({min(bucket, self.total_slots) for bucket in self._buckets}, reverse=True):
            self.open(_WARM_UP)
            self.stop_sharing(_WARM_UP)
            self.reserve(_WARM_UP, rows)
            self.run([Segment(_WARM_UP, [0] * rows, outputs=1, features=features(rows), draw=draw)])
            self.release(_WARM_UP)

    def _select(self, states: torch.Tensor, rows: list[int]) -> torch.Tensor:
        return states.index_select(0, upload(torch.tensor(rows, dtype=torch.int64), self._device))

    def _outputs(
        self, segments: Sequence[Segment], states: torch.Tensor, taps: Sequence[torch.Tensor | None]
    ) -> list[Output]:
        counts = [segment.outputs for segment in segments]
        logits = (self._network.logits(states) if len(states) else states).split(counts)
        asked = {index: segment.draw for index, segment in enumerate(segments) if segment.outputs}
        draws = {index: draw for index, draw in asked.items() if draw and not draw.later}
        whole = [index for index, draw in asked.items() if not draw]
        tapped = {index: own for index, own in enumerate(taps) if own is not None}

        with torch.cuda.device_of(states):
            rows = [logits[index].reshape(len(draw.positions), -1) for index, draw in draws.items()]
            drawing = Drawing(rows, list(draws.values())) if draws else None
            wanted = [*(logits[index] for index in whole), *tapped.values(), *(drawing.results if drawing else ())]
            fetched = iter(download(wanted))
            if self._side_stream and not wanted:  # held logits must be complete, and the scheduler times the pass
                torch.cuda.current_stream().synchronize()
        on_host = {index: next(fetched).numpy() for index in whole}
        tapped = {index: next(fetched) for index in tapped}
        picks = dict(zip(draws, drawing.picks(list(fetched)), strict=True)) if drawing else {}

        outputs = []
        for index, (segment, own) in enumerate(zip(segments, states.split(counts), strict=True)):
            made = picks[index]._asdict() if index in picks else {}
            if segment.draw and segment.draw.later:
                made["held"] = DeviceLogits(logits[index], self._side_stream)
            outputs.append(Output(segment.rows, on_host.get(index, NO_LOGITS), own, tapped.get(index), **made))
        return outputs
