"""The device's sampler on the Triton kernels."""

from draftwire.engine.backends.torch.device_sampler import DeviceSampler
from draftwire.engine.backends.triton.kernels import sampling
from tests.draftwire.engine.backends.test_device_sampler import AgainstTheHost
from tests.support.triton_device import DEVICE


class TestTriton(AgainstTheHost):
    sampler = DeviceSampler(sampling)
    device = DEVICE
