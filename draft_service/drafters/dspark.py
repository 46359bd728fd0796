"""DSpark: DFlash's block, with a low-rank bias from the token before, and an estimate of each token's acceptance."""

from collections.abc import Collection

from draft_service.drafters.base.head_parts import HeadParts
from draft_service.drafters.base.method import holds, matrix_shape
from draft_service.drafters.base.spec import HeadSpec
from draft_service.drafters.correction import (
    Corrected,
    CorrectedBlock,
    CorrectedDrafter,
    Uncorrected,
    interpolate,
    tanh,
    thirds,
)
from draft_service.drafters.dflash import DFlashHead
from draftwire.engine.models.layers.loader import Loader
from draftwire.engine.models.layers.ops import Ops, Rows
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.settings import Settings

PREVIOUS, BIAS = "markov_head.markov_w1.weight", "markov_head.markov_w2.weight"
_CONFIDENCE = "confidence_head.proj"
_KINDS = {"vanilla": "", "gated": "markov_head.gate_proj", "rnn": "markov_head.joint_proj"}  # and the layer of each


class MarkovStep:
    """From a slot's state and the token before it, to the vector that biases the logits."""

    def __init__(self, loader: Loader, kind: str, rank: int) -> None:
        self._kind, self._rank = kind, rank
        outputs, inputs = (3 * rank, 2 * rank) if kind == "rnn" else (rank, rank)
        if _KINDS[kind]:
            self._matrix = loader.matrix({_KINDS[kind]: outputs}, loader.config.hidden_size + inputs, bias=True)

    def __call__(self, ops: Ops[Rows], state: Rows, previous: Rows, memory: Rows) -> list[Rows]:
        """That vector, and the next step's memory."""
        if self._kind == "vanilla":
            return [previous, memory]
        if self._kind == "gated":
            return [ops.gate(previous, ops.linear(ops.concat(state, previous), self._matrix), "sigmoid"), memory]
        joint = ops.linear(ops.concat(ops.concat(memory, previous), state), self._matrix)
        keep, candidate, output = thirds(ops, joint, self._rank)
        return [tanh(ops, output), interpolate(ops, memory, tanh(ops, candidate), keep)]


class DSpark(CorrectedBlock):
    def __init__(self, parts: HeadParts) -> None:
        super().__init__(parts)
        loader, spec, checkpoint, backend = parts.loader, parts.spec, parts.checkpoint, parts.backend
        rank, width = spec.options.size("markov_rank"), loader.config.hidden_size
        self.memory_size = rank
        self._previous = backend.embedding(checkpoint.take(PREVIOUS, spec.vocab_size, rank))
        self._step = backend.compile(MarkovStep(loader, _kind(spec), rank))
        self._bias = parts.onto_vocabulary(checkpoint.take(BIAS, spec.draft_vocab_size, rank))
        self._confidence = None
        if f"{_CONFIDENCE}.weight" in checkpoint:
            alone = matrix_shape(checkpoint, f"{_CONFIDENCE}.weight")[1] == width  # without the token before
            matrix = loader.exact_matrix({_CONFIDENCE: 1}, width if alone else width + rank, bias=True)
            self._confidence = backend.compile(
                lambda ops, state, previous: [ops.linear(state if alone else ops.concat(state, previous), matrix)]
            )

    def correct(self, rows: Uncorrected) -> Corrected:
        previous = self._previous(rows.previous)
        vector, memory = self._step(rows.states, previous, rows.memory)
        confidences = self._confidence(rows.states, previous)[0][:, 0].sigmoid() if self._confidence else None
        return Corrected(rows.logits + self._bias(vector), memory, confidences)


class DSparkHead(DFlashHead):
    name = "dspark"
    title = "DSpark"
    network = DSpark
    drafter = CorrectedDrafter

    def claims_config(self, config: Settings) -> bool:
        options = self.flat_options(config)
        return options.get("markov_rank", int, 0) > 0 or options.get("projector_type", str, "") == self.name

    def claims_tensors(self, config: Settings, tensors: Collection[str]) -> bool:
        return holds(tensors, ("markov_head.", "logit_head.markov_head.")) or self.claims_config(config)

    def is_shifted(self, spec: HeadSpec, config: Settings) -> bool:
        if spec.format == "speculators" and "sample_from_anchor" not in config:
            spec.notes.append("sample_from_anchor is not stated; it is taken to be true, as speculators does")
        return True

    def read_fields(self, spec: HeadSpec, config: Settings) -> None:
        super().read_fields(spec, config)
        if _kind(spec) not in _KINDS:
            raise config.error("markov_head_type", f"'{_kind(spec)}' is not one of {', '.join(_KINDS)}")
        if config.get("markov_rank", int, 1) == 0:  # speculators' way to say that it has no Markov head
            spec.method = DFlashHead.name

    def measure(self, spec: HeadSpec, checkpoint: Checkpoint) -> None:
        super().measure(spec, checkpoint)
        kind = next((kind for kind, layer in _KINDS.items() if f"{layer}.weight" in checkpoint), _kind(spec))
        rank = matrix_shape(checkpoint, PREVIOUS)[1]
        spec.options = spec.options.updated({"markov_rank": rank, "markov_head_type": kind})

    def describe_options(self, spec: HeadSpec) -> list[str]:
        return [f"{_kind(spec)} Markov head of rank {spec.options.get('markov_rank', int, 256)}"]


def _kind(spec: HeadSpec) -> str:
    return spec.options.get("markov_head_type", str, "vanilla")
