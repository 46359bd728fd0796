"""IQ3_S's grid. Four neighbouring weights have one of its 512 rows as their magnitudes, so 9 bits name them all.

A level is 3 bits of magnitude under a sign. Keeping all 4 bits would take a fifth more memory than the file.
"""

from functools import cache

import torch
from gguf.quants import IQ3_S

_MAGNITUDES = 0x07070707


@cache
def grid() -> torch.Tensor:
    """[512, 4], uint8: the magnitudes of each row, as levels."""
    IQ3_S.init_grid()  # type: ignore[no-untyped-call]
    return (torch.tensor(IQ3_S.grid).reshape(-1, 4) // 2).to(torch.uint8)


def grid_levels(rows: torch.Tensor) -> torch.Tensor:
    """From [..., quads] of row numbers to [..., 4 * quads] of levels without signs."""
    quads = grid().view(torch.int32).flatten()
    return quads.index_select(0, rows.flatten()).view(rows.shape).view(torch.uint8)


def grid_rows(levels: torch.Tensor) -> torch.Tensor:
    """The other way, in int32. Signs are ignored."""
    keys = _keys(levels)
    return _rows_by_key().to(levels.device).index_select(0, keys.flatten()).view(keys.shape)


def _keys(levels: torch.Tensor) -> torch.Tensor:
    """A number of 16 bits for each four magnitudes."""
    quads = levels.contiguous().view(torch.int32) & _MAGNITUDES
    return (quads | quads >> 12) & 0xFFFF


@cache
def _rows_by_key() -> torch.Tensor:
    rows = torch.zeros(1 << 16, dtype=torch.int32)
    rows[_keys(grid()).flatten()] = torch.arange(len(grid()), dtype=torch.int32)
    return rows
