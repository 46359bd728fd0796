"""A model as transformers loads it."""

import copy
import inspect
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import transformers
from torch.nn import functional

from draftwire.engine.models.family import OTHER_PARTS
from draftwire.engine.weights.formats.table import format_of
from draftwire.engine.weights.hub import ModelFiles
from draftwire.errors import ConfigError, first_line
from draftwire.process.progress import count_step

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_STATE_ARGUMENTS = ("cache_params", "state")
_CACHE_ARGUMENTS = ("cache", "past_key_values", *_STATE_ARGUMENTS)  # by release and by architecture


def read_config(files: ModelFiles) -> Any:
    """The model's transformers config, unless it shows that the model cannot be served."""
    family = files.config.get("model_type", str)
    format_of(files.config)  # refuses a quantized format that Draftwire does not read
    files.require_plain("transformers")
    if family not in transformers.CONFIG_MAPPING:
        raise files.config.error("model_type", f"'{family}' is not known to transformers {transformers.__version__}")
    try:
        config = auto_config(files)
    except Exception as error:  # each architecture checks its own fields, and raises what it likes
        raise ConfigError(f"transformers cannot read the config of {files.name}: {first_line(error)}") from None
    if config.is_encoder_decoder or not _auto_class(config):
        raise files.config.error("model_type", f"'{family}' is not a decoder-only language model")
    return config


def auto_config(files: ModelFiles) -> Any:
    if not files.overrides:
        return transformers.AutoConfig.from_pretrained(files.folder, trust_remote_code=False)
    # Built anew, since a config derives some fields from others only as it is made.
    stored, _ = transformers.PretrainedConfig.get_config_dict(files.folder)
    return transformers.AutoConfig.for_model(**(stored | copy.deepcopy(files.overrides)))


class TransformersModel:
    """A loaded model, and what trying it has shown about its cache."""

    def __init__(self, files: ModelFiles, config: Any, dtype: torch.dtype, device: str, short_context: int = 0) -> None:
        """`short_context` is as in `Capabilities`."""
        transformers.utils.logging.disable_progress_bar()
        try:
            model, report = _auto_class(config).from_pretrained(
                files.folder, config=config, dtype=dtype, trust_remote_code=False, output_loading_info=True
            )
            self.module = model.to(device).eval()
        except Exception as error:
            raise ConfigError(f"transformers cannot load {files.name}: {first_line(error)}") from None
        self.config = config.get_text_config()
        if report["missing_keys"]:  # transformers fills these with random numbers
            raise ConfigError(f"{files.name} lacks the tensor {min(report['missing_keys'])}")
        if unused := [name for name in report["unexpected_keys"] if not self._is_spare(name)]:
            raise ConfigError(f"{files.name} has a tensor that its model does not use: {min(unused)}")
        for stack in self.module.modules():
            if isinstance(stack, torch.nn.ModuleList):  # the layers, and perhaps experts
                for part in stack:
                    part.register_forward_hook(lambda *_: count_step())
        self.short_context = short_context
        self._short_rope = False
        if short_context:
            self._choose_factors_by_sequence()
        self.arguments = _arguments(model)
        self._cache_argument = next((name for name in _CACHE_ARGUMENTS if name in self.arguments), "past_key_values")
        stored = self._keys_and_values()
        self.can_roll_back = bool(stored)
        # Otherwise an estimate: as if every layer kept keys and values of the hidden size.
        estimate = 2 * self.config.num_hidden_layers * self.config.hidden_size * dtype.itemsize
        self.slot_bytes: int = sum(part.nbytes for part in stored) // 2 or estimate

    def __call__(self, tokens: Sequence[int], cache: Any, *, short_rope: bool = False, **options: Any) -> Any:
        self._short_rope = short_rope
        options[self._cache_argument] = cache
        return self.module(torch.tensor([tokens], device=self.module.device), use_cache=True, **options)

    def _choose_factors_by_sequence(self) -> None:
        """transformers picks LongRoPE's factors by the highest position in a call, so the start of a long prompt
        would get the short ones. Its rotary embedding is therefore shown one more position, past the boundary."""

        def rotate(original: Any, x: torch.Tensor, position_ids: torch.Tensor, *more: Any, **options: Any) -> Any:
            if self._short_rope:
                return original(x, position_ids, *more, **options)
            longer = functional.pad(position_ids, (0, 1), value=self.short_context)
            return tuple(part[..., :-1, :] for part in original(x, longer, *more, **options))

        embeddings = [part for part in self.module.modules() if type(part).__name__.endswith("RotaryEmbedding")]
        embeddings = [part for part in embeddings if "position_ids" in _arguments(part)]
        if not embeddings:
            raise ConfigError(
                f"this model's LongRoPE factors cannot be chosen: give --max-model-len {self.short_context}"
            )
        for part in embeddings:
            part.forward = partial(rotate, part.forward)

    def _keys_and_values(self) -> list[torch.Tensor]:
        """Those of two tokens, if they are all that the model remembers."""
        kinds = set(getattr(self.config, "layer_types", None) or ())
        stateful = getattr(self.module, "_is_stateful", False) or self._cache_argument in _STATE_ARGUMENTS
        if stateful or kinds - _ATTENTION_LAYERS:
            return []
        cache = new_cache()
        with torch.no_grad():
            self([0, 1], cache)
        stored = [part for layer in cache.layers for part in (layer.keys, layer.values)]
        return stored if all(part is not None and part.shape[-2] == 2 for part in stored) else []

    def _is_spare(self, name: str) -> bool:
        layer = re.search(r"\blayers\.(\d+)\.", name)
        predicts = getattr(self.config, "num_nextn_predict_layers", 0) and layer
        return bool(re.match(OTHER_PARTS, name) or (predicts and int(predicts[1]) >= self.config.num_hidden_layers))


def new_cache() -> Any:
    # Given a config, it would forget what has left a layer's window, which a rollback needs again.
    return transformers.DynamicCache()


def cache_of(result: Any) -> Any:
    """What a call has left for the next, or None if the model keeps nothing."""
    return next((result[name] for name in _CACHE_ARGUMENTS if name in result), None)


def _arguments(module: torch.nn.Module) -> set[str]:
    return set(inspect.signature(module.forward).parameters)


def _auto_class(config: Any) -> Any:
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return None
