"""A recorder that does on the CPU what a CUDA graph does."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

HOST_TRAFFIC = (
    torch.ops.aten._local_scalar_dense.default,
    torch.ops.aten.lift_fresh.default,
    torch.ops.aten.nonzero.default,
)


class FrozenGraph(TorchDispatchMode):
    """A replay runs none of the step's Python. It repeats the operations with the same scalars, on the same tensors
    from outside, and leaves its results in the same output tensors."""

    replays = 0

    def __init__(self, step):
        super().__init__()
        self._operations = []
        with self:
            self._outputs = step()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation not in HOST_TRAFFIC, f"a graph cannot hold {operation}"
        result = operation(*args, **(kwargs or {}))
        self._operations.append((operation, (args, kwargs or {}), result))
        return result

    def __call__(self):
        FrozenGraph.replays += 1
        fresh = {}

        def current(value):
            """Not tree_map, which would take longer than the operations."""
            if type(value) in (list, tuple):
                return type(value)(map(current, value))
            if isinstance(value, dict):
                return {name: current(each) for name, each in value.items()}
            return fresh.get(id(value), value) if isinstance(value, torch.Tensor) else value

        for operation, (args, kwargs), recorded in self._operations:
            result = operation(*current(args), **current(kwargs))
            if isinstance(recorded, torch.Tensor):
                fresh[id(recorded)] = result
            else:
                fresh.update(zip(map(id, tree_leaves(recorded)), tree_leaves(result), strict=True))
        for output in self._outputs:
            output.copy_(fresh.get(id(output), output))
        return self._outputs
