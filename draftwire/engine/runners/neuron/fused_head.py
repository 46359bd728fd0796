"""An EAGLE or EAGLE-3 head as it is published, brought to the one form in which NxD Inference can fuse it."""

import re
from typing import Any

import torch

from draftwire.engine.models.layers.config import DecoderConfig
from draftwire.engine.runners.neuron.architectures import rope_fields
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.hub import ModelFiles
from draftwire.engine.weights.names import EMBEDDING, HEAD
from draftwire.engine.weights.settings import Settings
from draftwire.errors import ConfigError

_RENAMES = {r"^model\.": "", r"^(midlayer|transformer)\.": "layers.0.", r"^fusion_fc\.": "fc."}
_OWN_EMBEDDING = "embed_tokens.weight"
_AUX_KEYS = ("eagle_aux_hidden_state_layer_ids", "aux_hidden_state_layer_ids")
_EAGLE3_VARIANTS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
_IGNORED = re.compile(r"t2d$|d2t$|.*rotary_emb\.")


class FusedHead:
    """Checked in full when it is made, since NxD Inference passes over tensors that are missing or left over."""

    def __init__(self, files: ModelFiles, target: DecoderConfig, cores: int) -> None:
        self.name = files.name
        self._target = target
        self._checkpoint = checkpoint = Checkpoint(files)
        for pattern, replacement in _RENAMES.items():
            checkpoint.rename(pattern, replacement)
        if "fc.weight" not in checkpoint or "hidden_norm.weight" in checkpoint or "mask_hidden" in checkpoint:
            raise self._refusal("it is neither an EAGLE nor an EAGLE-3 head")
        self.is_eagle3 = "layers.0.hidden_norm.weight" in checkpoint
        self.has_input_norm = "layers.0.input_layernorm.weight" in checkpoint
        self._settings = self._layer_settings(files.config)
        self._config = DecoderConfig.read(self._settings)
        self._check_layers(cores)
        if self.is_eagle3:
            self._check_eagle3(files.config)
        self._ids = self._draft_ids()
        self._tensors = self._take_tensors()
        self.fields = self._llama_fields()
        self.fingerprint = checkpoint.finish()

    def borrow(self, target: Checkpoint) -> None:
        """Take the embedding and the output head from the target's checkpoint, unless the head has its own."""
        if _OWN_EMBEDDING not in self._tensors:
            self._tensors[_OWN_EMBEDDING] = target.peek(EMBEDDING)
        if HEAD not in self._tensors:
            whole = target.peek(HEAD if HEAD in target else EMBEDDING)
            self._tensors[HEAD] = whole if self._ids is None else whole[self._ids]

    def state_dict(self) -> dict[str, torch.Tensor]:
        tensors = {name: tensor.clone() for name, tensor in self._tensors.items()}
        if self._ids is not None:
            # NxD Inference knows one vocabulary. The other tokens get a logit of 0, which a likely one exceeds.
            whole = tensors[HEAD].new_zeros(self._target.vocab_size, self._target.hidden_size)
            tensors[HEAD] = whole.index_copy_(0, self._ids, tensors[HEAD])
        return tensors

    def _refusal(self, reason: str) -> ConfigError:
        remedy = "give it to a draft service instead (--draft-model)"
        return ConfigError(f"NxD Inference cannot fuse {self.name}: {reason}; {remedy}")

    def _layer_settings(self, config: Settings) -> Settings:
        """Those of its decoder layers, corrected by the tensors: flat configs often repeat the target's."""
        section = next((key for key in ("transformer_layer_config", "model") if key in config), None)
        settings = config.section(section) if section else config
        numbers = {name.split(".")[1] for name in self._checkpoint.shapes if name.startswith("layers.")}
        queries = self._checkpoint.shape("layers.0.self_attn.q_proj.weight")[0]
        head_size = settings.size("head_dim", queries // settings.size("num_attention_heads"))
        return settings.updated({"num_hidden_layers": len(numbers), "head_dim": head_size})

    def _check_layers(self, cores: int) -> None:
        own, target = self._config, self._target
        if (own.hidden_size, own.vocab_size) != (target.hidden_size, target.vocab_size):
            sizes = f"its width and vocabulary are {own.hidden_size} and {own.vocab_size}"
            raise self._refusal(f"{sizes}, and the target's are {target.hidden_size} and {target.vocab_size}")
        if any(own.windows):
            raise self._refusal("it has a sliding window")
        if own.heads % cores:
            raise self._refusal(f"--tensor-parallel-size {cores} does not divide its {own.heads} attention heads")

    def _check_eagle3(self, config: Settings) -> None:
        options = config.updated(config.section("eagle_config").values)
        is_speculators = "speculators_model_type" in config
        for name in _EAGLE3_VARIANTS:
            # As vLLM does, speculators' heads are taken to norm their residual unless they say otherwise.
            if options.get(name, bool, is_speculators and name == "norm_before_residual"):
                raise self._refusal(f"it has {name}")
        if self._config.layers > 1:
            raise self._refusal(f"it has {self._config.layers} layers, and a fused EAGLE-3 head has one")
        layers = self._target.layers
        fixed = sorted({2, layers // 2, layers - 3} & set(range(1, layers + 1)))
        if len(fixed) < 3:
            raise self._refusal(f"a target of {layers} layers is too shallow for it")
        named = sorted(next(filter(None, map(options.ids, _AUX_KEYS)), fixed))
        # Some flat configs count the layers' outputs.
        if named != fixed and (is_speculators or [layer + 1 for layer in named] != fixed):
            raise self._refusal(f"it reads the target's layers {named}, and a fused head reads {fixed}")

    def _draft_ids(self) -> torch.Tensor | None:
        """The target's id for each of the head's, or None when they are the same."""
        whole = self._target.vocab_size
        size = len(self._checkpoint.peek("d2t")) if "d2t" in self._checkpoint else whole
        if size == whole:
            return None
        ids = torch.arange(size) + self._checkpoint.take("d2t", size, floating=False).long()  # it holds offsets
        if not size or ids.min() < 0 or ids.max() >= whole or len(ids.unique()) < size:
            raise ConfigError(f"{self.name}: d2t does not map to distinct ids of the target's vocabulary")
        return ids

    def _take_tensors(self) -> dict[str, torch.Tensor]:
        checkpoint, config = self._checkpoint, self._config
        shapes = self._shapes()
        outputs = config.vocab_size if self._ids is None else len(self._ids)
        optional = {
            "fc.bias": (config.hidden_size,),
            _OWN_EMBEDDING: (config.vocab_size, config.hidden_size),
            HEAD: (outputs, config.hidden_size),
        }
        shapes |= {name: shape for name, shape in optional.items() if name in checkpoint}
        biases = {
            name.replace(".weight", ".bias"): shape[:1]
            for name, shape in shapes.items()
            if any(f".{block}." in name and self._has_biases(block) for block in ("self_attn", "mlp"))
        }
        strays = [name for name in checkpoint.shapes if name not in shapes | biases and not _IGNORED.match(name)]
        if strays:
            raise self._refusal(f"its fused layers have no place for {min(strays)}")
        tensors = {name: checkpoint.take(name, *shape) for name, shape in shapes.items()}
        # NxD Inference gives a bias to all of a block's matrices or to none.
        for name, shape in biases.items():
            stored = checkpoint.take_optional(name, *shape)
            tensors[name] = tensors["fc.weight"].new_zeros(shape) if stored is None else stored
        checkpoint.skip_matching(_IGNORED.pattern)
        return tensors

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the weights that it must have."""
        config = self._config
        hidden, inner = config.hidden_size, config.intermediate_size
        queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
        inputs = 2 * hidden if self.is_eagle3 else hidden
        layer: dict[str, tuple[int, ...]] = {
            "self_attn.q_proj": (queries, inputs),
            "self_attn.k_proj": (keys, inputs),
            "self_attn.v_proj": (keys, inputs),
            "self_attn.o_proj": (hidden, queries),
            "mlp.gate_proj": (inner, hidden),
            "mlp.up_proj": (inner, hidden),
            "mlp.down_proj": (hidden, inner),
            "post_attention_layernorm": (hidden,),
        }
        shapes: dict[str, tuple[int, ...]] = {"fc": (hidden, inputs + hidden)}
        if self.has_input_norm or self.is_eagle3:
            layer["input_layernorm"] = (hidden,)
        if self.is_eagle3:
            layer["hidden_norm"] = shapes["norm"] = (hidden,)
        shapes |= {f"layers.{index}.{name}": shape for index in range(config.layers) for name, shape in layer.items()}
        return {f"{name}.weight": shape for name, shape in shapes.items()}

    def _has_biases(self, block: str) -> bool:
        return any(f".{block}." in name and name.endswith(".bias") for name in self._checkpoint.shapes)

    def _llama_fields(self) -> dict[str, Any]:
        """The head as a config of NxD Inference's Llama."""
        config = self._config
        try:
            rope = rope_fields(self._settings, "llama")
        except ConfigError as error:
            raise self._refusal(str(error)) from None
        return {
            "model_type": "llama",
            "vocab_size": config.vocab_size,
            "hidden_size": config.hidden_size,
            "intermediate_size": config.intermediate_size,
            "num_hidden_layers": config.layers,
            "num_attention_heads": config.heads,
            "num_key_value_heads": config.kv_heads,
            "head_dim": config.head_size,
            "hidden_act": self._settings.get("hidden_act", str, "silu"),
            "rms_norm_eps": config.eps,
            "max_position_embeddings": self._target.max_positions,
            "pad_token_id": None,
            "attention_bias": self._has_biases("self_attn"),
            "mlp_bias": self._has_biases("mlp"),
            "fc_bias": "fc.bias" in self._tensors,
            **rope,
        }
