"""A quantized matrix, in the one shape that every format maps to and every back end reads.

    weight = value(level) * scale * multiplier - offset * minimum

`span` inputs in a row share a scale and an offset, and `group` inputs a multiplier and a minimum. What a format lacks
is left out: its multipliers and minimums are then 1, and its offsets 0.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch

FP4_VALUES = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # E2M1's, doubled: the scales make up for it
TABLES = {  # the value of each level, by a form's `values`
    "fp4": FP4_VALUES,
    "nvfp4": FP4_VALUES,  # its multipliers are the bits of E4M3s
    "iq4": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
    "iq3": (*range(1, 16, 2), *range(-1, -16, -2)),  # its levels lie on `iq3_grid`; its multipliers are odd, up to 31
}
WHOLE_ROW = 1 << 30  # as a span

_BATCH_ITEMS = 1 << 20  # weights expanded at a time


@dataclass(frozen=True)
class Form:
    """What the numbers of a quantized matrix mean."""

    bits: int  # of a level, up to 8
    span: int  # a row's last span may be shorter
    zero: int = 0  # an integer level's value is level - zero
    values: Literal["integer", "fp8", "fp4", "nvfp4", "iq4", "iq3"] = "integer"  # or an E4M3's bits, or one of TABLES
    group: Literal[16, 32] = 32


class Blocks(NamedTuple):
    """Some rows of a matrix. Scales and offsets have a float type that holds them exactly."""

    levels: torch.Tensor  # [rows, inputs], uint8
    scales: torch.Tensor  # [rows, spans]
    multipliers: torch.Tensor | None = None  # [rows, groups], int8
    offsets: torch.Tensor | None = None  # [rows, spans]
    minimums: torch.Tensor | None = None  # [rows, groups], uint8

    @property
    def has_zero_points(self) -> bool:
        """Whether a weight is (level - minimum) * scale."""
        return self.offsets is self.scales and self.minimums is not None and self.multipliers is None


Q2_K = Form(2, 256, group=16)  # a multiplier and a minimum have 4 bits each, so that they can share a byte
NVFP4 = Form(4, WHOLE_ROW, values="nvfp4", group=16)


@dataclass(frozen=True, eq=False)
class QuantizedMatrix:
    """Rows are decoded when asked for, so that loading holds only a few at a byte for each weight."""

    kind: str  # as its format calls it, such as Q4_K
    form: Form
    rows: torch.Tensor  # [outputs]: each one's index, for `read`
    inputs: int
    read: Callable[[torch.Tensor], Blocks]
    order: torch.Tensor | None = None  # [inputs]: the input that each column of levels multiplies, if they are shuffled

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.inputs

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice | torch.Tensor) -> "QuantizedMatrix":
        return replace(self, rows=self.rows[rows])

    def blocks(self) -> Blocks:
        return self.read(self.rows)

    def expand(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        dense = torch.empty(self.shape, dtype=dtype)
        batch = max(1, _BATCH_ITEMS // self.inputs)
        columns = slice(None) if self.order is None else self.order
        for first in range(0, len(self), batch):
            dense[first : first + batch, columns] = expand(self.form, self[first : first + batch].blocks()).to(dtype)
        return dense


Weight = torch.Tensor | QuantizedMatrix  # [outputs, inputs]


Stack = Weight | list[Weight]  # or several, one below the other


def parts_of(stack: Stack) -> list[Weight]:
    return stack if isinstance(stack, list) else [stack]


def dense(stack: Stack, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """One tensor. What is quantized is expanded to `dtype`."""
    parts = [part.expand(dtype) if isinstance(part, QuantizedMatrix) else part for part in parts_of(stack)]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def expand(form: Form, blocks: Blocks) -> torch.Tensor:
    """[rows, inputs], float32, with the columns in their stored order."""
    inputs = blocks.levels.shape[1]

    def for_each_input(coarse: torch.Tensor, fine: torch.Tensor | None) -> torch.Tensor:
        factors = coarse.float().repeat_interleave(min(form.span, inputs), dim=1)[:, :inputs]
        return factors if fine is None else factors * fine.repeat_interleave(form.group, dim=1)[:, :inputs]

    multipliers = blocks.multipliers
    if form.values == "nvfp4" and multipliers is not None:
        multipliers = _from_fp8(multipliers)
    weights = _values(form, blocks.levels) * for_each_input(blocks.scales, multipliers)
    return weights if blocks.offsets is None else weights - for_each_input(blocks.offsets, blocks.minimums)


def _values(form: Form, levels: torch.Tensor) -> torch.Tensor:
    if form.values == "fp8":
        return _from_fp8(levels)
    if form.values in TABLES:
        return torch.tensor(TABLES[form.values], dtype=torch.float32)[levels.long()]
    return levels.float() - form.zero


def _from_fp8(bits: torch.Tensor) -> torch.Tensor:
    return bits.view(torch.float8_e4m3fn).float()
