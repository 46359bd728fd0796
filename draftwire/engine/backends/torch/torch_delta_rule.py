"""Linear attention in torch. The steps of many rows are solved together, for a chain and for a tree alike."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch.nn import functional

from draftwire.engine.backends.torch.torch_cache import ancestry
from draftwire.engine.backends.torch.transfer import upload
from draftwire.engine.models.layers.layout import RecurrentState, Span
from draftwire.engine.models.layers.ops import DeltaRule

_CHUNK = 64  # rows of a chain that are solved together, at a cost that grows with the square of this


def delta_rule(x: torch.Tensor, rule: DeltaRule, span: Span) -> torch.Tensor:
    """From one span's [rows, inputs] to its [rows, value_heads * value_size]. Rows are numbered as in `Recurrence`."""
    own, history, values = span.recurrence, rule.shape.taps - 1, rule.shape.value_size
    assert own
    rows = torch.cat([own.before.recent[:, rule.layer], x])
    chain_end = len(rows) - len(span.parents)
    parents = [*range(-1, chain_end - 1), *(chain_end + parent for parent in span.parents)]
    inputs = _step_inputs(rows, parents, rule)

    def keep(state: RecurrentState, matrix: torch.Tensor, chain_end: int, end: int) -> None:
        state.matrices[rule.layer, ..., :values] = matrix
        state.recent[:, rule.layer] = rows[chain_end - history : end]

    matrix, outputs = own.before.matrices[rule.layer, ..., :values], []
    for start, stop in pairwise(sorted({*range(history, chain_end, _CHUNK), own.stored_at or chain_end, chain_end})):
        chunk = (each[:, start - history : stop - history] for each in inputs)
        output, matrix = _steps(matrix, range(-1, stop - start - 1), *chunk)
        outputs.append(output)
        if own.stored and stop == own.stored_at:
            keep(own.stored, matrix, stop, stop)
    if span.parents:
        outputs.append(_steps(matrix, span.parents, *(each[:, chain_end - history :] for each in inputs))[0])
    keep(own.after, matrix, chain_end, len(rows))
    return torch.cat(outputs, dim=1)[:, -span.rows :].transpose(0, 1).flatten(1)


def _step_inputs(rows: torch.Tensor, parents: Sequence[int], rule: DeltaRule) -> list[torch.Tensor]:
    """Queries, keys, values, strengths and log decays: each [value_heads, rows past the history, width]."""
    shape = rule.shape
    windows = [list(range(shape.taps - 1, len(rows)))]
    for _ in range(shape.taps - 1):
        windows.insert(0, [parents[row] for row in windows[0]])
    channels = rows[:, : shape.channels][upload(torch.tensor(windows), rows.device)]
    mixed = functional.silu((channels * rule.convolution[:, None]).sum(dim=0))
    pairs, values = mixed.tensor_split([2 * shape.key_heads * shape.key_size], dim=1)
    pairs = pairs.unflatten(1, (2, shape.key_heads, -1))
    pairs = pairs * (pairs.square().sum(dim=-1, keepdim=True) + 1e-6).rsqrt()
    queries, keys = pairs.repeat_interleave(shape.value_heads // shape.key_heads, dim=2).unbind(1)
    strengths, decays = rows[shape.taps - 1 :, shape.channels :].chunk(2, dim=1)
    gates = strengths.sigmoid(), -rule.rates * functional.softplus(decays + rule.offsets)
    parts = queries / shape.key_size**0.5, keys, values.unflatten(1, (shape.value_heads, -1))
    return [each.transpose(0, 1) for each in (*parts, *(gate[..., None] for gate in gates))]


def _steps(matrix: torch.Tensor, parents: Sequence[int], *inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The [heads, rows, value_size] outputs of a tree that starts from `matrix`, and its last row's matrix.

    What a row writes depends linearly on what its ancestors wrote, and they come first: a triangular system.
    """
    queries, keys, values, strengths, log_decays = inputs
    sees = upload(torch.from_numpy(ancestry(parents)), matrix.device)
    faded = sees.float() @ log_decays
    left = faded.exp()  # of `matrix`, at each row
    fading = (faded - faded.mT).masked_fill(~sees, -torch.inf).exp()  # of what each ancestor wrote
    written = torch.linalg.solve_triangular(
        strengths * fading * (keys @ keys.mT),
        strengths * (values - left * (keys @ matrix)),
        upper=False,
        unitriangular=True,
    )
    outputs = left * (queries @ matrix) + (fading * (queries @ keys.mT)) @ written
    return outputs, left[:, -1:] * matrix + (keys * fading[:, -1, :, None]).mT @ written
