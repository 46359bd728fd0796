"""From a checkpoint's weights to the arrays that the kernels read. Quantized ones stay quantized."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import cast

import torch
from torch.nn import functional

from draftwire.engine.backends.torch.transfer import upload_ids
from draftwire.engine.backends.triton.kernels.weights import ALIGNMENT, CHUNK, Arrays, Packed, bit_planes, look_up
from draftwire.engine.backends.triton.tiles import Tiles
from draftwire.engine.models.layers.ops import Activation
from draftwire.engine.weights.quantized import Blocks, QuantizedMatrix, Weight, dense

_BATCH_ITEMS = 1 << 24  # levels that are unpacked at a time
_WORD_TYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by the bits of a level


@dataclass(frozen=True)
class TritonMatrix:
    parts: Sequence[Packed]  # one below the other, where they are stored in different forms

    def rows(self, ids: Sequence[int]) -> torch.Tensor:
        (matrix,) = self.parts
        with torch.cuda.device_of(matrix.arrays.weights):
            return look_up(matrix, upload_ids(ids, matrix.arrays.weights.device))


def alike_runs(parts: Sequence[Weight]) -> list[list[Weight]]:
    """The neighbours that one launch can read."""

    def layout(weight: Weight) -> Hashable:
        if not isinstance(weight, QuantizedMatrix):
            return None
        order = None if weight.order is None else tuple(weight.order.tolist())
        return weight.form, tuple(each is None for each in weight[:1].blocks()), order

    return [list(run) for _, run in groupby(parts, layout)]


def has_kernel(weight: Weight) -> bool:
    """Whether no group of a quantized matrix lies in two spans."""
    if not isinstance(weight, QuantizedMatrix):
        return True
    return weight.form.span % weight.form.group == 0 or weight.form.span >= weight.inputs


def pack(
    parts: Sequence[Weight],
    bias: torch.Tensor | None,
    activation: Activation | None,
    dtype: torch.dtype,
    device: torch.device,
    tiles: Tiles,
) -> Packed:
    """The parts are alike, and have a kernel."""
    first = parts[0]
    form, order = (first.form, first.order) if isinstance(first, QuantizedMatrix) else (None, None)
    held = _held(first, tiles)
    if form:
        arrays = _quantized_arrays(cast(Sequence[QuantizedMatrix], parts), device, held)
    else:
        arrays = Arrays(dense([part.to(device, dtype, copy=True) for part in cast(Sequence[torch.Tensor], parts)]))
    arrays = arrays._replace(bias=None if bias is None else bias.to(device, torch.float32, copy=True))

    def arranged(name: str, array: torch.Tensor) -> torch.Tensor:
        if activation:
            array = torch.stack(array.chunk(2), dim=1).flatten(0, 1)
        if name in Blocks._fields:
            array = functional.pad(array.T, (0, -len(array) % ALIGNMENT.value))
        return array.contiguous()

    arrays = Arrays(**{name: arranged(name, array) for name, array in arrays._asdict().items() if array is not None})
    order = None if order is None else order.to(device, torch.int64)
    return Packed(arrays, inputs=first.shape[1], form=form, order=order, activation=activation, held=held)


def _held(weight: Weight, tiles: Tiles) -> int:
    if not isinstance(weight, QuantizedMatrix):
        return 0
    sample = weight[:1].blocks()
    has_bytes = 1 in bit_planes(weight.form.bits) or sample.multipliers is not None or sample.minimums is not None
    return tiles.held[has_bytes]


def _quantized_arrays(parts: Sequence[QuantizedMatrix], device: torch.device, held: int) -> Arrays:
    inputs, (low, high) = parts[0].inputs, bit_planes(parts[0].form.bits)
    step = max(_BATCH_ITEMS // inputs, 1)
    batches = []
    for part in parts:
        for first in range(0, len(part), step):
            levels, *factors = (
                each if each is None else each.to(device) for each in part[first : first + step].blocks()
            )
            assert levels is not None
            levels = functional.pad(levels, (0, -inputs % CHUNK.value))
            batches.append([_words(levels, low, held), _words(levels >> low, high, held) if high else None, *factors])
    # Scales of different types join in one that holds both.
    return Arrays(*(None if pieces[0] is None else torch.cat(pieces) for pieces in zip(*batches, strict=True)))  # type: ignore[arg-type]


def _words(levels: torch.Tensor, bits: int, held: int) -> torch.Tensor:
    """The low bits of the levels, eight to a word, in the order that `kernels/weights.py` describes."""
    by_turn = levels.unflatten(1, (-1, 8 // held, 4, held // 2, 2))  # chunk, turn, thread, pair, half
    by_word = by_turn.permute(0, 1, 3, 5, 2, 4).flatten(1)
    in_a_byte = (by_word & (1 << bits) - 1).unflatten(1, (-1, 8 // bits))
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=levels.device)
    return torch.sum(in_a_byte << shifts, dim=2, dtype=torch.uint8).view(_WORD_TYPES[bits])


def address_tables(matrices: Sequence[TritonMatrix]) -> list[tuple[Packed, torch.Tensor]]:
    """For each form among some experts: one of them, and the [experts, arrays] addresses of those that have it."""
    tables: dict[Hashable, tuple[Packed, list[list[int]]]] = {}
    for expert, matrix in enumerate(matrices):
        (own,) = matrix.parts
        types = tuple(None if array is None else array.dtype for array in own.arrays)
        kind = own.form, types, None if own.order is None else tuple(own.order.tolist())
        if kind not in tables:
            tables[kind] = own, [[0] * len(own.arrays)] * len(matrices)
        tables[kind][1][expert] = [0 if array is None else array.data_ptr() for array in own.arrays]
    return [(own, torch.tensor(table, device=own.arrays.weights.device)) for own, table in tables.values()]
