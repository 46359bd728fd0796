"""The interface between a service and whatever runs its model.

A sequence's cache has a *trunk* of committed tokens, which only grows, and a *branch* of speculative ones hanging from
its end. `commit` moves one path of the branch to the trunk and drops the rest: that is all there is to rollback.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from draftwire.engine.sampling.draws import Draws, Picks, Sampler
from draftwire.images.spans import ImageSpan
from draftwire.process.options import PREFILL_ROWS
from draftwire.tree import NO_TREE, TokenTree

if TYPE_CHECKING:  # the suffix drafter does without it
    import torch


@dataclass(slots=True)
class Segment:
    """One sequence's rows in a pass: tokens for the trunk, then nodes for the branch."""

    sequence: int
    trunk: Sequence[int] = ()  # allowed only while the branch is empty
    branch: TokenTree = NO_TREE  # parents count the branch's earlier nodes too
    outputs: int = 0  # how many rows, from the end, need logits
    features: torch.Tensor | None = None  # [rows, width], for a draft head; for all of a batch or for none of it
    taps: tuple[int, ...] = ()
    sparse_final_norm: bool = False  # that tap is needed only in the rows that need logits
    room: int = 0  # the most nodes that a runner with a fused draft head may add as the branch
    embeddings: Sequence[
        tuple[int, torch.Tensor]
    ] = ()  # an image's [rows, width], each with the first row that it is for
    is_image: bool = False  # all its rows are an image's, up to that one's end, and attend in both directions

    @property
    def rows(self) -> int:
        return len(self.trunk) + len(self.branch.tokens)


@dataclass(frozen=True)
class Output:
    """Of a whole pass. No later pass changes its tensors, which are on the runner's device but for the taps."""

    logits: torch.Tensor  # [outputs, vocabulary], segment after segment
    states: torch.Tensor  # [outputs, width]: what the logits were made from
    taps: Mapping[int, torch.Tensor] = field(default_factory=dict)  # [rows, taps, width], by sequence
    # By sequence: the branch that a fused head added. Its logits follow those of the segment's own outputs.
    drafted: Mapping[int, TokenTree] = field(default_factory=dict)


@dataclass(frozen=True)
class Capabilities:
    trees: bool = True
    chunked_prefill: bool = True
    prefix_reuse: bool = True
    max_nodes: int | None = None  # the most that one pass over the weights verifies
    sequence_slots: int | None = None  # the most that one sequence may reserve, if that is not `total_slots`
    # If not 0, a reservation that reaches further than this past the trunk holds only if it is renewed for each pass.
    lookahead: int = 0
    fixed_shapes: bool = False  # a pass is padded to a compiled shape, which costs the same whether full or not
    fused_head: bool = False  # it drafts by itself, and gives `Output.drafted`
    short_context: int = 0  # under LongRoPE, the length up to which a sequence has the short factors
    prefill_rows: int = PREFILL_ROWS  # the most prompt tokens in a pass, unless a flag says otherwise
    max_outputs: int | None = None  # the most rows of logits that memory has been set aside for
    runs_ahead: bool = False  # it is also a `RunnerAhead`


class Runner(Protocol):
    capabilities: Capabilities
    sampler: Sampler  # for the logits that `run` gives

    @property
    def total_slots(self) -> int:
        """How many tokens the cache holds, if every layer keeps them all."""

    @property
    def free_slots(self) -> int: ...

    def open(
        self,
        sequence: int,
        prefix: Sequence[int] = (),
        salt: int = 0,
        short_rope: bool = False,
        images: Sequence[ImageSpan] = (),
    ) -> None:
        """Start a sequence with as much of `prefix` as is cached under the same `salt`, and with the same `images`.

        With `short_rope`, it has LongRoPE's short factors, and its trunk must stay within the `short_context`.
        """

    def length(self, sequence: int) -> int:
        """The length of the trunk."""

    def can_reserve(self, sequence: int, slots: int) -> bool: ...

    def reserve(self, sequence: int, slots: int) -> None:
        """Make room for this many slots, trunk and branch together."""

    def run(self, batch: Sequence[Segment]) -> Output:
        """One pass, with at most one segment for each sequence."""

    def branch(self, sequence: int) -> TokenTree: ...

    def commit(self, paths: Mapping[int, Sequence[int]]) -> None:
        """For each of these sequences, move a path of branch nodes to the trunk, and drop the other nodes."""

    def stop_sharing(self, sequence: int) -> None:
        """From here on, the sequence's cache no longer follows from its tokens, so no other may reuse it."""

    def release(self, sequence: int) -> None: ...


def most_slots(runner: Runner) -> int:
    """Of one sequence."""
    return runner.capabilities.sequence_slots or runner.total_slots


class RunnerAhead(Protocol):
    def sample_and_run_ahead(
        self, logits: torch.Tensor, draws: Draws, batch: Sequence[Segment]
    ) -> tuple[Picks, Output]:
        """Draw a token to be each segment's one row, and start that pass before waiting for the tokens.

        The device then goes from one pass to the next with no pause for the host.
        """
