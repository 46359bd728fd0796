"""What a GGUF file says before its tensors' bytes.

The gguf package's own reader makes several arrays for each token, which takes ten seconds for a large vocabulary.
"""

import math
import mmap
import struct
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFReader, GGUFValueType
from numpy.typing import NDArray

from draftwire.engine.weights.settings import Settings
from draftwire.errors import ConfigError

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_MOST_DIMENSIONS = 4
_MOST_ITEMS = 1 << 22  # in a list; the largest vocabularies have half a million merges
_SHORT, _LONG = struct.Struct("<I"), struct.Struct("<Q")


@dataclass(frozen=True)
class Entry:
    """Where a tensor is."""

    path: Path
    offset: int
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # outermost first, as torch has it

    @property
    def size(self) -> int:
        """In bytes."""
        weights, size = GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // weights * size

    def bytes(self) -> NDArray[np.uint8]:
        """[..., bytes in a row]: a mapping of its own, whose pages stop counting as ours when it is dropped."""
        mapped = np.memmap(str(self.path), np.uint8, "c", self.offset, self.size)  # it would resolve a Path each time
        return np.asarray(mapped).reshape(*self.shape[:-1], -1)

    def rows(self, first: int, stop: int) -> "Entry":
        offset = self.offset + self.size // self.shape[0] * first
        return replace(self, offset=offset, shape=(stop - first, *self.shape[1:]))

    def unstacked(self) -> list["Entry"]:
        return [replace(self.rows(index, index + 1), shape=self.shape[1:]) for index in range(self.shape[0])]


class Header(NamedTuple):
    metadata: Settings
    entries: dict[str, Entry]


def is_gguf(path: Path) -> bool:
    """Whatever it is called: Ollama names its files by their hashes."""
    try:
        with path.open("rb") as file:
            return file.read(len(_MAGIC)) == _MAGIC
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None


def read_header(path: Path) -> Header:
    if not is_gguf(path):
        raise ConfigError(f"{path} is a file but no GGUF; a model is a GGUF, a hub name, or a folder with config.json")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return _Parser(path, data).header()


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path = path
        self._data = data
        self._position = len(_MAGIC)

    def header(self) -> Header:
        version = self._number(_SHORT)
        if version not in _VERSIONS:
            kind = f"of GGUF version {version}" if version & 0xFFFF else "big-endian"
            raise ConfigError(f"{self._path} is {kind}; Draftwire reads little-endian files of versions 2 and 3")
        tensors, fields = self._count(), self._count()
        values = {self._text(): self._value() for _ in range(fields)}
        entries = dict(self._entry() for _ in range(tensors))
        if len(values) < fields or len(entries) < tensors:
            raise self._damaged("two keys or two tensors have one name")
        metadata = Settings(values, str(self._path))
        alignment = metadata.size("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if alignment.bit_count() != 1:
            raise metadata.error("general.alignment", f"must be a power of two, not {alignment}")
        start = self._position + -self._position % alignment
        end = max((start + entry.offset + entry.size for entry in entries.values()), default=0)
        if end > len(self._data):
            raise self._damaged(f"it has {len(self._data)} bytes, and its tensors need {end}")
        self._check_places(entries, alignment)
        return Header(metadata, {name: replace(each, offset=start + each.offset) for name, each in entries.items()})

    def _check_places(self, entries: dict[str, Entry], alignment: int) -> None:
        for name, entry in entries.items():
            if entry.offset % alignment:
                raise self._damaged(f"{name} is not aligned to {alignment} bytes")
        for first, second in pairwise(sorted(entries, key=lambda name: entries[name].offset)):
            if entries[first].offset + entries[first].size > entries[second].offset:
                raise self._damaged(f"{first} and {second} overlap")

    def _entry(self) -> tuple[str, Entry]:
        name, dimensions = self._text(), self._number(_SHORT)
        if not 0 < dimensions <= _MOST_DIMENSIONS:
            raise self._damaged(f"a tensor has {dimensions} dimensions")
        shape = tuple(reversed([self._number(_LONG) for _ in range(dimensions)]))
        number, offset = self._number(_SHORT), self._number(_LONG)
        if number not in GGML_QUANT_SIZES:
            raise ConfigError(f"{self._path}: {name} has the unknown type {number}; a newer gguf package may know it")
        kind = GGMLQuantizationType(number)
        if not all(shape) or shape[-1] % GGML_QUANT_SIZES[kind][0]:
            raise self._damaged(f"{name} has the shape {list(shape)}, which {kind.name} cannot have")
        return name, Entry(self._path, offset, kind, shape)

    def _value(self) -> Any:
        kind = self._number(_SHORT)
        if kind != GGUFValueType.ARRAY:
            return self._values(kind, 1)[0]
        return self._values(self._number(_SHORT), self._count())

    def _values(self, kind: Any, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return [self._text() for _ in range(count)]
        if kind not in GGUFReader.gguf_scalar_to_np:
            raise self._damaged(f"a field has the unknown type {kind}")
        dtype = np.dtype(GGUFReader.gguf_scalar_to_np[kind])
        return list(np.frombuffer(self._bytes(count * dtype.itemsize), dtype).tolist())

    def _text(self) -> str:
        return self._bytes(self._number(_LONG)).decode(errors="replace")

    def _count(self) -> int:
        count = self._number(_LONG)
        self._require(count)
        if count > _MOST_ITEMS:
            raise self._damaged(f"its header has a list of {count} items")
        return count

    def _number(self, layout: struct.Struct) -> int:
        return int(layout.unpack(self._bytes(layout.size))[0])

    def _bytes(self, count: int) -> bytes:
        self._require(count)
        self._position += count
        return self._data[self._position - count : self._position]

    def _require(self, count: int) -> None:
        if self._position + count > len(self._data):
            raise self._damaged("it ends within its header")

    def _damaged(self, problem: str) -> ConfigError:
        return ConfigError(f"{self._path} is truncated or damaged: {problem}")
