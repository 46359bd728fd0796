"""An indexer's choice of blocks, in torch."""

import numpy as np
import torch
from numpy.typing import NDArray

from draftwire.engine.backends.torch.transfer import upload
from draftwire.engine.models.layers.ops import IndexerShape


def hidden_slots(
    queries: torch.Tensor,
    keys: torch.Tensor,
    positions: NDArray[np.intp],
    visible: NDArray[np.bool_],
    shape: IndexerShape,
) -> torch.Tensor:
    """[rows, slots], for one sequence.

    Queries are [rows, heads, size], keys [slots, size], positions [slots], and what each row could see [rows, slots].
    """
    ends = np.flatnonzero((positions + 1) % shape.block == 0)
    if len(ends) <= shape.chosen:
        return keys.new_zeros(visible.shape, dtype=torch.bool)
    parts = ends, visible[:, ends], positions // shape.block
    end_slots, is_own, block_of = (upload(torch.from_numpy(part), keys.device) for part in parts)
    scores = (queries.float() @ keys[end_slots].float().T).relu().sum(dim=1)
    # In a tree, several slots end the same block, of which a row sees one at most.
    by_block = scores.new_full((len(scores), int(positions.max()) // shape.block + 1), -torch.inf)
    by_block.scatter_reduce_(1, block_of[end_slots].expand_as(scores), scores.masked_fill(~is_own, -torch.inf), "amax")
    best = by_block.argsort(dim=1, descending=True, stable=True)[:, : shape.chosen]
    return (by_block > -torch.inf).scatter(1, best, False)[:, block_of]
