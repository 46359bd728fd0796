"""Typed access to a model's JSON files, with errors that name the file and the field."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from draftwire.errors import ConfigError

T = TypeVar("T")

_KINDS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    list: "a list",
    dict: "an object",
}

_LARGEST_SIZE = 2**31 - 1  # the kernels count in 32 bits
_LARGEST_NUMBER = 1e30  # well within float32, as its inverse is
_MOST_REPEATS = 4096  # the largest models have about 130 layers and 1,000 experts
_REPEATS = re.compile(r"(n|num)_(hidden_)?layers?|(n|num)_(local_|routed_)?experts")


class UnsupportedError(ConfigError):
    """A valid setting that our own layers lack, and that transformers may have."""


class Settings:
    """A JSON object in which null means absent."""

    def __init__(self, values: Mapping[str, Any], source: str, prefix: str = "") -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self.source = source
        self._given = values
        self._prefix = prefix

    @classmethod
    def read(cls, path: Path) -> "Settings":
        try:
            values = json.loads(path.read_bytes())  # from bytes, json sees a BOM and UTF-16 for itself
        except OSError as error:
            raise ConfigError(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(values, dict):
            raise ConfigError(f"{path} must hold a JSON object")
        return cls(values, str(path))

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def error(self, key: str, problem: str) -> ConfigError:
        return ConfigError(f"{self.source}: {self._prefix}{key} {problem}")

    def unsupported(self, key: str, problem: str) -> "UnsupportedError":
        return UnsupportedError(*self.error(key, problem).args)

    def optional(self, key: str, kind: type[T]) -> T | None:
        value: Any = self.values.get(key)
        if kind is float and type(value) is int and abs(value) < _LARGEST_NUMBER:
            value = float(value)
        elif kind is int and type(value) is float and value.is_integer():
            value = int(value)
        if value is not None and (type(value) is not kind or (isinstance(value, float) and not math.isfinite(value))):
            raise self.error(key, f"must be {_KINDS[kind]}, not {json.dumps(value):.80}")
        if isinstance(value, float) and abs(value) > _LARGEST_NUMBER:
            raise self.error(key, f"is {value}, which is too large to compute with")
        result: T | None = value
        return result

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """A field that must be present unless it has a default."""
        value = self.optional(key, kind)
        if value is not None:
            return value
        if default is None:
            raise self.error(key, "is missing")
        return default

    def size(self, key: str, default: int | None = None) -> int:
        value = self.get(key, int, default)
        if value < 1:
            raise self.error(key, f"must be at least 1, not {value}")
        if value > _LARGEST_SIZE:
            raise self.error(key, f"must be at most {_LARGEST_SIZE}, not {value}")
        return value

    def positive(self, key: str, default: float | None = None, *, above: float = 0) -> float:
        value = self.get(key, float, default)
        if value <= above:
            raise self.error(key, f"must be above {above}, not {value}")
        if not _is_moderate(value):
            raise self.error(key, f"is {value}, which is too small to compute with")
        return value

    def limit_repeats(self) -> None:
        """Layers and experts are listed before any tensor can show that there are fewer, here and in transformers."""
        for key, value in self.values.items():
            if isinstance(value, dict):
                self.section(key).limit_repeats()
            elif _REPEATS.fullmatch(key) and type(value) in (int, float) and value > _MOST_REPEATS:
                raise self.error(key, f"must be at most {_MOST_REPEATS}, not {value}")

    def ids(self, key: str) -> list[int]:
        """A field that holds one id, a list of them, or none."""
        value = self.values.get(key, [])
        ids = value if isinstance(value, list) else [value]
        if not all(type(item) is int and item >= 0 for item in ids):
            raise self.error(key, f"must hold whole numbers from 0 up, not {json.dumps(value)}")
        return ids

    def numbers(self, key: str, count: int) -> list[float]:
        values = self.get(key, list)
        if len(values) != count or not all(type(value) in (int, float) and _is_moderate(value) for value in values):
            raise self.error(key, f"must hold {count} numbers above 0")
        return values

    def section(self, key: str) -> "Settings":
        """A nested object, which is empty if absent."""
        return Settings(self.get(key, dict, {}), self.source, f"{self._prefix}{key}.")

    def prefixed(self, prefix: str) -> "Settings":
        """The fields whose names start so, by the rest of their names."""
        values = {key.removeprefix(prefix): value for key, value in self.values.items() if key.startswith(prefix)}
        return Settings(values, self.source, self._prefix + prefix)

    def sections(self, key: str) -> list["Settings"]:
        """A list of objects."""
        items = self.get(key, list, [])
        if not all(isinstance(item, dict) for item in items):
            raise self.error(key, "must be a list of objects")
        return [Settings(item, self.source, f"{self._prefix}{key}[{index}].") for index, item in enumerate(items)]

    def updated(self, values: Mapping[str, Any]) -> "Settings":
        return Settings({**self._given, **values}, self.source, self._prefix)

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Settings":
        """For the fields that are left out. One that is null stays absent."""
        return Settings({**defaults, **self._given}, self.source, self._prefix)


def _is_moderate(value: float) -> bool:
    return 1 / _LARGEST_NUMBER <= value <= _LARGEST_NUMBER
