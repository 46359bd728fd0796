"""Which of a prompt's rows can join a pass, and which of those are an image's."""

from collections.abc import Sequence

import torch

from draftwire.engine.runner import Segment
from draftwire.images.spans import ImageSpan, spans_between


class ImageRows:
    def __init__(self, spans: Sequence[ImageSpan]) -> None:
        self.digest = b""  # of the image whose embeddings are at hand
        self._spans = spans
        self._embeddings: torch.Tensor | None = None
        self._is_bidirectional = False

    def hold(self, digest: bytes, embeddings: torch.Tensor, *, is_bidirectional: bool) -> None:
        self.digest, self._embeddings, self._is_bidirectional = digest, embeddings, is_bidirectional

    def drop(self) -> None:
        self.digest, self._embeddings = b"", None

    def end_of_pass(self, start: int, end: int) -> int:
        """Where a pass over these positions must end. Rows that attend in both directions run together, and alone."""
        for span in spans_between(self._spans, start, end) if start < end else ():
            if span.digest != self.digest:
                return span.start
            if self._is_bidirectional:
                return span.stop if span.start <= start else span.start
        return end

    def fill(self, segment: Segment, start: int) -> None:
        """Give their embeddings to a segment's placeholders. `start` is its first position."""
        end, embeddings = start + len(segment.trunk), []
        for span in spans_between(self._spans, start, end):
            assert self._embeddings is not None
            first, stop, shift = max(span.start, start), min(span.stop, end), span.offset - span.start
            embeddings.append((first - start, self._embeddings[first + shift : stop + shift]))
        segment.embeddings, segment.is_image = embeddings, bool(embeddings) and self._is_bidirectional
