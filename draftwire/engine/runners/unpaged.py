"""The books of a runner whose sequences each have a cache of their own, with nothing shared between them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from draftwire.engine.runner import Capabilities, Output, Segment
from draftwire.engine.sampling.draws import Sampler
from draftwire.engine.sampling.host_sampler import HostSampler
from draftwire.images.spans import ImageSpan
from draftwire.tree import NO_TREE, TokenTree


@dataclass
class Held:
    """What one sequence has in its cache: the trunk, then the branch."""

    short_rope: bool = False
    reserved: int = 0
    trunk: list[int] = field(default_factory=list)
    branch: TokenTree = NO_TREE

    def __len__(self) -> int:
        return len(self.trunk) + len(self.branch)


class UnpagedRunner:
    """Its logits are on the host."""

    sampler: Sampler = HostSampler()

    def __init__(self, capabilities: Capabilities, slots: int) -> None:
        self.capabilities = capabilities
        self.total_slots = self.free_slots = slots
        self._held: dict[int, Held] = {}

    def open(
        self,
        sequence: int,
        prefix: Sequence[int] = (),
        salt: int = 0,
        short_rope: bool = False,
        images: Sequence[ImageSpan] = (),
    ) -> None:
        self._held[sequence] = Held(short_rope)

    def length(self, sequence: int) -> int:
        return len(self._held[sequence].trunk)

    def can_reserve(self, sequence: int, slots: int) -> bool:
        return slots - self._held[sequence].reserved <= self.free_slots

    def reserve(self, sequence: int, slots: int) -> None:
        held = self._held[sequence]
        more = max(slots - held.reserved, 0)
        held.reserved += more
        self.free_slots -= more

    def branch(self, sequence: int) -> TokenTree:
        return self._held[sequence].branch

    def commit(self, paths: Mapping[int, Sequence[int]]) -> None:
        for sequence, path in paths.items():
            self._move_to_trunk(sequence, path)
            held = self._held[sequence]
            held.trunk.extend(held.branch.tokens[node] for node in path)
            held.branch = NO_TREE

    def stop_sharing(self, sequence: int) -> None:
        """Nothing is shared in the first place."""

    def release(self, sequence: int) -> None:
        self.free_slots += self._held.pop(sequence).reserved

    def _move_to_trunk(self, sequence: int, path: Sequence[int]) -> None:
        """What a commit does to the sequence's own cache."""

    def _extend(self, segment: Segment) -> Held:
        held = self._held[segment.sequence]
        branch = TokenTree(held.branch.tokens + segment.branch.tokens, held.branch.parents + segment.branch.parents)
        if (segment.trunk and held.branch) or not 0 < segment.rows <= held.reserved - len(held):
            raise ValueError("a segment must have rows, fit its reservation, and not extend a trunk that has a branch")
        if not (self.capabilities.trees or branch.is_chain):
            raise ValueError("this runner takes only chains")
        held.trunk.extend(segment.trunk)
        held.branch = branch
        return held


def joined(outputs: Sequence[Output]) -> Output:
    """A pass's output, from that of each of its segments."""
    return Output(
        logits=torch.cat([each.logits for each in outputs]).float().cpu(),
        states=torch.cat([each.states for each in outputs]),
        taps={sequence: taps.cpu() for each in outputs for sequence, taps in each.taps.items()},
        drafted={sequence: tree for each in outputs for sequence, tree in each.drafted.items()},
    )
