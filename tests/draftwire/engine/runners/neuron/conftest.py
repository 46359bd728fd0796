import pytest

from tests.support.neuron_stand_in import NeuronLlamaForCausalLM
from tests.support.runners import NEURONS, REAL_NEURONS, neuron_flags


@pytest.fixture(params=NEURONS)
def neuron(request, monkeypatch, tmp_path):
    """Gives a service's flags, for some fields of NeuronConfig."""

    def flags(**overrides):
        own = neuron_flags(request.param, monkeypatch, tmp_path / "cache", **overrides)
        return {**own, "private": True, "max_model_len": 128}

    return flags


@pytest.fixture(params=REAL_NEURONS)
def real_sdk(request, monkeypatch, tmp_path):
    """Gives a runner's flags, with NxD Inference itself."""
    return lambda **overrides: neuron_flags(request.param, monkeypatch, tmp_path / "cache", **overrides)


@pytest.fixture
def stand_in(monkeypatch, tmp_path):
    monkeypatch.setattr(NeuronLlamaForCausalLM, "compiled", [])
    return neuron_flags("neuron-stand-in", monkeypatch, tmp_path / "cache")
