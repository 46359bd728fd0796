"""`SamplingKernels` in torch's own operations.

The noise has the bits of `noise.gumbel`. The arithmetic is float32, since not every device has float64.
"""

from math import inf

import torch
from torch.nn import functional

from draftwire.engine.backends.torch.device_sampler import RowSettings
from draftwire.engine.sampling.draws import NO_TOKEN
from draftwire.engine.sampling.noise import MULTIPLIERS, UNIFORM_BITS

_WORD = 0xFFFFFFFF


def noisy_scores(logits: torch.Tensor, settings: RowSettings) -> torch.Tensor:
    temperature, farthest, top_p = settings.reals.split(1, dim=1)
    top_k, low, high = settings.integers.split(1, dim=1)
    is_noisy = temperature > 0
    scores = (logits - logits.amax(dim=1, keepdim=True)).div(temperature.where(is_noisy, 1.0))
    scores = scores.where(scores >= -farthest, -inf)  # which takes any NaN too
    if not settings.any_noisy:
        return scores

    ids = torch.arange(logits.shape[1], device=logits.device)
    if settings.any_truncated:
        ranked, order = scores.sort(dim=1, descending=True, stable=True)  # stable, so ties take the lowest id
        mass = ranked.masked_fill(ids >= top_k, -inf).exp().cumsum(dim=1)
        beyond = (functional.pad(mass[:, :-1], (1, 0), value=-1.0) >= top_p * mass[:, -1:]) & (top_p < 1)
        scores = scores.scatter(1, order, ranked.masked_fill(beyond | (ids >= top_k), -inf))
    bits = _mix32(_mix32(ids ^ low) + high & _WORD)
    uniforms = ((bits >> 32 - UNIFORM_BITS).float() + 0.5) / (1 << UNIFORM_BITS)
    return torch.where(is_noisy, scores - (-uniforms.log()).log(), scores)


def largest(scores: torch.Tensor, sharpness: torch.Tensor, count: int) -> list[torch.Tensor]:
    if count == 1:
        values, ids = scores.max(dim=1, keepdim=True)
    else:
        # Unlike topk, a stable sort says which of several equal scores comes first.
        padded = functional.pad(scores, (0, max(count - scores.shape[1], 0)), value=-inf)
        values, ids = (each[:, :count] for each in padded.sort(dim=1, descending=True, stable=True))
    totals = ((scores - values[:, :1]) * sharpness[:, None]).exp().sum(dim=1)
    return [ids.where(values > -inf, NO_TOKEN), values, totals]


def _mix32(values: torch.Tensor) -> torch.Tensor:
    """32-bit words held in int64, because torch has little unsigned arithmetic."""
    values = (values ^ values >> 16) * MULTIPLIERS[0] & _WORD
    values = (values ^ values >> 13) * MULTIPLIERS[1] & _WORD
    return values ^ values >> 16
