"""The Triton runner, with real graphs on a GPU, and frozen ones in the interpreter."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from draftwire.engine.backends.torch.torch_steps import CudaGraphs
from draftwire.engine.backends.triton.launching import handing_launches_to
from draftwire.engine.backends.triton.triton_backend import TritonBackend
from draftwire.engine.runner import Segment
from draftwire.engine.runners.paged import PagedRunner
from tests.support.frozen_graph import FrozenGraph
from tests.support.models import load_network
from tests.support.triton_device import DEVICE


class FrozenKernels(FrozenGraph):
    """A launch is frozen as any operation is: its grid, its scalars and the tensors from outside."""

    def __init__(self, step):
        with handing_launches_to(self._keep):
            super().__init__(step)

    def _keep(self, launch):
        self._operations.append((partial(_relaunch, launch), (launch.arguments, {}), []))


def _relaunch(launch, *arguments):
    with _disable_current_modes():
        replace(launch, arguments=arguments).run()
    return []


def new_recorder():
    return FrozenKernels if DEVICE == "cpu" else CudaGraphs(torch.device(DEVICE))


def triton_runner(folder, dtype=torch.float32, slots=1024, recorder=None):
    """Its cache starts full of NaN, as a GPU's may."""
    backend = TritonBackend(dtype, DEVICE, recorder)
    runner = PagedRunner(load_network(folder, backend), backend, slots)
    runner._storage.items.fill_(torch.nan)
    return runner


def logits_of_pass(runner, *segments):
    return runner.run(segments).logits.cpu().numpy()


def one_by_one(runner, sequence, tokens):
    return np.concatenate([logits_of_pass(runner, Segment(sequence, [token], outputs=1)) for token in tokens])
