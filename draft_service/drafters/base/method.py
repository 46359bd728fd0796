"""What a draft head's file says about it: how it is recognized, read and described, and what runs it."""

import re
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from draft_service.drafters.base.borrowing import TargetParts
from draft_service.drafters.base.spec import AUX_KEY, HeadSpec
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.settings import Settings
from draftwire.errors import ConfigError

EAGLE_NAMES = {
    r"^model\.": "",
    r"^midlayer\.": "layers.0.",
    r"^embed_layernorm\.": "embedding_layernorm.",
    r"^hidden_layernorm\.": "layers.0.input_layernorm.",
    r"^lm_head_layernorm\.": "pre_lm_head_layernorm.",
}


class HeadMethod:
    """As it stands, a head of decoder layers that reads the target's states at every position."""

    name: ClassVar[str]
    title: ClassVar[str]
    network: ClassVar[Any]  # built from `HeadParts`
    drafter: ClassVar[Any]  # a `NeuralDrafter` that takes the network as `head`

    renames: ClassVar[Mapping[str, str]] = EAGLE_NAMES  # patterns that bring publishers' tensor names to ours
    first_tensor: ClassVar[str] = "layers.0.self_attn.q_proj.weight"  # whose type is the head's
    overrides: ClassVar[tuple[str, ...]] = ("rope_theta",)  # the fields of `HeadOptions` that apply, aux layers aside
    flat_section: ClassVar[str] = "eagle_config"  # where a flat config nests its options
    in_speculators: ClassVar[bool] = True
    has_layers: ClassVar[bool] = True
    runs_without_features: ClassVar[bool] = False  # in some passes
    has_masks: ClassVar[bool] = False

    def inside_model(self, config: Settings) -> str:
        """If a language model's config says that it carries such a head, a pattern for the head's tensors."""
        return ""

    def read_own_format(self, config: Settings, tensors: Collection[str] | None, name: str) -> HeadSpec | None:
        """For a checkpoint that is neither flat nor speculators'. `tensors` is None when there is only the config."""
        return None

    def claims_config(self, config: Settings) -> bool:
        """Whether a flat config is of this method, when there are no tensors to go by."""
        return False

    def claims_tensors(self, config: Settings, tensors: Collection[str]) -> bool:
        return self.claims_config(config)

    def read_flat(self, spec: HeadSpec, options: Settings, nested: Settings) -> None:
        """`options` is the whole config, with those of the `nested` section on top."""

    def read_speculators(self, spec: HeadSpec, config: Settings) -> None:
        layers = aux_layer_ids(config)
        spec.aux_layers, spec.aux_count = tuple(layers), len(layers) or 3

    def read_fields(self, spec: HeadSpec, config: Settings) -> None:
        """Those that both formats spell alike."""

    def measure(self, spec: HeadSpec, checkpoint: Checkpoint) -> None:
        """Correct what the config said by the tensors."""
        # Flat configs often repeat the target's layer count. A speculators config is its own, so a shortfall is a loss.
        least = spec.layers if spec.format == "speculators" else 1
        spec.layers = max(count_numbered(checkpoint, r"layers\.(\d+)\."), least)
        if "head_dim" not in spec.layer:
            queries = matrix_shape(checkpoint, self.first_tensor)[0]
            spec.layer = spec.layer.updated({"head_dim": queries // spec.layer.size("num_attention_heads")})
        if spec.aux_count:
            spec.aux_count = max(matrix_shape(checkpoint, "fc.weight")[1] // spec.width, 1)
        if "d2t" in checkpoint:
            spec.draft_vocab_size = len(checkpoint.peek("d2t"))
        elif "t2d" in checkpoint:
            spec.draft_vocab_size = int(checkpoint.peek("t2d").sum())
        spec.norm_before_fc |= "input_norm.weight" in checkpoint
        spec.fc_norm |= "fc_norm.0.weight" in checkpoint

    def fit(self, spec: HeadSpec, target: TargetParts, name: str) -> None:
        """Fill in what the head called `name` leaves to its target, and refuse a target that it is not for."""
        target.fit(spec, name)

    def describe_reads(self, spec: HeadSpec) -> str:
        if not spec.aux_count:
            return "the final norm's output"
        return f"the inputs of layers {list(spec.aux_layers) or '[2, N // 2, N - 3] in a target of N'}"

    def describe_layers(self, spec: HeadSpec) -> str:
        config = spec.decoder_config()
        window = f", window {max(config.windows)}" if any(config.windows) else ""
        return f"{spec.layers}, of width {config.hidden_size}, {config.heads} heads, {config.kv_heads} KV heads{window}"

    def describe_options(self, spec: HeadSpec) -> list[str]:
        """Those that only this method has."""
        return []


def architecture(config: Settings) -> str:
    return " ".join(map(str, config.get("architectures", list, [])))


def aux_layer_ids(config: Settings) -> list[int]:
    return config.ids(AUX_KEY) or config.ids("aux_hidden_state_layer_ids")


def holds(tensors: Collection[str], beginning: str | tuple[str, ...]) -> bool:
    return any(name.removeprefix("model.").startswith(beginning) for name in tensors)


def read_mask_token(spec: HeadSpec, config: Settings) -> None:
    key = next((key for key in ("mask_token_id", "ptd_token_id", "pard_token") if key in config), None)
    spec.mask_token = config.get(key, int) if key else None
    if key and not 0 <= (spec.mask_token or 0) < spec.vocab_size:
        raise config.error(key, f"{spec.mask_token} is outside the vocabulary of {spec.vocab_size}")


def refuse_latent_attention(layer: Settings) -> None:
    if "kv_lora_rank" in layer:
        raise layer.error("kv_lora_rank", "says that the head has DeepSeek's latent attention, which is not supported")


def count_numbered(checkpoint: Checkpoint, pattern: str) -> int:
    matches = filter(None, (re.match(pattern, name) for name in checkpoint.shapes))
    return max((int(match[1]) + 1 for match in matches), default=0)


def matrix_shape(checkpoint: Checkpoint, name: str) -> tuple[int, int]:
    shape = checkpoint.shape(name)
    if len(shape) != 2:
        raise ConfigError(f"{checkpoint.name}: {name} has shape {list(shape)}, but a matrix is expected")
    return shape[0], shape[1]
