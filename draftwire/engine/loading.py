"""From flags to a running model: the choice of runner."""

import json
import logging
from dataclasses import dataclass

import torch
import xxhash

from draftwire.engine.backends.devices import cache_slots, choose_device, choose_dtype, open_device
from draftwire.engine.backends.selection import choose_backend, wants_neuron
from draftwire.engine.models.config import FAMILIES, DecoderConfig
from draftwire.engine.models.decoder import EMBEDDING, Decoder
from draftwire.engine.models.layers.ops import PAGE
from draftwire.engine.runner import Runner
from draftwire.engine.runners.parallel.launch import load_parallel
from draftwire.engine.runners.sizing import build_runner
from draftwire.engine.runners.torch_runner import TorchRunner
from draftwire.engine.running import Order, Running, decoder_fingerprint, decoder_shape
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.hub import ModelFiles
from draftwire.engine.weights.tokenizer import load_tokenizer, vocabulary_fingerprint
from draftwire.errors import ConfigError, first_line
from draftwire.info import ModelInfo, TokenizerBundle
from draftwire.process.options import CapacityOptions, DeviceOptions

log = logging.getLogger(__name__)

_UNDECLARED_POSITIONS = 2048


@dataclass(frozen=True)
class LoadedModel:
    runner: Runner
    info: ModelInfo
    tokenizer: TokenizerBundle


def load_decoder(
    files: ModelFiles,
    device: DeviceOptions,
    capacity: CapacityOptions,
    *,
    drafter: bool,
    checkpoint: Checkpoint | None = None,
    max_nodes: int | None = None,
) -> LoadedModel:
    order = Order(files, device, capacity, drafter, max_nodes, checkpoint)
    native = device.runner != "transformers" and (
        device.runner != "auto" or files.config.get("model_type", str) in FAMILIES
    )
    if wants_neuron(device, choose_device(device, drafter=drafter)):
        from draftwire.engine.runners.neuron.compilation import load_neuron

        load = load_neuron
    elif device.override_neuron_config or device.neuron_aux_layers:
        raise ConfigError("--override-neuron-config and --neuron-aux-layers need --device neuron")
    else:
        load = _load_transformers if not native else load_parallel if device.tensor_parallel_size > 1 else _load_paged
    if native:
        DecoderConfig.parse(files.config)  # it names a bad field, which the tokenizer's loader would only trip over
    tokenizer = load_tokenizer(files)
    try:
        running = load(order)
    except torch.OutOfMemoryError as error:
        raise ConfigError(f"{files.name} needs a larger --tensor-parallel-size: {first_line(error)}") from None
    runner, (vocab_size, hidden_size, layers) = running.runner, running.shape
    if runner.total_slots < running.longest:
        shortage = f"the KV cache holds {runner.total_slots} tokens"
        if capacity.max_model_len and not drafter:
            remedy = "raise --kv-cache-memory-bytes or --gpu-memory-utilization"
            raise ConfigError(f"{shortage}, fewer than --max-model-len {running.longest}; {remedy}")
        log.info("%s, so that is the longest sequence", shortage)
    info = ModelInfo(
        name=files.name,
        weights_fingerprint=running.fingerprint,
        tokenizer_fingerprint=vocabulary_fingerprint(tokenizer, vocab_size),
        quantization=running.quantization,
        runner=running.runner_name,
        dtype=dtype_name(running.dtype),
        vocab_size=vocab_size,
        max_model_len=min(running.longest, runner.total_slots),
        hidden_size=hidden_size,
        layers=layers,
    )
    return LoadedModel(runner, info, tokenizer)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _load_paged(order: Order) -> Running:
    config = DecoderConfig.parse(order.files.config)
    longest, checkpoint = order.longest(config.max_positions), order.checkpoint()
    backend = choose_backend(order.options, checkpoint, checkpoint.peek(EMBEDDING).dtype, drafter=order.drafter)
    decoder = Decoder(config, checkpoint, backend)
    fingerprint = decoder_fingerprint(checkpoint.finish(), config)
    runner = build_runner(decoder, backend, order.options, order.capacity, longest, drafter=order.drafter)
    if isinstance(runner, TorchRunner):
        runner.warm_up()
    return Running(
        runner, backend.name, backend.dtype, fingerprint, longest, decoder_shape(config), backend.quantization
    )


def _load_transformers(order: Order) -> Running:
    # Importing transformers takes seconds, which a draft head's service does without.
    from draftwire.engine.runners.transformers import TransformersModel, TransformersRunner, read_config

    files, options = order.files, order.options
    if options.tensor_parallel_size > 1:
        raise ConfigError(f"--tensor-parallel-size needs the torch runner and one of {', '.join(FAMILIES)}")
    config, device = read_config(files), choose_device(options, drafter=order.drafter)
    text = config.get_text_config()
    declared = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    longest = order.longest(declared or order.capacity.max_model_len or _UNDECLARED_POSITIONS)
    open_device(device, options, "this model runs through transformers")
    checkpoint = order.checkpoint()
    dtype = choose_dtype(
        options, checkpoint.peek(max(checkpoint.shapes, key=lambda n: sum(checkpoint.shapes[n]))).dtype
    )
    for name, shape in checkpoint.shapes.items():
        checkpoint.take(name, *shape, floating=False)  # for the fingerprint
    settings = json.dumps(files.config.values, sort_keys=True)
    fingerprint = xxhash.xxh3_128_hexdigest(f"{checkpoint.finish()} {settings}".encode())
    model = TransformersModel(files, config, dtype, device)
    affordable = cache_slots(options, torch.device(device), model.slot_bytes, PAGE, drafter=order.drafter)
    runner = TransformersRunner(model, min(affordable, order.capacity.max_num_seqs * longest), longest)
    shape = text.vocab_size, text.hidden_size, text.num_hidden_layers
    return Running(runner, "transformers", dtype, fingerprint, longest, shape)
