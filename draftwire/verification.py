"""What the orchestrator and the target say to each other. target.proto describes each field."""

from dataclasses import dataclass, field

from draftwire.errors import DraftwireError
from draftwire.hidden_states import HiddenStateIndices, HiddenStates
from draftwire.logprobs import TokenLogprobs
from draftwire.proposal import NO_PROPOSALS, Proposals
from draftwire.sampling import OpenedSequence


@dataclass(frozen=True)
class VerifyOpen:
    sequence: OpenedSequence
    output_fingerprint: str = ""
    suspect: bool = False
    prompt_states: bool = False


@dataclass
class VerifyRequest:
    """The dictionaries are by sequence, here and below."""

    opened: list[VerifyOpen] = field(default_factory=list)
    closed: list[int] = field(default_factory=list)
    wanted_states: dict[int, HiddenStateIndices] = field(default_factory=dict)
    limits: dict[int, int] = field(default_factory=dict)
    proposals: Proposals = NO_PROPOSALS
    round: int = 0
    wait_ms: float = 0.0


@dataclass(frozen=True)
class PassTiming:
    sequences: int
    nodes: int
    prefill_rows: int
    idle_ms: float
    compute_ms: float


@dataclass
class PassResult:
    """The lists follow `verified.sequences`."""

    verified: Proposals
    tokens: list[list[int]]
    nodes: list[list[int]]  # that hold those tokens; ROOT for the target's own
    logprobs: dict[int, list[TokenLogprobs]] = field(default_factory=dict)
    cached_tokens: dict[int, int] = field(default_factory=dict)
    round: int = 0
    timing: PassTiming | None = None


@dataclass
class VerifyReply:
    admitted: list[int] = field(default_factory=list)
    prompt_logprobs: dict[int, list[TokenLogprobs]] = field(default_factory=dict)
    hidden_states: dict[int, HiddenStates] = field(default_factory=dict)
    result: PassResult | None = None
    errors: dict[int, DraftwireError] = field(default_factory=dict)
    wanted_images: dict[int, bytes] = field(default_factory=dict)
