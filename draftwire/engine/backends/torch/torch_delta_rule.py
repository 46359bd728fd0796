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
        outputs, matrix = _steps(state[..., :size], parents, *(each[:, own] for each in inputs))
        return outputs.transpose(0, 1).flatten(1), functional.pad(matrix, (0, state.shape[-1] - size))

    return rows.step_through(steps)


def _step_inputs(rows: RecurrentRows, rule: DeltaRule) -> list[torch.Tensor]:
    """Queries, keys, values, strengths and log decays: each [value_heads, rows, width]."""
    shape = rule.shape
    channels = rows.windows()[..., : shape.channels]
    mixed = functional.silu((channels * rule.convolution[:, None]).sum(dim=0))
    pairs, values = mixed.tensor_split([2 * shape.key_heads * shape.key_size], dim=1)
    pairs = pairs.unflatten(1, (2, shape.key_heads, -1))
    pairs = pairs * (pairs.square().sum(dim=-1, keepdim=True) + 1e-6).rsqrt()
    queries, keys = pairs.repeat_interleave(shape.value_heads // shape.key_heads, dim=2).unbind(1)
    strengths, decays = rows.inputs[:, shape.channels :].chunk(2, dim=1)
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
