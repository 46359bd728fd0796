"""From flags to one of the two runners."""

import json
import logging
from typing import Any

import torch
import xxhash

from draftwire.engine.backends.devices import choose_device, choose_dtype, open_device
from draftwire.engine.models.layers.rope import context_length, scaling, scaling_key, trained_positions, yarn_magnitude
from draftwire.engine.runners.load_spec import LoadedRunner, LoadSpec
from draftwire.engine.runners.sizing import require_room_for_weights, size_cache
from draftwire.engine.runners.transformers.cached import TransformersRunner
from draftwire.engine.runners.transformers.module import TransformersModel, read_config
from draftwire.engine.runners.transformers.stateful import StatefulRunner
from draftwire.engine.weights.settings import Settings
from draftwire.errors import ConfigError
from draftwire.process.progress import stage

log = logging.getLogger(__name__)

_UNDECLARED_POSITIONS = 2048
_POSITION_KEYS = (
    "max_position_embeddings",
    "max_seq_len",
    "original_max_position_embeddings",
    "rope_parameters",
    "rope_scaling",
)


def load_transformers(spec: LoadSpec) -> LoadedRunner:
    files, options = spec.files, spec.options
    if options.tensor_parallel_size > 1:
        raise ConfigError(f"--tensor-parallel-size needs the torch runner, and {files.name} runs through transformers")
    config, device = read_config(files), choose_device(options, drafter=spec.drafter)
    text = config.get_text_config()
    longest = spec.longest(_positions(text) or spec.capacity.max_model_len or _UNDECLARED_POSITIONS)
    short_context, correction = _short_context(text, longest), _apply_attn_factor(text)
    open_device(device, options, "this model runs through transformers")
    checkpoint = spec.checkpoint()
    largest = max(checkpoint.shapes, key=lambda name: sum(checkpoint.shapes[name]))
    dtype = choose_dtype(options, checkpoint.peek(largest).dtype, device)
    tied = getattr(text, "tie_word_embeddings", False)
    require_room_for_weights(checkpoint, options, torch.device(device), dtype, tied=tied)
    for name, shape in checkpoint.shapes.items():
        checkpoint.take(name, *shape, floating=False)  # for the fingerprint
    settings = json.dumps(files.config.values, sort_keys=True) + correction
    if short_context:
        settings += f" long past {short_context}"
    fingerprint = xxhash.xxh3_128_hexdigest(f"{checkpoint.finish()} {settings}".encode())

    with stage(f"Building {files.name} in transformers", files.progress):
        model = TransformersModel(files, config, dtype, device, short_context)
    if not model.can_roll_back:
        problem = f"{files.name} is a '{config.model_type}' model, whose state cannot be rolled back"
        if spec.drafter:
            raise ConfigError(f"{problem} when a proposal is rejected, so it cannot draft")
        log.warning("%s, so it decodes without proposals", problem)
    slots, _ = size_cache(
        options,
        spec.capacity,
        torch.device(device),
        longest=longest,
        slot_bytes=model.slot_bytes,
        drafter=spec.drafter,
    )
    runner_type = TransformersRunner if model.can_roll_back else StatefulRunner
    with stage(f"Probing {files.name}", files.progress):
        runner = runner_type(model, slots, longest)
    shape = text.vocab_size, text.hidden_size, text.num_hidden_layers
    return LoadedRunner(runner, "transformers", dtype, fingerprint, longest, shape)


def _position_settings(config: Any) -> Settings:
    """Read as attributes, since a config's class may fill in these fields, or store them under other names."""
    return Settings({key: getattr(config, key, None) for key in _POSITION_KEYS}, "config.json")


def _positions(config: Any) -> int | None:
    settings = _position_settings(config)
    if settings.values.get("max_position_embeddings"):
        return context_length(settings)
    return settings.optional("max_seq_len", int)


def _short_context(config: Any, longest: int) -> int:
    """The length past which LongRoPE has its long factors, or 0 if no sequence gets there."""
    settings = _position_settings(config)
    if scaling(settings)[1] != "longrope" or longest <= trained_positions(settings):
        return 0
    return trained_positions(settings)


def _apply_attn_factor(config: Any) -> str:
    """transformers passes over this key of YaRN's. Returns what the fingerprint gains by it."""
    settings = _position_settings(config)
    rope, kind = scaling(settings)
    if kind != "yarn" or "attn_factor" not in rope.values:
        return ""
    magnitude = yarn_magnitude(settings)
    settings.values[scaling_key(settings)]["attention_factor"] = magnitude
    return f" magnitude {magnitude}"
