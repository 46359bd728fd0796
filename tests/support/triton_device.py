"""Where the Triton kernels run in this process, if anywhere."""

import numpy as np
import torch

from draftwire.engine.backends.triton_choice import is_interpreted

CAN_RUN = is_interpreted() or torch.cuda.is_available()
DEVICE = "cpu" if is_interpreted() else "cuda"
FLAGS = {"runner": "triton", "device": DEVICE, "kv_cache_memory_bytes": 1 << 24, "pass_timeout": 600}
PATIENT = {"draft_timeout": 600}  # for an orchestrator, since a first proposal may have to compile or be interpreted


def same_bits(actual, expected):
    assert actual.shape == expected.shape and np.isfinite(expected).all()
    return np.array_equal(actual.view(np.uint32), expected.view(np.uint32))
