"""What a head takes from its target's checkpoint: the number of layers, the embedding and the output head."""

from functools import cached_property

import torch

from draft_service.drafters.base.spec import HeadSpec
from draft_service.mtp_layers import language_model
from draftwire.engine.models.families import text_settings
from draftwire.engine.models.family import EMBEDDING, HEAD, stored_names, unwrap
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.hub import ModelFiles
from draftwire.engine.weights.quantized import dense
from draftwire.engine.weights.settings import Settings
from draftwire.errors import ConfigError
from draftwire.process.progress import Progress

# As GPT-2, GPT-J, BLOOM and MPT name a model's shape.
_OLDER_KEYS = {
    "n_embd": "hidden_size",
    "n_embed": "hidden_size",
    "d_model": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_layers": "num_hidden_layers",
}


class TargetParts:
    """Nothing is fetched until it is needed, and then only the tensor itself."""

    def __init__(self, name: str, revision: str | None, progress: Progress) -> None:
        self.name = name
        self._revision = revision
        self._progress = progress

    @cached_property
    def files(self) -> ModelFiles:
        need = "the head needs parts of its target, so give --target-model"
        if not self.name:
            raise ConfigError(need)
        try:
            return ModelFiles(self.name, self._revision, self._progress)
        except ConfigError as error:
            raise ConfigError(f"{error}; {need}") from None

    @property
    def config(self) -> Settings:
        config = language_model(text_settings(self.files.config))
        return config.with_defaults({key: config.values[old] for old, key in _OLDER_KEYS.items() if old in config})

    def fit(self, spec: HeadSpec, head_name: str) -> None:
        """Fill in what the head leaves to its target, and refuse a head that is for another shape."""
        for what, ours, key in (("width", spec.width, "hidden_size"), ("vocabulary", spec.vocab_size, "vocab_size")):
            if ours and ours != (theirs := self.config.size(key)):
                raise ConfigError(f"{head_name} is for a target of {what} {ours}, but {self.name} has {theirs}")
        spec.width, spec.vocab_size = self.config.size("hidden_size"), self.config.size("vocab_size")
        spec.draft_vocab_size = spec.draft_vocab_size or spec.vocab_size
        layers = self.config.size("num_hidden_layers")
        if spec.aux_count and not spec.aux_layers:
            spec.resolve_aux_layers(layers)
        if max(spec.aux_layers, default=0) > layers:
            raise ConfigError(f"{head_name} reads layer {max(spec.aux_layers)}, but {self.name} has {layers} layers")

    def embedding(self, *shape: int) -> torch.Tensor:
        return self._take(EMBEDDING, HEAD, shape)

    def head(self, *shape: int) -> torch.Tensor:
        return self._take(HEAD, EMBEDDING, shape)

    def holding(self, *names: str) -> Checkpoint:
        """Those of these tensors that it has."""
        checkpoint = Checkpoint(self.files, only=tuple(stored for name in names for stored in stored_names(name)))
        unwrap(checkpoint)
        return checkpoint

    def _take(self, name: str, twin: str, shape: tuple[int, ...]) -> torch.Tensor:
        """Of two tied tensors, either may be the one that is stored."""
        checkpoint = self.holding(name)
        if name not in checkpoint and self.config.get("tie_word_embeddings", bool, False):
            checkpoint, name = self.holding(twin), twin
        dtype = checkpoint.float_type(name)
        return dense(checkpoint.take_matrix(name, *shape), dtype).to(dtype)


def borrowed_parts(spec: HeadSpec, checkpoint: Checkpoint) -> list[str]:
    if spec.borrows:
        return list(spec.borrows)
    own_head = "lm_head.weight" in checkpoint or "lm_heads.0.weight" in checkpoint
    own_embedding = "embed_tokens.weight" in checkpoint or spec.method == "medusa"
    return ["embedding"] * (not own_embedding) + ["output head"] * (not own_head)
