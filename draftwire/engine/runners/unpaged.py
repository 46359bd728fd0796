"""The books of a runner whose sequences each have a cache of their own, with nothing shared between them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from draftwire.engine.runner import Capabilities, Segment
from draftwire.tree import TokenTree


@dataclass
class Held:
    """What one sequence has in its cache: the trunk, then the branch."""

    short_rope: bool = False
    reserved: int = 0
    trunk: list[int] = field(default_factory=list)
    branch: TokenTree = field(default_factory=TokenTree)

    def __len__(self) -> int:
        return len(self.trunk) + len(self.branch)


class UnpagedRunner:
    def __init__(self, capabilities: Capabilities, slots: int) -> None:
        self.capabilities = capabilities
        self.total_slots = self.free_slots = slots
        self._held: dict[int, Held] = {}

    def open(self, sequence: int, prefix: Sequence[int] = (), salt: int = 0, short_rope: bool = False) -> None:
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

    def commit(self, sequence: int, path: Sequence[int] = ()) -> None:
        held = self._held[sequence]
        held.trunk.extend(held.branch.tokens[node] for node in path)
        held.branch = TokenTree()

    def stop_sharing(self, sequence: int) -> None:
        """Nothing is shared in the first place."""

    def release(self, sequence: int) -> None:
        self.free_slots += self._held.pop(sequence).reserved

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
