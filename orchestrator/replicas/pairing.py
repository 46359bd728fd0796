"""Whether a replica may serve a request, which is bound to the target that it was opened for."""

from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import TypeVar

from draftwire.errors import ConfigError, InvalidRequestError
from draftwire.info import DraftInfo, TargetInfo
from orchestrator.replicas.identities import ServedModel

T = TypeVar("T")

_OUTPUT_FIELDS = {
    "weights_fingerprint": "weights",
    "tokenizer_fingerprint": "tokenizer",
    "dtype": "dtype",
    "quantization": "quantization",
    "runner": "runner",
    "arithmetic": "kernels",
}


def objection(check: Callable[[T, TargetInfo], None], candidate: T, target: TargetInfo) -> str:
    """What one of the two checks raises, if anything."""
    try:
        check(candidate, target)
    except ConfigError as error:
        return str(error)
    return ""


def check_target(candidate: TargetInfo, first: TargetInfo) -> None:
    if candidate.output_fingerprint != first.output_fingerprint:
        ours, theirs = vars(first.model), vars(candidate.model)
        differences = [
            f"{word} ({_short(field, theirs[field])}, not {_short(field, ours[field])})"
            for field, word in _OUTPUT_FIELDS.items()
            if ours[field] != theirs[field]
        ]
        raise ConfigError(f"it would change the text, since it differs from the first in {' and '.join(differences)}")
    if candidate.model.max_model_len < first.model.max_model_len:
        raise ConfigError(
            f"its context of {candidate.model.max_model_len} is shorter than the first's {first.model.max_model_len}"
        )
    if candidate.max_tree_nodes < first.max_tree_nodes:
        raise ConfigError(f"it verifies {candidate.max_tree_nodes} nodes at most, and the first {first.max_tree_nodes}")
    if first.trees and not candidate.trees:
        raise ConfigError("it verifies only chains, and the first verifies trees")


def _short(field: str, value: str) -> str:
    return value[:12] if field.endswith("fingerprint") else value or "none"


def made_for(drafter: DraftInfo, models: Sequence[ServedModel]) -> set[str]:
    """The names of the models that a drafter says it is for. With none, it goes to any that it fits."""
    wanted = drafter.trained_for
    if not wanted:
        return set()
    if drafter.hidden_state_indices.taps:
        models = [each for each in models if not objection(check_drafter, drafter, each.target)]
    exact = {each.name for each in models if wanted in (each.name, each.target.model.name)}
    # A head names a model as the Hub does, and a target may have it in a folder.
    return exact or {each.name for each in models if PurePath(each.target.model.name).name == PurePath(wanted).name}


def check_drafter(drafter: DraftInfo, target: TargetInfo) -> None:
    draft, model = drafter.model, target.model
    if draft.tokenizer_fingerprint not in ("", model.tokenizer_fingerprint):
        problem = f"{draft.name} and the target {model.name} have different tokenizers"
        raise ConfigError(f"{problem}, and the drafter cannot map one onto the other")
    if drafter.hidden_state_indices.taps:
        _check_states(drafter, target)
    try:
        # The target would refuse every round that asked for these, which would fail the requests.
        drafter.hidden_state_indices.validate(model.layers)
    except InvalidRequestError as error:
        raise ConfigError(f"{draft.name} asks for hidden states that cannot be given: {error}") from None


def _check_states(drafter: DraftInfo, target: TargetInfo) -> None:
    draft, model, taps = drafter.model, target.model, drafter.hidden_state_indices.taps
    if draft.hidden_size != model.hidden_size:
        raise ConfigError(
            f"{draft.name} reads hidden states of width {draft.hidden_size}, but {model.name} has {model.hidden_size}"
        )
    if draft.vocab_size != model.vocab_size:
        raise ConfigError(
            f"{draft.name} is for a vocabulary of {draft.vocab_size}, but {model.name} has {model.vocab_size}"
        )
    if max(taps) > model.layers:
        raise ConfigError(f"{draft.name} reads layer {max(taps)}, but {model.name} has {model.layers} layers")
