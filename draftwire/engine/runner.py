"""The interface between the scheduler and whatever runs a model.

A sequence's cache has a *trunk* of committed tokens, which only grows, and a *branch* of speculative ones hanging from
its end. `commit` moves one path of the branch to the trunk and drops the rest: that is all there is to rollback.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from draftwire.sampling import SamplingParams
from draftwire.tree import TokenTree

Logits = NDArray[np.float32]

NO_LOGITS: Logits = np.empty((0, 0), np.float32)


@dataclass(frozen=True)
class Draw:
    """Lets a runner give a token for each output row in place of its logits. Nothing before temperature applies."""

    params: SamplingParams
    positions: Sequence[int]  # of the token that each output row decides


@dataclass(frozen=True)
class Segment:
    """One sequence's rows in a pass: tokens for the trunk, then nodes for the branch."""

    sequence: int
    trunk: Sequence[int] = ()  # allowed only while the branch is empty
    branch: TokenTree = field(default_factory=TokenTree)  # parents count the branch's earlier nodes too
    outputs: int = 0  # how many rows, from the end, need logits
    features: torch.Tensor | None = None  # [rows, width], for a draft head
    taps: tuple[int, ...] = ()
    draw: Draw | None = None

    @property
    def rows(self) -> int:
        return len(self.trunk) + len(self.branch)

    def split(self, rows: int) -> tuple["Segment", "Segment"]:
        """The first `rows`, which must be trunk rows that need no logits, and the rest."""
        first, rest = (None, None) if self.features is None else (self.features[:rows], self.features[rows:])
        return (
            Segment(self.sequence, self.trunk[:rows], features=first, taps=self.taps),
            Segment(self.sequence, self.trunk[rows:], self.branch, self.outputs, rest, self.taps, self.draw),
        )


@dataclass(frozen=True)
class Output:
    rows: int
    logits: Logits  # [outputs, vocabulary]
    states: torch.Tensor  # [outputs, width]: what the logits were made from
    taps: torch.Tensor | None  # [rows, taps, width]
    tokens: Sequence[int] | None = None  # if the runner made the segment's draw; -1 where the logits are not finite


@dataclass(frozen=True)
class Capabilities:
    trees: bool = True
    chunked_prefill: bool = True
    prefix_reuse: bool = True
    sampling: bool = False  # it makes a segment's `draw`
    max_nodes: int | None = None  # the most that one pass over the weights verifies
    sequence_slots: int | None = None  # the most that one sequence may reserve, if that is not the whole cache
    fixed_shapes: bool = False  # a pass is padded to a compiled shape, which costs the same whether full or not


class Runner(Protocol):
    capabilities: Capabilities

    @property
    def total_slots(self) -> int: ...

    @property
    def free_slots(self) -> int: ...

    def open(self, sequence: int, prefix: Sequence[int] = (), salt: int = 0) -> None:
        """Start a sequence with as much of `prefix` as is cached under the same `salt`."""

    def length(self, sequence: int) -> int:
        """The length of the trunk."""

    def can_reserve(self, sequence: int, slots: int) -> bool: ...

    def reserve(self, sequence: int, slots: int) -> None:
        """Make room for this many slots, trunk and branch together."""

    def run(self, segments: Sequence[Segment]) -> list[Output]:
        """One pass, with at most one segment for each sequence."""

    def branch(self, sequence: int) -> TokenTree: ...

    def commit(self, sequence: int, path: Sequence[int] = ()) -> None:
        """Move a path of branch nodes to the trunk, and drop the others."""

    def stop_sharing(self, sequence: int) -> None:
        """From here on, the sequence's cache no longer follows from its tokens, so no other may reuse it."""

    def release(self, sequence: int) -> None: ...
