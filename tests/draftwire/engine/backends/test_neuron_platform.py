"""The choice between NxD Inference and native PyTorch."""

from importlib import metadata

import pytest

from draftwire.engine.backends import neuron_platform
from draftwire.engine.backends.selection import wants_neuron
from draftwire.errors import ConfigError
from draftwire.process.options import DeviceOptions

NXD = {"torch-neuronx": "2.9.0.2.15.32035", "neuronx-distributed-inference": "0.10.18399"}
NATIVE = {"torch-neuronx": "2.14.3.0.4527"}


@pytest.fixture
def choose(monkeypatch, tmp_path):
    def runner(chip, installed, **flags):
        def version(package):
            if package not in installed:
                raise metadata.PackageNotFoundError(package)
            return installed[package]

        (tmp_path / "instance_type").write_text(f"{chip}\n")
        monkeypatch.setattr(neuron_platform, "_CHIP_FILE", tmp_path / "instance_type")
        monkeypatch.setattr(metadata, "version", version)
        monkeypatch.delenv("NEURON_PLATFORM_TARGET_OVERRIDE", raising=False)
        return "neuron" if wants_neuron(DeviceOptions(**flags), "neuron") else "torch"

    return runner


@pytest.mark.parametrize(
    ("chip", "installed", "runner"),
    [
        ("Inf2", NXD, "neuron"),
        ("Trn1", NATIVE, "neuron"),
        ("Trn2", NATIVE, "torch"),
        ("Trn3", NXD | NATIVE, "torch"),
        ("", NXD, "neuron"),
        ("", NATIVE, "torch"),
    ],
)
def test_the_runner_follows_from_the_chip_and_what_is_installed(choose, chip, installed, runner):
    assert choose(chip, installed) == runner


def test_nxd_inference_on_a_later_chip_is_used_with_a_warning_or_on_request(choose, caplog):
    assert choose("Trn2", NXD) == choose("Trn2", NXD) == choose("Trn2", NATIVE, runner="neuron") == "neuron"
    assert caplog.text.count("no longer supports NxD Inference on trn2") == 1


@pytest.mark.parametrize(("chip", "remedy"), [("Trn2", r"draftwire\[neuron-native\]"), ("Inf1", "use Inf2")])
def test_a_chip_that_nothing_installed_can_drive_is_named(choose, chip, remedy):
    with pytest.raises(ConfigError, match=remedy):
        choose(chip, {})
