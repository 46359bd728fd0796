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


@pytest.mark.parametrize("cores", ["2,3", "2, 3", "2-3,4", "2,3-5"])
def test_cores_may_be_listed_as_the_runtime_takes_them(cores):
    assert divide_cores(DeviceOptions(), DRAFT, {VISIBLE: cores}) == ({VISIBLE: "2"}, {VISIBLE: "3"})


@pytest.mark.parametrize("cores", ["3,5,6", "3,2", "5-2", "2,", "all"])
def test_cores_that_the_runtime_would_refuse_are_refused(cores):
    with pytest.raises(ConfigError, match="must name consecutive NeuronCores"):
        divide_cores(DeviceOptions(), DRAFT, {VISIBLE: cores})


def test_the_extra_takes_the_sdks_with_nxd_inference_and_neither_later_ones_nor_the_placeholders_on_pypi():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    wanted = {each.name: each.specifier for each in map(Requirement, project["optional-dependencies"]["neuron"])}
    versions = {  # the placeholder's, SDK 2.28's, SDK 2.31's, and a later one
        "neuronx-cc": ["1.0.post1", "2.23.6484.0", "2.26.6360.0", "2.27.5334.0"],
        "neuronx-distributed-inference": ["0.1.0", "0.8.16251", "0.10.18399", "0.11"],
        "torch-neuronx": ["1.0", "2.9.0.2.12.22436", "2.9.0.2.15.32035", "2.14.3.0.4527"],
    }
    assert all(list(wanted[name].filter(listed)) == listed[1:3] for name, listed in versions.items())
