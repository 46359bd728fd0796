"""From a checkpoint's weights to the arrays that the kernels read. Quantized ones stay quantized."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby
from typing import cast

import torch
from torch.nn import functional

from draftwire.engine.backends.torch.transfer import upload_ids
from draftwire.engine.backends.triton.kernels.weights import ALIGNMENT, CHUNK, Arrays, Packed, look_up
from draftwire.engine.backends.triton.tiles import Tiles
from draftwire.engine.models.layers.ops import Activation
from draftwire.engine.weights import iq3_grid
from draftwire.engine.weights.quantized import NVFP4, Q2_K, Blocks, Form, QuantizedMatrix, Weight, dense

_BATCH_ITEMS = 1 << 24  # levels that are unpacked at a time
_WORD_TYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by the bits of a level


@dataclass(frozen=True)
class TritonMatrix:
    parts: Sequence[Packed]  # one below the other, where they are stored in different forms
    activation: Activation | None = None  # that joins two such parts, a gate and its other half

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
        sample = weight[:1].blocks()
        return weight.form, tuple(None if each is None else each.dtype for each in sample), order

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
    if isinstance(parts[0], QuantizedMatrix):
        packed = _quantized(cast(Sequence[QuantizedMatrix], parts), dtype, device, tiles)
    else:
        weights = dense([part.to(device, dtype, copy=True) for part in cast(Sequence[torch.Tensor], parts)])
        packed = Packed(Arrays(weights), inputs=weights.shape[1])
    arrays = packed.arrays._replace(bias=None if bias is None else bias.to(device, torch.float32, copy=True))

    def arranged(name: str, array: torch.Tensor) -> torch.Tensor:
        if activation:
            array = torch.stack(array.chunk(2), dim=1).flatten(0, 1)
        if name in Blocks._fields:
            array = functional.pad(array.T, (0, -len(array) % ALIGNMENT.value))
        return array.contiguous()

    arrays = Arrays(**{name: arranged(name, array) for name, array in arrays._asdict().items() if array is not None})
    return replace(packed, arrays=arrays, activation=activation)


def _quantized(parts: Sequence[QuantizedMatrix], dtype: torch.dtype, device: torch.device, tiles: Tiles) -> Packed:
    first = parts[0]
    form, sample = first.form, first[:1].blocks()
    planes, narrow = _bit_planes(form, sample), _is_narrow(form, sample, dtype)
    held = tiles.held[1 in planes or sample.multipliers is not None or sample.minimums is not None]
    step = max(_BATCH_ITEMS // first.inputs, 1)
    batches = []
    for part in parts:
        for top in range(0, len(part), step):
            blocks = part[top : top + step].blocks()
            if narrow and blocks.has_zero_points:
                blocks = blocks._replace(offsets=None)
            blocks = Blocks._make(None if each is None else each.to(device) for each in blocks)
            batches.append(_arrays(form, blocks, planes, held))
    return Packed(
        Arrays._make(None if pieces[0] is None else torch.cat(pieces) for pieces in zip(*batches, strict=True)),
        inputs=first.inputs,
        form=form,
        order=None if first.order is None else first.order.to(device, torch.int64),
        held=held,
        planes=planes,
        narrow=narrow,
        grid=_grid_on(device) if form.values == "iq3" else None,
    )


def _bit_planes(form: Form, sample: Blocks) -> tuple[int, int]:
    """The widths of a level's low and high parts. Eight of either fill an integer type."""
    if form.bits > 6:
        return 8, 0
    if form.bits < 4 and sample.multipliers is not None:  # without them, 4 bits may be narrow, which is faster
        return 2, form.bits - 2
    return 4, max(form.bits - 4, 0)


def _is_narrow(form: Form, sample: Blocks, dtype: torch.dtype) -> bool:
    """Whether each weight is one product of two numbers that a 16-bit `dtype` holds exactly."""
    if dtype.itemsize != 2 or form.bits > 4:
        return False
    if form == NVFP4:
        return True
    has_one_factor = sample.multipliers is None and (sample.offsets is None or sample.has_zero_points)
    return form.values in ("integer", "fp4") and sample.scales.dtype == dtype and has_one_factor


def _arrays(form: Form, blocks: Blocks, planes: tuple[int, int], held: int) -> Arrays:
    levels, scales, multipliers, offsets, minimums = blocks
    levels, (low, high) = functional.pad(levels, (0, -levels.shape[1] % CHUNK.value)), planes
    if form.values == "iq3":
        return Arrays(_grid_bytes(levels), None, scales, multipliers)
    if form == Q2_K and multipliers is not None and minimums is not None:
        multipliers, minimums = multipliers.view(torch.uint8) | minimums << 4, None
    high_bits = _words(levels >> low, high, held) if high else None
    return Arrays(_words(levels, low, held), high_bits, scales, multipliers, offsets, minimums)


@cache
def _grid_on(device: torch.device) -> torch.Tensor:
    return (2 * iq3_grid.grid() + 1).view(torch.int32).flatten().to(device)


def _grid_bytes(levels: torch.Tensor) -> torch.Tensor:
    """IQ3_S's rows, as `_grid_values` reads them."""
    rows = iq3_grid.grid_rows(levels)
    return torch.cat([rows.to(torch.uint8), _bytes(levels >> 3, 1), _bytes((rows >> 8).to(torch.uint8), 1)], dim=1)


def _words(levels: torch.Tensor, bits: int, held: int) -> torch.Tensor:
    """The low bits of the levels, eight to a word, in the order that `kernels/weights.py` describes."""
    by_turn = levels.unflatten(1, (-1, 8 // held, 4, held // 2, 2))  # chunk, turn, thread, pair, half
    return _bytes(by_turn.permute(0, 1, 3, 5, 2, 4).flatten(1), bits).view(_WORD_TYPES[bits])


def _bytes(numbers: torch.Tensor, bits: int) -> torch.Tensor:
    """The low bits of each, from a byte's lowest bit up."""
    in_a_byte = (numbers & (1 << bits) - 1).unflatten(1, (-1, 8 // bits))
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=numbers.device)
    return torch.sum(in_a_byte << shifts, dim=2, dtype=torch.uint8)


Addresses = list[tuple[Packed, torch.Tensor]]  # for each form: one matrix, and the [experts, arrays] addresses of all


class ExpertTables:
    """Where the kernels find one matrix of each expert."""

    def __init__(self, matrices: Sequence[TritonMatrix]) -> None:
        pairs = {expert: each for expert, each in enumerate(matrices) if each.activation}
        whole = {expert: each.parts[0] for expert, each in enumerate(matrices) if not each.activation}
        self.whole = _addresses(whole, len(matrices))
        # Of those whose gate differs in form from its other half
        self.gates = _addresses({expert: each.parts[0] for expert, each in pairs.items()}, len(matrices))
        self.ups = _addresses({expert: each.parts[1] for expert, each in pairs.items()}, len(matrices))
        self.activation = next((each.activation for each in pairs.values()), None)


def _addresses(matrices: Mapping[int, Packed], experts: int) -> Addresses:
    tables: dict[Hashable, tuple[Packed, list[list[int]]]] = {}
    for expert, own in matrices.items():
        types = tuple(None if array is None else array.dtype for array in own.arrays)
        kind = own.form, types, None if own.order is None else tuple(own.order.tolist())
        if kind not in tables:
            tables[kind] = own, [[0] * len(own.arrays)] * experts
        tables[kind][1][expert] = [0 if array is None else array.data_ptr() for array in own.arrays]
    return [(own, torch.tensor(table, device=own.arrays.weights.device)) for own, table in tables.values()]
