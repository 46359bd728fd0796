"""Which of AWS's two libraries drives a Neuron chip: NxD Inference, or native PyTorch. Not run on Neuron hardware."""

import logging
import os
from functools import cache
from importlib import metadata
from pathlib import Path

from draftwire.errors import ConfigError
from draftwire.process.options import DeviceOptions

log = logging.getLogger(__name__)

NXD_INFERENCE = "neuronx-distributed-inference"
FIRST_GENERATION = ("inf2", "trn1", "trn1n")  # native PyTorch does not run on these
AWS_INDEX = "--extra-index-url URL, where URL is the package index in AWS Neuron's setup guide"

_CHIP_FILE = Path("/sys/devices/virtual/neuron_device/neuron0/info/architecture/instance_type")
_FIRST_NATIVE = (2, 10)  # torch-neuronx up to 2.9 is the XLA library of the same name, which NxD Inference needs


def has_native_pytorch() -> bool:
    """Whether the torch runner is the one for this host's chip. If not, it is NxD Inference's."""
    chip = _chip()
    native = installed_release("torch-neuronx") >= _FIRST_NATIVE
    if chip == "inf1":
        raise ConfigError("Inf1 runs neither NxD Inference nor native PyTorch: use Inf2, Trn1 or a later chip")
    if chip in FIRST_GENERATION:
        return False
    if chip and not native:
        if not installed_release(NXD_INFERENCE):
            install = f"pip install 'draftwire[neuron-native]' {AWS_INDEX}"
            raise ConfigError(f"{chip} needs native PyTorch for Neuron. Install it with: {install}")
        _warn_of_ended_support(chip)
    return native


def is_neuron(device: str) -> bool:
    return device.partition(":")[0] == "neuron"


def misplaced_flags(options: DeviceOptions, device: str, fused_draft_model: str | None) -> str | None:
    """For a model that NxD Inference does not run: what is wrong with the flags that are for Neuron, if any."""
    if not is_neuron(device):
        if fused_draft_model:
            return f"--fused-draft-model needs --device neuron; on {device}, give the head to a draft service"
        given = options.override_neuron_config or options.neuron_aux_layers
        return "--override-neuron-config and --neuron-aux-layers need --device neuron" if given else None
    if fused_draft_model:
        return "--fused-draft-model needs NxD Inference; with native PyTorch, give the head to a draft service"
    if options.override_neuron_config:
        return "--override-neuron-config is for NxD Inference, and this model runs on native PyTorch"
    return None


def installed_release(package: str) -> tuple[int, ...]:
    """The first two numbers of its version, or none if it is not installed."""
    try:
        return tuple(int(number) for number in metadata.version(package).split(".")[:2])
    except metadata.PackageNotFoundError:
        return ()


def _chip() -> str:
    """Such as inf2 or trn2, or nothing on a host that has none and names none."""
    named = os.environ.get("NEURON_PLATFORM_TARGET_OVERRIDE", "")
    if not named and _CHIP_FILE.is_file():
        named = _CHIP_FILE.read_text()
    return named.strip().lower()


@cache
def _warn_of_ended_support(chip: str) -> None:
    log.warning("AWS no longer supports NxD Inference on %s; it is used because native PyTorch is not installed", chip)
