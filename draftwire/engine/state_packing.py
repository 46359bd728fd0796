"""Hidden states to bytes and back."""

import torch

from draftwire.hidden_states import HiddenStates


def pack_states(start: int, states: torch.Tensor, dtype: str) -> HiddenStates:
    """From [rows, taps, width]."""
    limit = torch.finfo(getattr(torch, dtype)).max  # a few residuals are too large for float16
    values = states.float().clamp(-limit, limit).to("cpu", getattr(torch, dtype)).contiguous()
    return HiddenStates(start, tuple(values.shape), dtype, values.view(torch.uint8).numpy().tobytes())


def unpack_states(states: HiddenStates) -> torch.Tensor:
    """[rows, taps * width]."""
    return torch.frombuffer(bytearray(states.data), dtype=getattr(torch, states.dtype)).view(states.shape[0], -1)
