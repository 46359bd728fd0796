"""What an architecture says, and the keys that several have."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from gguf import ExpertGatingFuncType

from draftwire.engine.weights.formats.gguf.keys import Keys

Fields = dict[str, Any]
# Fields for `tensors.py`: the names of tensors outside the layers, and the values of those that a file has as keys.
TENSOR_NAMES, INTEGER_TENSORS = "gguf_tensor_names", "gguf_integer_tensors"


@dataclass(frozen=True)
class Architecture:
    model_type: str
    # The fields of its config that `gguf_config.py` does not find: from the file's own, and from those that were found.
    settings: Callable[[Keys, Fields], Fields] = lambda own, config: {}
    modules: Mapping[str, str] = field(default_factory=dict)  # where it differs from `tensors.py`
    paired_rope: bool = False  # queries and keys are reordered, to rotate neighbours and not halves
    norms_plus_one: bool = False
    overflows_float16: bool = False
    rope_base: float = 10000.0  # of a file that does not say
    gating: ExpertGatingFuncType = ExpertGatingFuncType.SOFTMAX
    uneven: tuple[str, ...] = ()  # the sizes that may differ between its layers
    is_head: bool = False  # it only drafts, for a model in another file


def read_window(own: Keys) -> Fields:
    return {"sliding_window": own.optional("attention.sliding_window", int) or None}


def read_window_pattern(own: Keys, config: Fields) -> Fields:
    """A file has a flag for each layer, or the period of those that see everything."""
    pattern = own.take("attention.sliding_window_pattern")
    if pattern is None:
        return {}
    if not isinstance(pattern, list):
        period = own.size("attention.sliding_window_pattern")
        pattern = [(layer + 1) % period for layer in range(config["num_hidden_layers"])]
    return {"layer_types": ["sliding_attention" if slides else "full_attention" for slides in pattern]}


def read_alternating_window(own: Keys, config: Fields) -> Fields:
    """A file that is silent has its family's window."""
    return own.renamed({"sliding_window": "attention.sliding_window"}) | read_window_pattern(own, config)


def read_experts(own: Keys) -> Fields:
    return {"num_local_experts": own.size("expert_count"), "num_experts_per_tok": own.size("expert_used_count")}
