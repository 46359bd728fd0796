"""Every runner, loaded from flags as a service loads it."""

import json
from pathlib import Path

import pytest
import torch

from draftwire.engine.backends import neuron_platform, selection
from draftwire.engine.backends.neuron_platform import has_native_pytorch
from draftwire.engine.loading import load_decoder
from draftwire.engine.weights.hub import ModelFiles
from draftwire.process.options import CapacityOptions, DeviceOptions
from tests.support import neuron_sources, neuron_stand_in
from tests.support.frozen_graph import FrozenGraph

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
HAS_NEURON = Path("/dev/neuron0").exists()
IS_NATIVE = HAS_NEURON and has_native_pytorch()
needs_neuron = pytest.mark.skipif(IS_NATIVE or not HAS_NEURON, reason="there is no Neuron device with NxD Inference")
needs_native = pytest.mark.skipif(not IS_NATIVE, reason="there is no Neuron device with native PyTorch")
needs_sources = pytest.mark.skipif(not neuron_sources.SOURCES, reason="NEURON_SDK_SOURCES is not set")

REAL_NEURONS = [pytest.param("neuron-sources", marks=needs_sources), pytest.param("neuron-device", marks=needs_neuron)]
NEURONS = ["neuron-stand-in", *REAL_NEURONS]


def neuron_flags(kind, monkeypatch, cache, **overrides):
    """The flags for one of NEURONS, which is made ready."""
    if kind == "neuron-stand-in":
        neuron_stand_in.install(monkeypatch)
    elif kind == "neuron-sources":
        neuron_sources.install()
    flags = {"device": "neuron", "runner": "neuron", "neuron_cache_dir": str(cache)}
    return {**flags, "override_neuron_config": json.dumps(overrides)}


def static_flags(monkeypatch):
    """The flags for the runner of native PyTorch on Neuron, which then takes the CPU for that device."""
    for module in (selection, neuron_platform):
        monkeypatch.setattr(module, "is_neuron", lambda device: True)
    return {"device": "cpu", "runner": "torch"}


def freeze_graphs(monkeypatch):
    monkeypatch.setattr(selection, "choose_recorder", lambda options, device: FrozenGraph)


def load(folder, longest=128, sequences=4, drafter=False, head=None, nodes=None, **flags):
    capacity = CapacityOptions(max_model_len=longest, max_num_seqs=sequences)
    device = DeviceOptions(threads=1, **flags)
    return load_decoder(ModelFiles(folder), device, capacity, drafter=drafter, max_nodes=nodes, fused_draft_model=head)
