"""The sampler's last steps, from temperature on, for many rows at once and without leaving the device.

The noise has the bits of `noise.gumbel`. The arithmetic is float32, since not every device has float64.
"""

from collections.abc import Sequence
from math import inf, log

import torch
from torch.nn import functional

from draftwire.engine.backends.torch.transfer import upload
from draftwire.engine.runner import Draw
from draftwire.engine.sampling.noise import MULTIPLIERS, UNIFORM_BITS, noise_key

_WORD = 0xFFFFFFFF
_COLDEST = 1e-30  # a temperature that float32 can still divide by


def draw_tokens(logits: torch.Tensor, draws: Sequence[Draw]) -> torch.Tensor:
    """From [rows, vocabulary] to [rows] tokens, which are -1 where the logits are not finite."""
    logits = logits.float()
    best = logits.amax(dim=1, keepdim=True)
    if any(draw.params.temperature for draw in draws):
        logits = _perturb(logits - best, draws)
    return logits.argmax(dim=1).masked_fill(~best[:, 0].isfinite(), -1)


def _perturb(behind: torch.Tensor, draws: Sequence[Draw]) -> torch.Tensor:
    """From [rows, vocabulary] distances to each row's best logit, to the scores whose largest is the token."""
    device, size = behind.device, behind.shape[1]
    rows = [(draw.params, position) for draw in draws for position in draw.positions]
    reals = [
        (max(p.temperature, _COLDEST), log(p.min_p) if p.min_p else -inf, p.top_p if p.top_p < 1 else 2.0)
        for p, _ in rows
    ]
    integers = [(p.temperature > 0, p.top_k or size, *noise_key(p.seed, position)) for p, position in rows]
    temperature, floor, top_p = upload(torch.tensor(reals, dtype=torch.float32), device).split(1, dim=1)
    noisy, top_k, low, high = upload(torch.tensor(integers), device).split(1, dim=1)
    ids = torch.arange(size, device=device)

    scores = behind / temperature
    scores = scores.masked_fill(scores < floor, -inf)
    if any(draw.params.top_k or draw.params.top_p < 1 for draw in draws):
        ranked, order = scores.sort(dim=1, descending=True, stable=True)  # stable, so ties take the lowest id
        mass = ranked.masked_fill(ids >= top_k, -inf).exp().cumsum(dim=1)
        beyond = functional.pad(mass[:, :-1], (1, 0), value=-1.0) >= top_p * mass[:, -1:]
        scores = scores.scatter(1, order, ranked.masked_fill(beyond | (ids >= top_k), -inf))
    bits = _mix32(_mix32(ids ^ low) + high & _WORD)
    uniforms = ((bits >> 32 - UNIFORM_BITS).float() + 0.5) / (1 << UNIFORM_BITS)
    return torch.where(noisy > 0, scores - (-uniforms.log()).log(), behind)


def _mix32(values: torch.Tensor) -> torch.Tensor:
    """32-bit words held in int64, because torch has little unsigned arithmetic."""
    values = (values ^ values >> 16) * MULTIPLIERS[0] & _WORD
    values = (values ^ values >> 13) * MULTIPLIERS[1] & _WORD
    return values ^ values >> 16
