"""From a tensor's bytes to its weights: as they are, quantized, or expanded."""

import logging
from collections import Counter
from functools import cache, partial
from math import prod

import gguf
import numpy as np
import torch
import xxhash
from gguf import GGMLQuantizationType as Type

from draftwire.engine.weights.formats.gguf.blocks import BLOCK_TYPES
from draftwire.engine.weights.formats.gguf.header import Entry, Header
from draftwire.engine.weights.quantized import Blocks, QuantizedMatrix
from draftwire.engine.weights.stored import Stored, StoredMatrix, StoredTensor
from draftwire.errors import ConfigError

log = logging.getLogger(__name__)

_PLAIN = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16, Type.F64: torch.float64}
_PLAIN[Type.I64] = torch.int64  # a draft head's table of ids
_FILE_TYPES = {kind.value: kind.name.removeprefix("MOSTLY_") for kind in gguf.LlamaFileType if "Q" in kind.name}


def stored(entry: Entry) -> Stored:
    if entry.type in _PLAIN:
        return StoredTensor(entry.shape, lambda: torch.from_numpy(entry.bytes()).view(_PLAIN[entry.type]))
    if entry.type in BLOCK_TYPES and len(entry.shape) == 2:
        return StoredMatrix(entry.shape, partial(_matrix, entry), lambda: xxhash.xxh3_128_digest(entry.bytes().data))
    return StoredTensor(entry.shape, lambda: torch.from_numpy(gguf.dequantize(entry.bytes(), entry.type)))


def quantization_of(header: Header) -> str:
    """The name of the file's mixture of types, or else of the type that takes most of it."""
    sizes: Counter[str] = Counter()
    for entry in header.entries.values():
        if entry.type not in _PLAIN:
            sizes[entry.type.name] += entry.size
    if not sizes:
        return "none"
    return _FILE_TYPES.get(header.metadata.get("general.file_type", int, 0), sizes.most_common(1)[0][0])


def check_types(header: Header) -> None:
    """Refuse a type that cannot be read, and say what those cost that must be expanded."""
    others = {name: each for name, each in header.entries.items() if each.type not in (*_PLAIN, *BLOCK_TYPES)}
    for name, entry in others.items():
        if not _can_expand(entry.type):
            raise ConfigError(f"{entry.path}: {name} has the type {entry.type.name}, which Draftwire does not read")
    if others:
        log.warning(
            "%s has tensors in %s, which are expanded: at 16 bits they take %.0f MB in place of %.0f, and are slower "
            "by as much. These types stay quantized: %s",
            header.metadata.source,
            ", ".join(sorted({entry.type.name for entry in others.values()})),
            sum(2 * prod(entry.shape) for entry in others.values()) / 1e6,
            sum(entry.size for entry in others.values()) / 1e6,
            ", ".join(kind.name for kind in BLOCK_TYPES),
        )


@cache
def _can_expand(kind: Type) -> bool:
    try:
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def _matrix(entry: Entry) -> QuantizedMatrix:
    (outputs, inputs), (form, decode) = entry.shape, BLOCK_TYPES[entry.type]

    def read(rows: torch.Tensor) -> Blocks:
        blocks = decode(entry.bytes()[rows.numpy()].reshape(-1, gguf.GGML_QUANT_SIZES[entry.type][1]))
        return Blocks._make(None if part is None else part.reshape(len(rows), -1) for part in blocks)

    return QuantizedMatrix(entry.type.name, form, torch.arange(outputs), inputs, read)
