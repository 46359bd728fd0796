"""The runner for architectures that the native decoder lacks. Each sequence takes a forward call of its own."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers

from draftwire.engine.backends.torch.torch_cache import ancestry
from draftwire.engine.models.config import refuse_quantized
from draftwire.engine.runner import Capabilities, Output, Segment
from draftwire.engine.runners.unpaged import Held, UnpagedRunner
from draftwire.engine.weights.hub import ModelFiles
from draftwire.errors import ConfigError, first_line
from draftwire.hidden_states import FINAL_NORM
from draftwire.tree import TokenTree

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_WINDOWS = ("sliding_window", "window_size", "attention_chunk_size")
_PROBE_TOLERANCE = 0.03  # of the logits' spread: above the rounding of bfloat16, and below a misplaced token


def read_config(files: ModelFiles) -> Any:
    """The model's transformers config, unless it shows that the model cannot be served."""
    family = files.config.get("model_type", str)
    refuse_quantized(files.config)
    if family not in transformers.CONFIG_MAPPING:
        raise files.config.error("model_type", f"'{family}' is not known to transformers {transformers.__version__}")
    try:
        config = transformers.AutoConfig.from_pretrained(files.folder, trust_remote_code=False)
    except Exception as error:  # each architecture checks its own fields, and raises what it likes
        raise ConfigError(f"transformers cannot read the config of {files.name}: {first_line(error)}") from None
    if config.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise files.config.error("model_type", f"'{family}' is not a decoder-only language model")
    text = config.get_text_config()
    stateful = getattr(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], "_is_stateful", False)
    if stateful or set(getattr(text, "layer_types", None) or ()) - _ATTENTION_LAYERS:
        raise _cannot_roll_back(files.name, family)
    rope = getattr(text, "rope_scaling", None) or {}
    if (kind := rope.get("rope_type", rope.get("type"))) in ("dynamic", "longrope"):
        raise files.config.error("rope_type", f"'{kind}' depends on the sequence's length, so drafts would change text")
    return config


class TransformersModel:
    """A loaded model, and what trying it has shown about its cache."""

    def __init__(self, files: ModelFiles, config: Any, dtype: torch.dtype, device: str) -> None:
        transformers.utils.logging.disable_progress_bar()
        loader: Any = transformers.AutoModelForCausalLM
        try:
            model, report = loader.from_pretrained(
                files.folder, config=config, dtype=dtype, trust_remote_code=False, output_loading_info=True
            )
            self.module = model.to(device).eval()
        except Exception as error:
            raise ConfigError(f"transformers cannot load {files.name}: {first_line(error)}") from None
        if report["missing_keys"]:  # transformers fills these with random numbers
            raise ConfigError(f"{files.name} lacks the tensor {min(report['missing_keys'])}")
        if report["unexpected_keys"]:  # it leaves out those that the architecture knows to be spare
            raise ConfigError(
                f"{files.name} has a tensor that its model does not use: {min(report['unexpected_keys'])}"
            )
        self.config = config.get_text_config()
        self.arguments = set(inspect.signature(model.forward).parameters)
        with torch.no_grad():
            self([0, 1], cache := _new_cache())
        stored = [part for layer in cache.layers for part in (layer.keys, layer.values)]
        if not stored or any(part is None or part.shape[-2] != 2 for part in stored):
            raise _cannot_roll_back(files.name, config.model_type)
        self.slot_bytes: int = sum(part.nbytes for part in stored) // 2

    def __call__(self, tokens: Sequence[int], cache: Any, **options: Any) -> Any:
        options["cache" if "cache" in self.arguments else "past_key_values"] = cache  # renamed during version 5
        return self.module(torch.tensor([tokens], device=self.module.device), use_cache=True, **options)


