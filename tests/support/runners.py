"""Every runner, loaded from flags as a service loads it."""

import json
from pathlib import Path

import pytest
import torch

from draftwire.engine.backends import selection
from draftwire.engine.loading import load_decoder
from draftwire.engine.weights.hub import ModelFiles
from draftwire.process.options import CapacityOptions, DeviceOptions
from tests.support import neuron_sources, neuron_stand_in
from tests.support.frozen_graph import FrozenGraph

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
needs_neuron = pytest.mark.skipif(not Path("/dev/neuron0").exists(), reason="there is no Neuron device")
needs_sources = pytest.mark.skipif(not neuron_sources.SOURCES, reason="NEURON_SDK_SOURCES is not set")

NEURONS = [
    "neuron-stand-in",
    pytest.param("neuron-sources", marks=needs_sources),
    pytest.param("neuron-device", marks=needs_neuron),
]


def neuron_flags(kind, monkeypatch, cache, **overrides):
    """The flags for one of NEURONS, which is made ready."""
    if kind == "neuron-stand-in":
        neuron_stand_in.install(monkeypatch)
    elif kind == "neuron-sources":
        neuron_sources.install()
        overrides |= {"on_cpu": True, "attn_kernel_enabled": False}
    return {"device": "neuron", "neuron_cache_dir": str(cache), "override_neuron_config": json.dumps(overrides)}


def freeze_graphs(monkeypatch):
    monkeypatch.setattr(selection, "choose_recorder", lambda options, device: FrozenGraph)


def load(folder, longest=128, sequences=4, drafter=False, **flags):
    capacity = CapacityOptions(max_model_len=longest, max_num_seqs=sequences)
    return load_decoder(ModelFiles(folder), DeviceOptions(threads=1, **flags), capacity, drafter=drafter)
