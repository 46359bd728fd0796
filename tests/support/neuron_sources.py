"""NxD Inference's real Python, with only the device replaced.

NEURON_SDK_SOURCES names the `src` folders of neuronx-distributed-inference and neuronx-distributed, as PATH would.
Those need transformers 4.57. What this does to the process cannot be undone, so such tests run by themselves.
"""

import functools
import importlib.machinery
import os
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock, patch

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


class Collectives:
    """Between the cores of a device, each of which is a thread."""

    own = threading.local()

    def __init__(self, cores):
        self._barrier, self._parts = threading.Barrier(cores, timeout=60), [None] * cores

    def join(self, rank):
        self.own.collectives, self.own.rank = self, rank

    @classmethod
    def exchange(cls, part):
        self = cls.own.collectives
        self._parts[cls.own.rank] = part.clone()
        self._barrier.wait()
        parts = list(self._parts)
        self._barrier.wait()
        return parts

    @classmethod
    def all_reduce(cls, operation, tensor, groups):
        return [tensor.copy_(sum(cls.exchange(tensor)))]

    @classmethod
    def all_gather(cls, tensor, dim, **options):
        return torch.cat(cls.exchange(tensor), dim)


class Core:
    """Picks a graph by the exact shapes of its inputs, keeps the aliased outputs, and returns the others."""

    def __init__(self, application, rank):
        self.graphs, self.kept = {}, []
        for wrapper in application.models:
            instance = wrapper.get_model_instance()
            instance.load_module()
            weights, cores = application.checkpoint_loader_fn(), application.neuron_config.tp_degree
            sys.modules["neuronx_distributed.trace.trace"].get_sharded_checkpoint(weights, instance.module, rank, cores)
            missing = instance.module.load_state_dict(weights, strict=False).missing_keys
            assert all(re.search("kv_mgr|rank|rolling_buffer", name) for name in missing), missing
            for bucket, example in enumerate(wrapper.input_generator()):
                self.graphs[tuple(each.shape for each in example)] = instance, bucket

    @torch.no_grad()
    def run(self, inputs):
        instance, bucket = self.graphs[tuple(each.shape for each in inputs)]
        module, aliases = instance.get(bucket)
        for stored, kept in zip(aliases, self.kept, strict=False):
            stored.data = kept
        outputs = module(*(each.long() if each.dtype == torch.int32 else each for each in inputs))
        returned, self.kept = outputs[: min(aliases.values())], [outputs[index] for index in aliases.values()]
        assert len(returned) + len(self.kept) == len(outputs)
        assert [each.shape for each in self.kept] == [each.shape for each in aliases]
        return returned if len(returned) > 1 else returned[0]


class Device(torch.nn.Module):
    def __init__(self, application):
        super().__init__()
        use_cores(application.neuron_config.tp_degree)
        self.cores = [Core(application, rank) for rank in range(application.neuron_config.tp_degree)]

    def forward(self, *inputs):
        collectives = Collectives(len(self.cores))

        def run(rank):
            collectives.join(rank)
            return self.cores[rank].run(inputs)

        with ThreadPoolExecutor(len(self.cores)) as pool:
            first, *_ = pool.map(run, range(len(self.cores)))
        return first


def use_cores(count):
    """As when NxD traces, every core's modules are built as rank 0's, and only their weights differ."""
    from neuronx_distributed.parallel_layers import parallel_state
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if torch.distributed.is_initialized():
        if torch.distributed.get_world_size() == count:
            return
        parallel_state.destroy_model_parallel()
        parallel_state._SPECULATIVE_DRAFT_GROUP = None  # NxD keeps it for the life of the process
        torch.distributed.destroy_process_group()
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=count)
    with patch("torch.distributed.new_group", lambda *args, **kwargs: torch.distributed.group.WORLD):
        parallel_state.initialize_model_parallel(tensor_model_parallel_size=count, skip_collective_init=True)
        parallel_state.initialize_speculative_draft_group(count)


@functools.cache
def install():
    import transformers.modeling_utils  # noqa: F401  It must decide that there is no XLA before there seems to be.

    sys.path.extend(SOURCES)
    sys.meta_path.append(AbsentPackages())
    os.environ.update(NXD_CPU_MODE="1")
    torch.classes.neuron = Anything("neuron", (), {})
    importlib.import_module("torch_neuronx.xla_impl.ops").Argmax = SimpleNamespace(apply=torch.argmax)

    from neuronx_distributed.parallel_layers import mappings
    from neuronx_distributed_inference.models.application_base import NeuronApplicationBase
    from neuronx_distributed_inference.models.model_wrapper import ModelWrapper

    def load(application, folder):
        device = Device(application)
        for wrapper in application.models:
            wrapper.model = device
            device(*wrapper.input_generator()[0])  # as in its warm-up, which leaves rubbish in the cache

    def save_configs(application, folder):
        application.config.save(folder)
        application._save_configs_to_compiler_workdir()

    mappings.all_reduce, mappings.all_gather = Collectives.all_reduce, Collectives.all_gather
    NeuronApplicationBase.compile = save_configs
    NeuronApplicationBase.load = load
    ModelWrapper.is_neuron = lambda wrapper: True
