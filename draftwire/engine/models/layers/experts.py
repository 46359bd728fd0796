"""A mixture of experts, in place of a layer's MLP."""

from operator import itemgetter

from draftwire.engine.models.layers.config import DecoderConfig
from draftwire.engine.models.layers.loader import Loader
from draftwire.engine.models.layers.mlp import Mlp
from draftwire.engine.models.layers.ops import Experts, Ops, Rows
from draftwire.engine.weights.checkpoint import Checkpoint, View


class MixtureOfExperts:
    def __init__(
        self,
        loader: Loader,
        name: str,
        *,
        router: str = "gate",
        choice_bias: str = "",
        shared: str = "",
        shared_gate: str = "",
    ) -> None:
        """The options name its parts, inside `name`. Those that are left empty, it does not have."""
        config, hidden = loader.config.experts, loader.config.hidden_size
        assert config
        self._router = loader.exact_matrix(
            {f"{name}.{router}": config.count}, hidden, bias=bool(loader.config.mlp_bias)
        )
        mlps = [Mlp(loader, f"{name}.experts.{index}", config.intermediate_size) for index in range(config.count)]
        bias = loader.floats(f"{name}.{choice_bias}", config.count) if choice_bias else None
        self._experts = Experts([mlp.gate_up for mlp in mlps], [mlp.down for mlp in mlps], config.routing, bias)
        self._shared = Mlp(loader, f"{name}.{shared}", config.shared_size) if config.shared_size else None
        self._shared_gate = loader.exact_matrix({f"{name}.{shared_gate}": 1}, hidden) if shared_gate else None

    def __call__(self, ops: Ops[Rows], x: Rows, residual: Rows | None = None) -> Rows:
        result = ops.experts(x, ops.linear(x, self._router), self._experts)
        if self._shared:
            shared = ops.linear(ops.linear(x, self._shared.gate_up), self._shared.down)
            if self._shared_gate:
                shared = ops.gate(shared, ops.linear(x, self._shared_gate), "sigmoid")
            result = ops.add(result, shared)
        result = ops.reduce(result)
        return result if residual is None else ops.add(residual, result)


def unstack_experts(checkpoint: Checkpoint, config: DecoderConfig) -> None:
    """Some checkpoints hold all of a layer's experts in two tensors, as transformers 5 does in memory."""
    assert config.experts
    count, width, hidden = config.experts.count, config.experts.intermediate_size, config.hidden_size
    for stacked in [name for name in checkpoint.shapes if name.endswith(".experts.gate_up_proj")]:
        name = stacked.removesuffix(".gate_up_proj")
        halves: dict[str, View] = {}
        for index in range(count):
            halves[f"{name}.{index}.gate_proj.weight"] = itemgetter((index, slice(width)))
            halves[f"{name}.{index}.up_proj.weight"] = itemgetter((index, slice(width, None)))
        checkpoint.split(stacked, (count, 2 * width, hidden), halves)
        downs: dict[str, View] = {f"{name}.{index}.down_proj.weight": itemgetter(index) for index in range(count)}
        checkpoint.split(f"{name}.down_proj", (count, hidden, width), downs)
