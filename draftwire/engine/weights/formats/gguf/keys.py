"""The keys of a GGUF under one prefix. Each is read, is known to change nothing, or makes the file be refused."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

from draftwire.engine.weights.settings import Settings

T = TypeVar("T")


class Keys(Settings):
    def __init__(self, metadata: Settings, prefix: str, aliases: Mapping[str, str] | None = None) -> None:
        """`aliases` gives the usual name of a key that has another too. In a file with both, the usual one counts."""
        aliases, given = aliases or {}, metadata.prefixed(prefix).values
        values = {aliases[key]: value for key, value in given.items() if key in aliases}
        values |= {key: value for key, value in given.items() if key not in aliases}
        super().__init__(values, metadata.source, prefix)
        self.has_alias = not aliases.keys().isdisjoint(given)
        self.uneven: set[str] = set()  # the sizes that differ between layers; `values` has the first layer's
        self._read: set[str] = set()

    def take(self, key: str) -> Any:
        """A value of any type, or None."""
        self._read.add(key)
        return self.values.get(key)

    def optional(self, key: str, kind: type[T]) -> T | None:
        self._read.add(key)
        return super().optional(key, kind)

    def by_layer(self, key: str) -> list[Any]:
        """A size that the file lists for each layer."""
        return Settings(self._given, self.source, self._prefix).get(key, list)

    def renamed(self, keys: Mapping[str, str]) -> dict[str, Any]:
        """`keys` has a config's fields, and the key that the file may have for each."""
        return {field: self.take(key) for field, key in keys.items() if key in self}

    def refuse_unread(self, harmless: re.Pattern[str], implied: Mapping[str, tuple[Any, ...]]) -> None:
        """`implied` has the values with which a key says only what Draftwire does anyway."""
        for key, value in self.values.items():
            items = value if isinstance(value, list) else [value]
            is_implied = key in implied and all(item in implied[key] for item in items)
            if not (key in self._read or is_implied or harmless.fullmatch(key)):
                raise self.error(key, f"is {value!r:.60}, which could change the output, and Draftwire cannot apply it")
