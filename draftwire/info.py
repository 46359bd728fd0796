"""What the services say about themselves. The protos describe each field."""

from dataclasses import dataclass, field

from draftwire.hidden_states import HiddenStateIndices
from draftwire.sampling import SamplingOptions

PROTOCOL = 2  # of Verify and Propose


@dataclass(frozen=True)
class ModelInfo:
    name: str = ""
    weights_fingerprint: str = ""
    tokenizer_fingerprint: str = ""
    quantization: str = ""
    runner: str = ""
    dtype: str = ""
    vocab_size: int = 0
    max_model_len: int = 0
    hidden_size: int = 0
    layers: int = 0
    exact: bool = False
    arithmetic: str = ""
    cpu_host: str = ""

    def shares_cores_with(self, other: "ModelInfo") -> bool:
        return bool(self.cpu_host) and self.cpu_host == other.cpu_host

    @property
    def identity(self) -> tuple[str, ...]:
        """All that decides a target's text."""
        files = self.weights_fingerprint, self.tokenizer_fingerprint
        return *files, self.dtype, self.quantization, self.runner, self.arithmetic


@dataclass(frozen=True)
class Load:
    open_sequences: int = 0
    cache_tokens: int = 0
    free_cache_tokens: int = 0
    waiting_sequences: int = 0
    preemptions: int = 0


@dataclass(frozen=True)
class TargetInfo:
    model: ModelInfo
    output_fingerprint: str
    max_tree_nodes: int
    trees: bool
    pass_costs: tuple[tuple[int, float], ...]  # rows, milliseconds
    load: Load = field(default_factory=Load)
    uptime_seconds: float = 0.0
    bundle_fingerprint: str = ""
    served_names: tuple[str, ...] = ()
    fixed_shapes: bool = False
    fused_head: bool = False
    protocol: int = PROTOCOL


@dataclass(frozen=True)
class DraftInfo:
    method: str
    model: ModelInfo
    hidden_state_indices: HiddenStateIndices = field(default_factory=HiddenStateIndices)
    trained_for: str = ""
    load: Load = field(default_factory=Load)
    drafts_ahead: bool = False
    protocol: int = PROTOCOL


@dataclass(frozen=True)
class TokenizerBundle:
    """The reply to `GetTokenizer`, joined."""

    tokenizer_json: str
    chat_templates: dict[str, str]
    special_tokens: dict[str, str]
    eos_token_ids: tuple[int, ...]
    sampling_defaults: SamplingOptions
    max_tokens: int | None
    chat_bos_token_id: int | None = None
    image_marker: str = ""
    image_token_id: int = 0