class TransformersRunner(UnpagedRunner):
    def __init__(self, model: TransformersModel, slots: int, longest: int) -> None:
        super().__init__(Capabilities(prefix_reuse=False, sequence_slots=min(slots, longest)), slots)
        self._model = model
        self._caches: dict[int, Any] = {}
        self._last_residual: torch.Tensor | None = None
        # transformers reports the final norm's output in place of the last layer's.
        stacks = (each for each in model.module.modules() if isinstance(each, torch.nn.ModuleList))
        if layers := next((stack for stack in stacks if len(stack) == model.config.num_hidden_layers), None):
            layers[-1].register_forward_hook(self._keep_residual)
        # A mask of ours would replace the one that holds the model's window.
        windowed = any(0 < (getattr(model.config, name, None) or 0) < longest for name in _WINDOWS)
        trees = "position_ids" in model.arguments and not windowed and self._obeys_tree_masks()
        self.capabilities = replace(self.capabilities, trees=trees)

    def open(self, sequence: int, prefix: Sequence[int] = (), salt: int = 0) -> None:
        super().open(sequence)
        self._caches[sequence] = _new_cache()

    def release(self, sequence: int) -> None:
        super().release(sequence)
        del self._caches[sequence]

    def commit(self, sequence: int, path: Sequence[int] = ()) -> None:
        base = self.length(sequence)
        nodes = [base + node for node in path]
        for layer in self._caches[sequence].layers:
            for part in (layer.keys, layer.values):
                part[..., base : base + len(path), :] = part[..., nodes, :]
            layer.keys, layer.values = (part[..., : base + len(path), :] for part in (layer.keys, layer.values))
        super().commit(sequence, path)

    @torch.no_grad()
    def run(self, segments: Sequence[Segment]) -> list[Output]:
        return [self._forward(segment) for segment in segments]

    def _forward(self, segment: Segment) -> Output:
        held = self._extend(segment)
        options: dict[str, Any] = {} if held.branch.is_chain else self._tree_inputs(held, segment.rows)
        if "logits_to_keep" in self._model.arguments:
            options["logits_to_keep"] = max(segment.outputs, 1)
        tokens = [*segment.trunk, *segment.branch.tokens]
        result = self._model(tokens, self._caches[segment.sequence], output_hidden_states=True, **options)
        *inputs, final = result.hidden_states
        states = {**dict(enumerate(inputs)), len(inputs): self._last_residual, FINAL_NORM: final}
        tapped = [states.get(tap) for tap in segment.taps]
        # Some models project their states to another width, which no head reads.
        usable = [
            state[0] for state in tapped if state is not None and state.shape[2] == self._model.config.hidden_size
        ]
        logits = result.logits[0, result.logits.shape[1] - segment.outputs :].float().cpu().numpy()
        taps = torch.stack(usable, 1) if usable and len(usable) == len(tapped) else None
        return Output(segment.rows, logits, final[0, segment.rows - segment.outputs :], taps)

    def _tree_inputs(self, held: Held, rows: int) -> dict[str, torch.Tensor]:
        trunk, module = len(held.trunk), self._model.module
        nodes = min(rows, len(held.branch))
        visible = np.arange(len(held)) <= np.arange(len(held) - rows, len(held))[:, None]
        visible[-nodes:, trunk:] = ancestry(held.branch.parents)[-nodes:]
        mask = torch.zeros(visible.shape, dtype=module.dtype)
        mask[~torch.from_numpy(visible)] = torch.finfo(module.dtype).min
        positions = [*range(trunk), *(trunk - 1 + depth for depth in held.branch.depths)][-rows:]
        return {
            "attention_mask": mask[None, None].to(module.device),
            "position_ids": torch.tensor([positions], device=module.device),
        }

    def _keep_residual(self, layer: torch.nn.Module, inputs: object, output: Any) -> None:
        self._last_residual = output if isinstance(output, torch.Tensor) else output[0]

    def _obeys_tree_masks(self) -> bool:
        """Whether a node that has siblings before it gets the logits that it gets alone."""
        logits = []
        for branch in (TokenTree.chain([7]), TokenTree((3, 4, 5, 6, 7), (-1,) * 5)):
            self.open(sequence := -1)
            self.reserve(sequence, 2 + len(branch))
            try:
                logits.append(self.run([Segment(sequence, [1, 2], branch, outputs=1)])[0].logits[0])
            except (ValueError, RuntimeError, IndexError, TypeError):  # how models refuse a mask of four dimensions
                return False
            finally:
                self.release(sequence)
        return bool(np.std(logits[1] - logits[0]) <= _PROBE_TOLERANCE * np.std(logits[0]))


def _new_cache() -> Any:
    # Given a config, it would forget what has left a layer's window, which a rollback needs again.
    return transformers.DynamicCache()


def _cannot_roll_back(name: str, family: str) -> ConfigError:
    return ConfigError(f"{name} is a '{family}' model, whose state cannot be rolled back when a proposal is rejected")
