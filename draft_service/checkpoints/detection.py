"""Tells the formats apart, and settles what a head is: flags overrule its tensors, which overrule its config."""

import re
from pathlib import Path

from draft_service.checkpoints import flat, medusa, speculators
from draft_service.checkpoints.spec import NORM_FLAGS, HeadSpec
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.settings import Settings
from draftwire.errors import ConfigError
from draftwire.process.options import HeadOptions

_EAGLE_NAMES = {
    r"^model\.": "",
    r"^midlayer\.": "layers.0.",
    r"^embed_layernorm\.": "embedding_layernorm.",
    r"^hidden_layernorm\.": "layers.0.input_layernorm.",
    r"^lm_head_layernorm\.": "pre_lm_head_layernorm.",
}


def read_head(config: Settings, checkpoint: Checkpoint | None, overrides: HeadOptions) -> HeadSpec | None:
    """None for an ordinary language model. A head's tensors are renamed in place."""
    folder = Path(config.source).parent
    tensors, name = (list(checkpoint.shapes), checkpoint.name) if checkpoint else (None, "")
    spec = speculators.read(config) or medusa.read(config, tensors, name) or flat.read(config, tensors)
    if spec is None:
        if overrides != HeadOptions():
            raise ConfigError("aux layers, RoPE base and norm flags can be overridden only for a draft head")
        return None
    if spec.trained_for.startswith(".") and (folder / spec.trained_for).is_dir() and spec.trained_for != name:
        spec.trained_for = str((folder / spec.trained_for).resolve())
    if checkpoint:
        for pattern, replacement in (spec.renames | ({} if spec.method == "medusa" else _EAGLE_NAMES)).items():
            checkpoint.rename(pattern, replacement)
        (_measure_medusa if spec.method == "medusa" else _measure_layers)(spec, checkpoint)
    _override(spec, overrides, checkpoint)
    spec.aux_layers = tuple(sorted(spec.aux_layers))
    if spec.aux_layers and len(spec.aux_layers) != spec.aux_count:
        raise ConfigError(
            f"the head joins {spec.aux_count} layers' states, but its aux layers are {list(spec.aux_layers)}"
        )
    if spec.norm_before_fc and spec.fc_norm:
        raise config.error("norm_before_fc", "and fc_norm cannot both be set")
    if spec.method != "medusa":
        spec.decoder_config()
    return spec


def _count(checkpoint: Checkpoint, pattern: str) -> int:
    return max((int(match[1]) + 1 for name in checkpoint.shapes if (match := re.match(pattern, name))), default=0)


def _matrix_shape(checkpoint: Checkpoint, name: str) -> tuple[int, int]:
    if len(shape := checkpoint.shape(name)) != 2:
        raise ConfigError(f"{checkpoint.name}: {name} has shape {list(shape)}, but a matrix is expected")
    return shape[0], shape[1]


def _measure_layers(spec: HeadSpec, checkpoint: Checkpoint) -> None:
    # Flat configs often repeat the target's layer count. A speculators config is its own, so a shortfall is a loss.
    spec.layers = max(_count(checkpoint, r"layers\.(\d+)\."), spec.layers if spec.format == "speculators" else 1)
    if "head_dim" not in spec.layer:
        queries = _matrix_shape(checkpoint, "layers.0.self_attn.q_proj.weight")[0]
        spec.layer = spec.layer.updated({"head_dim": queries // spec.layer.size("num_attention_heads")})
    if spec.aux_count:
        spec.aux_count = max(_matrix_shape(checkpoint, "fc.weight")[1] // spec.width, 1)
    if "d2t" in checkpoint or "t2d" in checkpoint:
        spec.draft_vocab_size = (
            len(checkpoint.peek("d2t")) if "d2t" in checkpoint else int(checkpoint.peek("t2d").sum())
        )
    spec.norm_before_fc |= "input_norm.weight" in checkpoint
    spec.fc_norm |= "fc_norm.0.weight" in checkpoint


def _measure_medusa(spec: HeadSpec, checkpoint: Checkpoint) -> None:
    if spec.format == "whole model":
        for name in [name for name in checkpoint.shapes if name.startswith("model.")]:
            checkpoint.skip(name)
        if "lm_heads.0.weight" in checkpoint:
            checkpoint.skip("lm_head.weight")
    spec.heads = max(_count(checkpoint, r"(?:blocks|lm_heads)\.(\d+)\."), 1)
    spec.layers = max(_count(checkpoint, r"blocks\.\d+\.layers\.(\d+)\."), 1)
    spec.width = _matrix_shape(checkpoint, "blocks.0.layers.0.weight")[1]
    if not spec.vocab_size and "lm_heads.0.weight" in checkpoint:
        spec.vocab_size = spec.draft_vocab_size = _matrix_shape(checkpoint, "lm_heads.0.weight")[0]


def _override(spec: HeadSpec, overrides: HeadOptions, checkpoint: Checkpoint | None) -> None:
    applicable = {"rope_theta"} if spec.method != "medusa" else set()
    if spec.aux_count:
        applicable |= {"aux_layers"}
    if spec.method in ("eagle3", "peagle"):
        applicable |= set(NORM_FLAGS)
    for name, value in vars(overrides).items():
        if value is None:
            continue
        if name not in applicable:
            raise ConfigError(f"--{name.replace('_', '-')} does not apply to this {spec.method} head")
        if name == "rope_theta":
            sections = {key: spec.layer.section(key).values for key in ("rope_parameters", "rope_scaling")}
            nested = {key: {**section, name: value} for key, section in sections.items() if section}
            spec.layer = spec.layer.updated({name: value, **nested})
        elif name == "aux_layers":
            if not re.fullmatch(r"\[?\s*\d+([\s,]+\d+)*\s*\]?", value):
                raise ConfigError(f"--aux-layers must be layer numbers, such as 2,16,29, not '{value}'")
            spec.aux_layers = tuple(map(int, re.findall(r"\d+", value)))
            spec.aux_count = spec.aux_count if checkpoint else len(spec.aux_layers)
        else:
            setattr(spec, name, value)
    if checkpoint:  # the weights of a norm that a flag switched off
        for index in range(0 if spec.fc_norm else spec.aux_count):
            checkpoint.skip(f"fc_norm.{index}.weight")
        if overrides.norm_before_fc is False:
            checkpoint.skip("input_norm.weight")
