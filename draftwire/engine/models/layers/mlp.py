"""The gated MLP."""

from draftwire.engine.models.layers.loader import Loader
from draftwire.engine.models.layers.ops import Matrix, Ops, Rows


class Mlp:
    def __init__(self, loader: Loader, name: str, width: int | None = None) -> None:
        config = loader.config
        hidden, width = config.hidden_size, width or config.intermediate_size
        halves = {f"{name}.gate_proj": width, f"{name}.up_proj": width}
        self.gate_up = loader.matrix(halves, hidden, gated=config.activation, bias=config.mlp_bias)
        self.down = loader.matrix({f"{name}.down_proj": hidden}, width, bias=config.mlp_bias)

    def __call__(self, ops: Ops[Rows], x: Rows, residual: Rows | None = None) -> Rows:
        return block_output(ops, ops.linear(x, self.gate_up), self.down, residual)


def block_output(ops: Ops[Rows], x: Rows, matrix: Matrix, residual: Rows | None) -> Rows:
    """A block's last product, of which each tensor-parallel rank computes one term."""
    return ops.reduce(ops.linear(x, matrix)) if residual is None else ops.linear(x, matrix, residual)
