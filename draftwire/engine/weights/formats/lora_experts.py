"""LoRA on a mixture of experts. An adapter and its base may each stack a layer's experts, or keep them apart."""

import re
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch

from draftwire.engine.weights.names import GRANITE_EXPERTS, OTHER_PARTS
from draftwire.engine.weights.stored import StoredTensor

Pair = tuple[StoredTensor, StoredTensor]  # [outputs, rank] and [rank, inputs]


@dataclass(frozen=True)
class Stacking:
    """How transformers stacks a layer's experts: in `gate_up_proj` and `down_proj`, each [experts, outputs, inputs]."""

    gpt_oss: bool  # it has the inputs first, and its gates and ups take turns

    def rows(self, stack: str, outputs: int) -> dict[str, slice]:
        """The outputs that belong to each projection."""
        if stack == "down_proj":
            return {"down_proj": slice(None)}
        if self.gpt_oss:
            return {"gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)}
        return {"gate_proj": slice(outputs // 2), "up_proj": slice(outputs // 2, None)}

    def unstack(self, tensors: MutableMapping[str, Any]) -> None:
        """Give each expert matrices of its own, so that one can be merged without the others."""
        for name in list(tensors):
            module, _, stack = _as_in_memory(name).rpartition(".")
            is_stack = stack in ("gate_up_proj", "down_proj") and len(tensors[name].shape) == 3
            if not is_stack or re.match(OTHER_PARTS, name):
                continue
            whole = tensors.pop(name)
            if self.gpt_oss:
                whole = whole.viewed(lambda each: each.mT)
            for projection, rows in self.rows(stack, whole.shape[1]).items():
                for expert in range(whole.shape[0]):
                    tensors[f"{module}.{expert}.{projection}.weight"] = whole.viewed(itemgetter((expert, rows)))

    def share_out(self, pair: Pair, stack: str, experts: int, transposed: bool) -> Iterator[tuple[str, Pair]]:
        """From PEFT's pair for a whole stack, that of each matrix in it, with the end of the matrix's name."""
        b, a = pair
        rank = a.shape[0] // experts
        for expert in range(experts):
            # The experts take turns in the columns of lora_B, and follow one another in the rows of lora_A.
            left = b.viewed(itemgetter((slice(None), slice(expert, None, experts))))
            right = a.viewed(itemgetter(slice(expert * rank, (expert + 1) * rank)))
            if transposed:
                left, right = right.viewed(torch.t), left.viewed(torch.t)
            for projection, rows in self.rows(stack, left.shape[0]).items():
                yield f"{expert}.{projection}.weight", (left.viewed(itemgetter(rows)), right)


def _as_in_memory(name: str) -> str:
    for stored, in_memory in GRANITE_EXPERTS.items():
        name = name.replace(stored, in_memory)
    return name


def identify_stacks(pairs: list[Pair], hidden: int, width: int) -> list[tuple[bool, list[str]]]:
    """PEFT does not save which stack a pair is for, and before 0.19.1 it could mistake outputs for inputs.

    Returns each reading that fits the shapes: whether the pairs are transposed, and each one's stack.
    """
    readings = []
    for transposed in (False, True):
        stacks = {(2 * width, hidden): "gate_up_proj", (hidden, width): "down_proj"}
        shapes = [(a.shape[1], b.shape[0]) if transposed else (b.shape[0], a.shape[1]) for b, a in pairs]
        if all(shape in stacks for shape in shapes):
            readings.append((transposed, [stacks[shape] for shape in shapes]))
    return readings
