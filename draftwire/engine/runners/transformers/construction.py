"""From flags to one of the two runners."""

import json
import logging
from typing import Any

import torch
import xxhash

from draftwire.engine.backends.devices import cache_slots, choose_device, choose_dtype, open_device
from draftwire.engine.models.layers.layout import PAGE
from draftwire.engine.runners.transformers.cached import TransformersRunner
from draftwire.engine.runners.transformers.module import TransformersModel, read_config
from draftwire.engine.runners.transformers.stateful import StatefulRunner
from draftwire.engine.running import Order, Running
from draftwire.errors import ConfigError

log = logging.getLogger(__name__)

_UNDECLARED_POSITIONS = 2048


def load_transformers(order: Order) -> Running:
    files, options = order.files, order.options
    if options.tensor_parallel_size > 1:
        raise ConfigError(f"--tensor-parallel-size needs the torch runner, and {files.name} runs through transformers")
    config, device = read_config(files), choose_device(options, drafter=order.drafter)
    text = config.get_text_config()
    longest = order.longest(_positions(text) or order.capacity.max_model_len or _UNDECLARED_POSITIONS)
    factors = _fix_longrope(text, longest)
    open_device(device, options, "this model runs through transformers")
    checkpoint = order.checkpoint()
    largest = max(checkpoint.shapes, key=lambda name: sum(checkpoint.shapes[name]))
    dtype = choose_dtype(options, checkpoint.peek(largest).dtype, device)
    for name, shape in checkpoint.shapes.items():
        checkpoint.take(name, *shape, floating=False)  # for the fingerprint
    settings = json.dumps(files.config.values, sort_keys=True) + factors
    fingerprint = xxhash.xxh3_128_hexdigest(f"{checkpoint.finish()} {settings}".encode())

    model = TransformersModel(files, config, dtype, device)
    if not model.can_roll_back:
        problem = f"{files.name} is a '{config.model_type}' model, whose state cannot be rolled back"
        if order.drafter:
            raise ConfigError(f"{problem} when a proposal is rejected, so it cannot draft")
        log.warning("%s, so it decodes without proposals", problem)
    affordable = cache_slots(options, torch.device(device), model.slot_bytes, PAGE, drafter=order.drafter)
    slots = min(affordable, order.capacity.max_num_seqs * longest)
    runner = TransformersRunner(model, slots, longest) if model.can_roll_back else StatefulRunner(model, slots, longest)
    shape = text.vocab_size, text.hidden_size, text.num_hidden_layers
    return Running(runner, "transformers", dtype, fingerprint, longest, shape)


def _scaling(config: Any) -> tuple[dict[str, Any], str | None, int]:
    """The config's own RoPE settings, their kind, and the context before they scale it."""
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    key = "original_max_position_embeddings"
    trained = getattr(config, key, None) or rope.get(key) or getattr(config, "max_position_embeddings", 0)
    return rope, rope.get("rope_type", rope.get("type")), trained


def _positions(config: Any) -> int | None:
    declared = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    rope, kind, trained = _scaling(config)
    return max(declared or 0, int(trained * (rope.get("factor") or 1))) if kind == "yarn" else declared


def _fix_longrope(config: Any, longest: int) -> str:
    """Give every length the factors of the served context, as the native families do. Says which those are."""
    rope, kind, trained = _scaling(config)
    if kind != "longrope" or longest <= trained:
        return ""
    rope.update({key.replace("long_", "short_"): value for key, value in rope.items() if key.startswith("long_")})
    return " long"
