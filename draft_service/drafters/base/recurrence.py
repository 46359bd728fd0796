"""What a recurrent cell is made of, in the operations that every back end has."""

from draftwire.engine.models.layers.ops import Ops, Rows


def tanh(ops: Ops[Rows], x: Rows) -> Rows:
    return ops.scale(x, 1.0, cap=1.0)


def thirds(ops: Ops[Rows], x: Rows, width: int) -> list[Rows]:
    return [ops.columns(x, start, start + width) for start in range(0, 3 * width, width)]


def interpolate(ops: Ops[Rows], old: Rows, new: Rows, keep: Rows) -> Rows:
    """sigmoid(keep) of `old`, and the rest of `new`."""
    return ops.add(new, ops.gate(ops.add(old, new, -1.0), keep, "sigmoid"))
