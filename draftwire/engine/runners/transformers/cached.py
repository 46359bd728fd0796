"""The runner for a transformers model whose only memory is keys and values, which can be rolled back."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from draftwire.engine.backends.torch.torch_cache import ancestry
from draftwire.engine.runner import Capabilities, Output, Segment
from draftwire.engine.runners.transformers.module import TransformersModel, new_cache
from draftwire.engine.runners.unpaged import Held, UnpagedRunner, joined
from draftwire.hidden_states import FINAL_NORM
from draftwire.images.spans import ImageSpan
from draftwire.tree import TokenTree

_WINDOWS = ("sliding_window", "window_size", "attention_chunk_size")
_PROBE_TOLERANCE = 0.03  # of the logits' spread: above the rounding of bfloat16, and below a misplaced token


class TransformersRunner(UnpagedRunner):
    def __init__(self, model: TransformersModel, slots: int, longest: int) -> None:
        able = Capabilities(prefix_reuse=False, sequence_slots=min(slots, longest), short_context=model.short_context)
        super().__init__(able, slots)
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

    def open(
        self,
        sequence: int,
        prefix: Sequence[int] = (),
        salt: int = 0,
        short_rope: bool = False,
        images: Sequence[ImageSpan] = (),
    ) -> None:
        super().open(sequence, short_rope=short_rope)
        self._caches[sequence] = new_cache()

    def release(self, sequence: int) -> None:
        super().release(sequence)
        del self._caches[sequence]

    def _move_to_trunk(self, sequence: int, path: Sequence[int]) -> None:
        base = self.length(sequence)
        nodes = [base + node for node in path]
        for layer in self._caches[sequence].layers:
            for part in (layer.keys, layer.values):
                part[..., base : base + len(path), :] = part[..., nodes, :]
            layer.keys, layer.values = (part[..., : base + len(path), :] for part in (layer.keys, layer.values))

    @torch.no_grad()
    def run(self, batch: Sequence[Segment]) -> Output:
        return joined([self._forward(segment) for segment in batch])

    def _forward(self, segment: Segment) -> Output:
        held = self._extend(segment)
        options: dict[str, Any] = {} if held.branch.is_chain else self._tree_inputs(held, segment.rows)
        if "logits_to_keep" in self._model.arguments:
            options["logits_to_keep"] = max(segment.outputs, 1)
        tokens = [*segment.trunk, *segment.branch.tokens]
        cache = self._caches[segment.sequence]
        result = self._model(tokens, cache, short_rope=held.short_rope, output_hidden_states=True, **options)
        *inputs, final = result.hidden_states
        states = {**dict(enumerate(inputs)), len(inputs): self._last_residual, FINAL_NORM: final}
        tapped = [states.get(tap) for tap in segment.taps]
        # Some models project their states to another width, which no head reads.
        usable = [
            state[0] for state in tapped if state is not None and state.shape[2] == self._model.config.hidden_size
        ]
        logits = result.logits[0, result.logits.shape[1] - segment.outputs :]
        taps = {segment.sequence: torch.stack(usable, 1)} if usable and len(usable) == len(tapped) else {}
        return Output(logits, final[0, segment.rows - segment.outputs :], taps)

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
                logits.append(self.run([Segment(sequence, [1, 2], branch, outputs=1)]).logits[0].numpy())
            except (ValueError, RuntimeError, IndexError, TypeError):  # how models refuse a mask of four dimensions
                return False
            finally:
                self.release(sequence)
        return bool(np.std(logits[1] - logits[0]) <= _PROBE_TOLERANCE * np.std(logits[0]))
