"""The kernels keep whatever the layers describe, in any mixture."""

import numpy as np
import torch

from draftwire.engine.backends.triton.triton_backend import TritonBackend
from draftwire.engine.runners.paged import PagedRunner
from tests.support.every_kind import every_kind, expected_logits, logits_at_once, logits_by_turns
from tests.support.triton_device import DEVICE, same_bits


def test_chunks_a_tree_and_a_cached_prefix_give_the_bits_of_one_pass():
    backend = TritonBackend(torch.float32, DEVICE)
    runner = PagedRunner(every_kind(backend), backend, 128)
    runner._storage.items.fill_(torch.nan)
    (logits, again), whole = logits_by_turns(runner), logits_at_once(runner)
    np.testing.assert_allclose(whole, expected_logits(), atol=1e-3)
    assert same_bits(logits, whole) and same_bits(again, whole[32:])
