"""Tells the formats apart, and settles what a head is: flags overrule its tensors, which overrule its config."""

import re
from pathlib import Path

from draft_service.checkpoints import flat, speculators
from draft_service.drafters.base.spec import HeadSpec
from draft_service.drafters.table import METHODS
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.settings import Settings
from draftwire.errors import ConfigError
from draftwire.process.options import HeadOptions


def read_head(config: Settings, checkpoint: Checkpoint | None, overrides: HeadOptions) -> HeadSpec | None:
    """None for an ordinary language model. A head's tensors are renamed in place."""
    folder = Path(config.source).parent
    tensors, name = (list(checkpoint.shapes), checkpoint.name) if checkpoint else (None, "")
    in_own_format = (method.read_own_format(config, tensors, name) for method in METHODS.values())
    spec = speculators.read(config) or next(filter(None, in_own_format), None) or flat.read(config, tensors)
    if spec is None:
        if overrides != HeadOptions():
            raise ConfigError("aux layers, RoPE base and norm flags can be overridden only for a draft head")
        return None
    if spec.trained_for.startswith(".") and (folder / spec.trained_for).is_dir() and spec.trained_for != name:
        spec.trained_for = str((folder / spec.trained_for).resolve())
    method = METHODS[spec.method]
    if checkpoint:
        for pattern, replacement in {**spec.renames, **method.renames}.items():
            checkpoint.rename(pattern, replacement)
        method.measure(spec, checkpoint)
    _override(spec, overrides, checkpoint)
    spec.aux_layers = tuple(sorted(spec.aux_layers))
    if spec.aux_layers and len(spec.aux_layers) != spec.aux_count:
        raise ConfigError(
            f"the head joins {spec.aux_count} layers' states, but its aux layers are {list(spec.aux_layers)}"
        )
    if spec.norm_before_fc and spec.fc_norm:
        raise config.error("norm_before_fc", "and fc_norm cannot both be set")
    if method.has_layers:
        spec.decoder_config()
    return spec


def _override(spec: HeadSpec, overrides: HeadOptions, checkpoint: Checkpoint | None) -> None:
    applicable = [
        *METHODS[spec.method].overrides,
    ]
    if spec.aux_count and not spec.adds_final_norm:
        applicable.append("aux_layers")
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
