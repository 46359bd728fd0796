"""Which replica gets a new sequence."""

from collections import OrderedDict
from collections.abc import Sequence

from draftwire.images.spans import spans_between
from draftwire.sampling import Opening
from orchestrator.replicas.pool import InfoT, Replica

_BLOCK = 32  # tokens
_REMEMBERED_BLOCKS = 16384
_SLACK = 2  # how many more sequences than the idlest a replica may have, and still be chosen for its cache


class Router:
    """Prefers the replica that last saw the longest beginning of the prompt, unless it is busier than the others."""

    def __init__(self) -> None:
        self._last_seen: OrderedDict[int, str] = OrderedDict()

    def choose(self, replicas: Sequence[Replica[InfoT]], opening: Opening) -> Replica[InfoT]:
        idlest = min(replicas, key=lambda replica: replica.load)
        if len(replicas) == 1:
            return idlest
        tokens, keys = opening.tokens, [hash(opening.cache_salt)]  # only its own scope's prefixes are of use to it
        for start in range(0, len(tokens) - _BLOCK + 1, _BLOCK):
            images = spans_between(opening.images, start, start + _BLOCK)
            keys.append(hash((keys[-1], tokens[start : start + _BLOCK], images)))
        eligible = {replica.address: replica for replica in replicas if replica.load <= idlest.load + _SLACK}
        seen_by = (self._last_seen.get(key) for key in reversed(keys[1:]))
        chosen = next((eligible[address] for address in seen_by if address in eligible), idlest)
        for key in reversed(keys[1:]):
            self._last_seen[key] = chosen.address
            self._last_seen.move_to_end(key)
        while len(self._last_seen) > _REMEMBERED_BLOCKS:
            self._last_seen.popitem(last=False)
        return chosen
