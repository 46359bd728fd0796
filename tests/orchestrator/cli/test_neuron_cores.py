import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from draftwire.errors import ConfigError
from draftwire.process.options import DeviceOptions
from orchestrator.cli.neuron_cores import divide_cores

VISIBLE = "NEURON_RT_VISIBLE_CORES"
TARGET, DRAFT = DeviceOptions(tensor_parallel_size=8), DeviceOptions(device="neuron")


def test_two_neuron_services_get_separate_cores():
    assert divide_cores(TARGET, DRAFT, {}) == ({VISIBLE: "0-7"}, {VISIBLE: "8"})
    assert divide_cores(TARGET, DRAFT, {VISIBLE: "16-31"}) == ({VISIBLE: "16-23"}, {VISIBLE: "24"})
    assert divide_cores(TARGET, DeviceOptions(), {VISIBLE: "0-7"}) == ({}, {})
    with pytest.raises(ConfigError, match="need a range of 9 NeuronCores"):
        divide_cores(TARGET, DRAFT, {VISIBLE: "0-7"})


def test_the_placeholders_on_pypi_do_not_satisfy_the_extra():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    wanted = {each.name: each.specifier for each in map(Requirement, project["optional-dependencies"]["neuron"])}
    placeholders = {"neuronx-cc": "1.0.post1", "neuronx-distributed-inference": "0.1.0", "torch-neuronx": "1.0"}
    assert not any(version in wanted[name] for name, version in placeholders.items())
