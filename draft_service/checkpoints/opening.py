"""Opening what --model names: a head, a head inside a language model, or a language model."""

import re
from dataclasses import dataclass

from draft_service.checkpoints.detection import read_head
from draft_service.drafters.base.borrowing import TargetParts
from draft_service.drafters.base.spec import HeadSpec
from draft_service.drafters.table import METHODS
from draft_service.mtp_layers import language_model
from draft_service.options import TargetChoice
from draftwire.engine.weights.checkpoint import Checkpoint, tensor_names
from draftwire.engine.weights.formats.gguf.gguf_files import is_named_as_head
from draftwire.engine.weights.hub import ModelFiles
from draftwire.engine.weights.settings import Settings
from draftwire.errors import ConfigError
from draftwire.process.options import HeadOptions

_SHAPE = ("hidden_size", "num_hidden_layers", "vocab_size")


@dataclass(frozen=True)
class OpenedDraft:
    spec: HeadSpec | None  # None for a language model
    checkpoint: Checkpoint
    target: TargetParts


def open_draft(
    files: ModelFiles, revision: str | None, choice: TargetChoice, overrides: HeadOptions, *, head_only: bool = False
) -> OpenedDraft:
    """`revision` is that of `files`. With `head_only`, a language model that carries no head is refused unread."""
    named = TargetParts(choice.target_model or "", choice.target_revision, files.progress)
    inner = _head_inside(files) if may_draft_for_itself(files.config, named) else ()
    if inner:
        read_head(files.config, None, overrides)  # what its config rules out is refused before any download
    elif head_only:
        raise ConfigError(f"its config says so, but {files.name} lacks the tensors")
    checkpoint = Checkpoint(files, only=inner)
    spec = read_head(files.config, checkpoint, overrides)
    if spec and inner and not is_named_as_head(files.location):
        spec.trained_for = files.name
    if named.name or not spec:
        return OpenedDraft(spec, checkpoint, named)
    target = TargetParts(spec.trained_for, revision if inner else choice.target_revision, files.progress)
    return OpenedDraft(spec, checkpoint, target)


def may_draft_for_itself(config: Settings, target: TargetParts) -> bool:
    """A model that carries a head is, for a target of another shape, an ordinary draft model."""
    if not _patterns(config):
        return False
    own = language_model(config).values
    return not target.name or all(own[key] == target.config.values.get(key) for key in _SHAPE if key in own)


def _patterns(config: Settings) -> list[str]:
    return list(filter(None, (method.inside_model(config) for method in METHODS.values())))


def _head_inside(files: ModelFiles) -> tuple[str, ...]:
    """A fine-tuned model often keeps the config's word of a head whose tensors were dropped."""
    pattern = re.compile("|".join(_patterns(files.config)))
    return tuple(filter(pattern.match, tensor_names(files)))
