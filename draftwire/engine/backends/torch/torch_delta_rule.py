"""Linear attention in torch. The steps of many rows are solved together, for a chain and for a tree alike."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from draftwire.engine.backends.torch.torch_cache import ancestry
from draftwire.engine.backends.torch.torch_recurrence import RecurrentRows
from draftwire.engine.backends.torch.transfer import upload
from draftwire.engine.models.layers.ops import DeltaRule


def delta_rule(rows: RecurrentRows, rule: DeltaRule) -> torch.Tensor:
    """[rows, value_heads * value_size]."""
    inputs, size = _step_inputs(rows, rule), rule.shape.value_size

    def steps(state: torch.Tensor, own: slice, parents: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor]:
        outputs, matrix = _steps(rule, state[..., :size], parents, *(each[:, own] for each in inputs))
        return outputs.transpose(0, 1).flatten(1), functional.pad(matrix, (0, state.shape[-1] - size))

    return rows.step_through(steps)


def _step_inputs(rows: RecurrentRows, rule: DeltaRule) -> list[torch.Tensor]:
    """Queries, keys, values, strengths and log decays: each [value_heads, rows, width]."""
    shape = rule.shape
    channels = rows.windows()[..., : shape.channels]
    convolved = (channels * rule.convolution[:, None]).sum(dim=0)
    mixed = functional.silu(convolved + rule.mamba.bias if rule.mamba else convolved)
    pairs, values = mixed.tensor_split([2 * shape.key_heads * shape.key_size], dim=1)
    pairs = pairs.unflatten(1, (2, shape.key_heads, -1)).repeat_interleave(shape.value_heads // shape.key_heads, dim=2)
    lengths = functional.softplus(rows.inputs[:, -shape.value_heads :] + rule.offsets)
    if rule.mamba:
        (queries, keys), strengths = pairs.unbind(1), lengths
    else:
        queries, keys = (pairs * (pairs.square().sum(dim=-1, keepdim=True) + 1e-6).rsqrt()).unbind(1)
        queries, strengths = (
            queries / shape.key_size**0.5,
            rows.inputs[:, shape.channels : -shape.value_heads].sigmoid(),
        )
    parts, gates = (queries, keys, values.unflatten(1, (shape.value_heads, -1))), (strengths, -rule.rates * lengths)
    return [each.transpose(0, 1) for each in (*parts, *(gate[..., None] for gate in gates))]


def _steps(
    rule: DeltaRule, matrix: torch.Tensor, parents: Sequence[int], *inputs: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The [heads, rows, value_size] outputs of a tree that starts from `matrix`, and its last row's matrix.

    What a row writes depends linearly on what its ancestors wrote, and they come first: a triangular system.
    """
    queries, keys, values, strengths, log_decays = inputs
    sees = upload(torch.from_numpy(ancestry(parents)), matrix.device)
    faded = sees.float() @ log_decays
    left = faded.exp()  # of `matrix`, at each row
    fading = (faded - faded.mT).masked_fill(~sees, -torch.inf).exp()  # of what each ancestor wrote
    if rule.mamba:
        written, skipped = strengths * values, rule.mamba.skips[:, None, None] * values
    else:
        mixing, wanted = strengths * fading * (keys @ keys.mT), strengths * (values - left * (keys @ matrix))
        written = torch.linalg.solve_triangular(mixing, wanted, upper=False, unitriangular=True)
        skipped = torch.zeros_like(values)
    outputs = left * (queries @ matrix) + (fading * (queries @ keys.mT)) @ written + skipped
    return outputs, left[:, -1:] * matrix + (keys * fading[:, -1, :, None]).mT @ written
