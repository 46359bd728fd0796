"""Which hidden states a drafter wants, and the form in which they travel."""

from dataclasses import dataclass
from enum import IntEnum
from math import prod

from draftwire.errors import require

FINAL_NORM = -1  # the tap after the final norm; the others are layer numbers
ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}


class Rows(IntEnum):
    NONE = 0
    LAST = 1
    ALL = 2


@dataclass(frozen=True)
class HiddenStateIndices:
    """`taps` are ascending layer numbers, then `FINAL_NORM` if it is wanted."""

    taps: tuple[int, ...] = ()
    rows: Rows = Rows.NONE
    sparse_final_norm: bool = False  # that tap is read only where the target chose a token, and so not in a prompt

    def validate(self, layers: int) -> None:
        numbered = [tap for tap in self.taps if tap != FINAL_NORM]
        require(numbered == sorted(set(numbered)), f"hidden-state layers {numbered} must ascend")
        require(
            all(0 <= tap <= layers for tap in numbered),
            f"hidden-state layers {numbered} do not all exist in a target of {layers} layers",
        )
        require(self.taps or not self.rows, "hidden-state rows are asked for, but no layers")
        require(self.rows or not self.taps, "hidden-state layers are asked for, but no rows")


NO_STATES = HiddenStateIndices()


@dataclass(frozen=True)
class HiddenStates:
    """Consecutive positions from `start`, as bytes that only the two services read."""

    start: int
    shape: tuple[int, ...]  # rows, taps, width
    dtype: str
    data: bytes

    @property
    def end(self) -> int:
        return self.start + self.shape[0]

    def validate(self, taps: int, width: int) -> None:
        require(
            self.shape[1:] == (taps, width) and self.shape[0] > 0,
            f"hidden states have shape {list(self.shape)}, but the drafter reads [rows, {taps}, {width}]",
        )
        require(self.dtype in ITEM_BYTES, "hidden states have no known dtype")
        expected = prod(self.shape) * ITEM_BYTES[self.dtype]
        require(len(self.data) == expected, f"hidden states have {len(self.data)} bytes, not {expected}")
