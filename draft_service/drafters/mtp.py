"""Multi-token prediction: one more layer of the target's own family, which drafts as EAGLE does."""

import re
from collections.abc import Collection, Mapping
from typing import ClassVar

from draft_service.drafters.base.head_parts import HeadParts
from draft_service.drafters.base.method import HeadMethod
from draft_service.drafters.base.spec import HeadSpec
from draft_service.drafters.eagle import EagleDrafter, FeatureNetwork
from draft_service.mtp_layers import count_mtp_layers, language_model
from draftwire.engine.models.families import text_settings
from draftwire.engine.models.family import Family
from draftwire.engine.models.layers.ops import Ops, Rows
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.settings import Settings

LAYER = "model.layers.0"
_AS_ONE_LAYER = {
    "num_hidden_layers": 1,
    "first_k_dense_replace": 0,  # it follows the model's last layer, so it has experts if that has
    "tie_word_embeddings": False,
}
_OTHER_KINDS = {"hc_count": "Qwen4's residual streams", "mamba_num_heads": "Nemotron's two blocks"}


class Mtp(FeatureNetwork):
    def __init__(self, parts: HeadParts) -> None:
        loader, width = parts.loader, parts.loader.config.hidden_size
        self.cache = loader.cache
        self.project = parts.backend.activations
        self.logits = parts.output_head(None)
        self._embed = parts.embedding()
        self._embedding_norm = loader.norm("enorm")
        self._feature_norm = loader.norm("hnorm")
        self._fc = loader.matrix({"fc": width}, 2 * width, bias=False)
        self._layer = Family.of(loader.config).layer(loader, LAYER, 0)
        self._norm = loader.norm("norm")
        self._body = parts.backend.compile(self.run)

    def run(self, ops: Ops[Rows], embeddings: Rows, features: Rows) -> list[Rows]:
        both = ops.concat(ops.norm(embeddings, self._embedding_norm), ops.norm(features, self._feature_norm))
        return [ops.norm(self._layer(ops, ops.linear(both, self._fc)), self._norm)]


class MtpHead(HeadMethod):
    name = "mtp"
    title = "multi-token prediction"
    network = Mtp
    drafter = EagleDrafter
    first_tensor = "fc.weight"
    # First the prefixes go, then GLM's, Qwen's and speculators' names meet, and last the layer gets a model's prefix.
    renames: ClassVar[Mapping[str, str]] = {
        r"^(model\.)?(layers\.\d+|mtp_layers\.0|mtp\.layers\.0|mtp)\.": "",
        r"^(pre_fc_norm_embedding|token_layernorm)\.": "enorm.",
        r"^(pre_fc_norm_hidden|hidden_layernorm)\.": "hnorm.",
        r"^(eh_proj|input_proj)\.": "fc.",
        r"^(shared_head\.norm|final_layernorm)\.": "norm.",
        r"^shared_head\.head\.": "lm_head.",
        r"^(self_attn|mlp|input_layernorm|post_attention_layernorm)\.": rf"{LAYER}.\1.",
    }

    def inside_model(self, config: Settings) -> str:
        if not count_mtp_layers(config) or "speculators_model_type" in config:
            return ""
        depth = language_model(config).get("num_hidden_layers", int, -1)  # Nemotron's configs may leave it out
        return rf"(model\.)?(layers\.{depth}\.|mtp_layers\.0\.|mtp\.(?!layers\.[1-9]))"

    def claims_config(self, config: Settings) -> bool:
        return bool(self.inside_model(config))

    def claims_tensors(self, config: Settings, tensors: Collection[str]) -> bool:
        """With the model's own layers beside it, the checkpoint has been opened as a draft model."""
        pattern = self.inside_model(config)
        return bool(pattern and tensors) and all(re.match(pattern, name) for name in tensors)

    def read_flat(self, spec: HeadSpec, options: Settings, nested: Settings) -> None:
        spec.format, spec.layer = "inside its model", language_model(text_settings(options))

    def read_speculators(self, spec: HeadSpec, config: Settings) -> None:
        """It has no aux layers."""

    def read_fields(self, spec: HeadSpec, config: Settings) -> None:
        for key, kind in _OTHER_KINDS.items():
            if key in spec.layer:
                raise spec.layer.error(key, f"says that the MTP layer has {kind}, which is not supported")
        if count_mtp_layers(config) > 1:
            spec.notes.append(f"of its {count_mtp_layers(config)} MTP layers, the first drafts every step")
        kinds = spec.layer.get("layer_types", list, [])
        slides = kinds and all(kind == "sliding_attention" for kind in kinds)  # of several kinds, it is the full one
        spec.layer = spec.layer.updated({**_AS_ONE_LAYER, "layer_types": kinds[:1] if slides else ["full_attention"]})
        spec.layers, spec.follows_family = 1, True

    def measure(self, spec: HeadSpec, checkpoint: Checkpoint) -> None:
        checkpoint.skip_matching(r"mtp_layers\.[1-9]")
        Family.of(spec.decoder_config()).tidy(checkpoint)
