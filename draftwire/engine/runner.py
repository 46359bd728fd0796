"""The interface between the scheduler and whatever runs a model.

A sequence's cache has a *trunk* of committed tokens, which only grows, and a *branch* of speculative ones hanging from
its end. `commit` moves one path of the branch to the trunk and drops the rest: that is all there is to rollback.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from draftwire.sampling import SamplingParams
from draftwire.tree import TokenTree
from draftwire.verdict import TokenLogprobs

Logits = NDArray[np.float32]
Guesses = Sequence[tuple[int, float]]  # tokens with the drafter's own confidence, the best first

NO_LOGITS: Logits = np.empty((0, 0), np.float32)


class Edits(NamedTuple):
    """Bias, penalties and `min_tokens`, for the few ids that they touch. The last three are [rows, ids].

    A logit gains its bias, is divided by `repetition` if it is then positive and else multiplied, and loses `penalty`.
    """

    ids: NDArray[np.int64]
    bias: NDArray[np.float32]
    repetition: NDArray[np.float32]
    penalty: NDArray[np.float32]


@dataclass(frozen=True)
class Draw:
    """Lets a runner give a token for each output row in place of its logits.

    Only a runner with `full_sampling` is given more than the first two fields.
    """

    params: SamplingParams
    positions: Sequence[int]  # of the token that each output row decides; or each equal part of a row, as in Medusa
    edits: Edits | None = None
    allowed: NDArray[np.bool_] | None = None  # [vocabulary]: what a grammar leaves
    guesses: int = 0  # a drafter wants this many for each position
    logprobs: int | None = None  # how many alternatives to report beside each token's log-probability
    given: Sequence[int] = ()  # the tokens to report on, in place of drawing any
    later: bool = False  # draw nothing in the pass, and hold its logits


class Picks(NamedTuple):
    """What a draw gives, for each of its positions."""

    tokens: Sequence[int]
    guesses: Sequence[Guesses] | None = None
    logprobs: Sequence[TokenLogprobs] | None = None


class HeldLogits(Protocol):
    """Logits that stay on their device, for draws that cannot be described until the pass is over."""

    values: torch.Tensor  # [outputs, vocabulary]

    def draw(self, row: int, draw: Draw) -> Picks:
        """On any thread, without waiting for a pass that is running."""

    def draw_from(self, logits: torch.Tensor, draw: Draw) -> Picks:
        """From other logits on that device, which a job has made of these."""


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
    room: int = 0  # the most nodes that a runner with a fused draft head may add as the branch

    @property
    def rows(self) -> int:
        return len(self.trunk) + len(self.branch)

    def split(self, rows: int) -> tuple["Segment", "Segment"]:
        """The first `rows`, which must be trunk rows that need no logits, and the rest."""
        first, rest = (None, None) if self.features is None else (self.features[:rows], self.features[rows:])
        return (
            Segment(self.sequence, self.trunk[:rows], features=first, taps=self.taps),
            Segment(self.sequence, self.trunk[rows:], self.branch, self.outputs, rest, self.taps, self.draw, self.room),
        )


@dataclass(frozen=True)
class Output:
    rows: int
    logits: Logits  # [outputs, vocabulary]
    states: torch.Tensor  # [outputs, width]: what the logits were made from
    taps: torch.Tensor | None  # [rows, taps, width]
    tokens: Sequence[int] | None = None  # if the runner made the segment's draw; -1 where the logits are not finite
    tree: TokenTree | None = None  # the branch that the runner added, whose rows follow the outputs in `logits`
    guesses: Sequence[Guesses] | None = None  # this and the next two, if the draw asked for them
    logprobs: Sequence[TokenLogprobs] | None = None
    held: HeldLogits | None = None


@dataclass(frozen=True)
class Capabilities:
    trees: bool = True
    chunked_prefill: bool = True
    prefix_reuse: bool = True
    sampling: bool = False  # it makes a segment's `draw`
    max_nodes: int | None = None  # the most that one pass over the weights verifies
    sequence_slots: int | None = None  # the most that one sequence may reserve, if that is not the whole cache
    fixed_shapes: bool = False  # a pass is padded to a compiled shape, which costs the same whether full or not
    fused_head: bool = False  # it drafts by itself, and gives `Output.tree`
    full_sampling: bool = False  # it obeys every field of a `Draw`
    short_context: int = 0  # under LongRoPE, the length up to which a sequence has the short factors

    def has_short_rope(self, length: int) -> bool:
        """For a sequence of this many tokens. Once it is longer, its whole cache must be computed again."""
        return length <= self.short_context

    def deepest_node(self, length: int) -> float:
        """How deep a proposal may go after this many tokens: one pass cannot run a sequence with both factors."""
        return self.short_context - length if self.has_short_rope(length) else math.inf


class Runner(Protocol):
    capabilities: Capabilities

    @property
    def total_slots(self) -> int: ...

    @property
    def free_slots(self) -> int: ...

    def open(self, sequence: int, prefix: Sequence[int] = (), salt: int = 0, short_rope: bool = False) -> None:
        """Start a sequence with as much of `prefix` as is cached under the same `salt`.

        With `short_rope`, it has LongRoPE's short factors, and its trunk must stay within the `short_context`.
        """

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
