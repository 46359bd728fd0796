"""Hidden states to bytes and back."""

from collections.abc import Mapping, Sequence

import torch

from draftwire.engine.backends.torch.transfer import Downloads
from draftwire.hidden_states import HiddenStates


def pack_states(start: int, states: torch.Tensor, dtype: str) -> HiddenStates:
    """From [rows, taps, width]."""
    limit = torch.finfo(getattr(torch, dtype)).max  # a few residuals are too large for float16
    values = states.float().clamp(-limit, limit).to(getattr(torch, dtype)).cpu().contiguous()
    return HiddenStates(start, tuple(values.shape), dtype, values.view(torch.uint8).numpy().tobytes())


def pack_rows(
    taps: Mapping[int, torch.Tensor], chosen: Mapping[int, Sequence[int]], starts: Sequence[int], dtype: str
) -> list[HiddenStates]:
    """The chosen rows, counted from the end, of sequences that have the same taps. Only those leave the device."""
    if isinstance(taps, Downloads):
        whole = pack_states(0, taps.select(chosen), dtype)
    else:
        whole = pack_states(0, torch.cat([taps[sequence][list(rows)] for sequence, rows in chosen.items()]), dtype)
    row_bytes, end, packed = len(whole.data) // whole.shape[0], 0, []
    for start, rows in zip(starts, chosen.values(), strict=True):
        first, end = end, end + len(rows) * row_bytes
        packed.append(HiddenStates(start, (len(rows), *whole.shape[1:]), dtype, whole.data[first:end]))
    return packed


def unpack_states(states: HiddenStates) -> torch.Tensor:
    """[rows, taps * width]."""
    return torch.frombuffer(bytearray(states.data), dtype=getattr(torch, states.dtype)).view(states.shape[0], -1)
