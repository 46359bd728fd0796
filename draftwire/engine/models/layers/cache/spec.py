"""What each layer remembers of a sequence. The runner learns nothing else about a model's layers."""

from dataclasses import dataclass
from typing import TypeVar

from draftwire.engine.models.layers.rope import NO_ROPE, Ropes


@dataclass(frozen=True)
class Paged:
    """Vectors for each token, in the cache's type: a key for each head, and as a rule a value too."""

    name: str  # its module's
    heads: int
    size: int  # of a vector
    window: int = 0  # only so many tokens before the end of the trunk are kept; 0 is all
    has_values: bool = True  # a latent has none, nor have an indexer's keys

    @property
    def vectors(self) -> int:
        """The keys, and then the values."""
        return self.heads * (1 + self.has_values)


@dataclass(frozen=True)
class Recurrent:
    """A state of fixed size that each token steps on, and the inputs of the latest steps. Both are float32."""

    name: str  # its module's
    state: tuple[int, ...]  # its shape; a convolution alone has (0,)
    inputs: int  # the width of a step's
    history: int  # how many earlier rows' inputs a step reads


Entry = TypeVar("Entry", Paged, Recurrent)

_NO_ROPES = Ropes((NO_ROPE,))


class CacheSpec:
    """A network's entries, by name. Each layer adds its own as it loads, or looks up another's and reads that."""

    def __init__(self, ropes: Ropes = _NO_ROPES) -> None:
        self.ropes = ropes
        self.paged: dict[str, Paged] = {}
        self.recurrent: dict[str, Recurrent] = {}

    def add(self, entry: Entry) -> Entry:
        if isinstance(entry, Paged):
            self.paged[entry.name] = entry
        else:
            self.recurrent[entry.name] = entry
        return entry
