"""NxD Inference's real Python, with only the device replaced.

NEURON_SDK_SOURCES names the `src` folders of neuronx-distributed-inference and neuronx-distributed, as PATH would.
Those need transformers 4.57. What this does to the process cannot be undone, so such tests run by themselves.
"""

import functools
import importlib.machinery
import os
import sys
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock

import torch

SOURCES = [folder for folder in os.environ.get("NEURON_SDK_SOURCES", "").split(os.pathsep) if folder]
ABSENT = (
    "torch_neuronx",
    "neuronxcc",
    "nki",
    "nkilib",
    "libneuronxla",
    "torch_xla",
    "boto3",
    "botocore",
    "s3transfer",
    "awscrt",
)


class Anything(type):
    """A class that can be called, subclassed, indexed and used as a decorator, and that has every attribute."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Anything(name, (), {})

    def __call__(cls, *args, **kwargs):
        return super().__call__(*args, **kwargs) if cls.__bases__ != (object,) else MagicMock()

    def __getitem__(cls, key):
        return cls


class AbsentModule(ModuleType):
    __version__ = "2.9.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return (lambda *args: "trn1") if name == "get_platform_target" else Anything(name, (), {})


class AbsentPackages:
    def find_spec(self, name, path, target=None):
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name.split(".")[0] in ABSENT else None

    def create_module(self, spec):
        return AbsentModule(spec.name)

    def exec_module(self, module):
        pass


class Device(torch.nn.Module):
    """Picks a graph by the exact shapes of its inputs, keeps the cache, and returns the first output."""

    def __init__(self, application):
        super().__init__()
        self.graphs, self.cache = {}, None
        weights = application.checkpoint_loader_fn()
        for wrapper in application.models:
            instance = wrapper.get_model_instance()
            instance.load_module()
            own = dict(weights)
            sys.modules["neuronx_distributed.trace.trace"].get_sharded_checkpoint(own, instance.module, 0, 1)
            missing = instance.module.load_state_dict(own, strict=False).missing_keys
            assert all("kv_mgr" in name or "rank" in name for name in missing), missing
            for bucket, example in enumerate(wrapper.input_generator()):
                self.graphs[tuple(each.shape for each in example)] = instance, bucket

    def forward(self, *inputs):
        instance, bucket = self.graphs[tuple(each.shape for each in inputs)]
        module, _ = instance.get(bucket)
        for stored, kept in zip(module.kv_mgr.past_key_values, self.cache or (), strict=False):
            stored.data = kept
        first, *self.cache = module(*(each.long() if each.dtype == torch.int32 else each for each in inputs))
        return first


@functools.cache
def install():
    import transformers.modeling_utils  # noqa: F401  It must decide that there is no XLA before there seems to be.

    sys.path.extend(SOURCES)
    sys.meta_path.append(AbsentPackages())
    os.environ.update(NXD_CPU_MODE="1", GLOO_SOCKET_IFNAME="lo")
    torch.classes.neuron = Anything("neuron", (), {})
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)

    from neuronx_distributed.parallel_layers.parallel_state import initialize_model_parallel
    from neuronx_distributed_inference.models.application_base import NeuronApplicationBase
    from neuronx_distributed_inference.models.model_wrapper import ModelWrapper

    def load(application, folder):
        device = Device(application)
        for wrapper in application.models:
            wrapper.model = device

    initialize_model_parallel(tensor_model_parallel_size=1, skip_collective_init=True)
    NeuronApplicationBase.compile = lambda application, folder: application.config.save(str(Path(folder)))
    NeuronApplicationBase.load = load
    ModelWrapper.is_neuron = lambda wrapper: True
