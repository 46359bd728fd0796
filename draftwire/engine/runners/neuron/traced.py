"""What we add to the graphs that NxD Inference traces. Each class goes in front of one of its own.

None of it has been through the Neuron compiler. So it keeps to comparisons, minima, gathers and scatters of 32-bit
numbers, which NxD Inference's own graphs use too, and it adds no input.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from draftwire.engine.runners.neuron.cache_line import FREE, VISIBLE
from draftwire.hidden_states import FINAL_NORM


class Tapped(torch.nn.Module):
    """Only the first output is handed on, so it is [batch, numbers]: the logits, then [positions, taps, width]."""

    taps: Sequence[int]
    layers: Any
    norm: Any
    lm_head: Any
    vocab_size: int

    def forward(self, *arguments: Any, **options: Any) -> list[torch.Tensor]:
        states: dict[int, torch.Tensor] = {}

        def keep(tap: int, module: torch.nn.Module, inputs: Sequence[torch.Tensor], output: torch.Tensor) -> None:
            states[tap] = output if tap == FINAL_NORM else inputs[0]

        # NxD Inference blanks the logits' last columns as padding, even where the head has already cut that off.
        self.lm_head.keep_padded_output = True
        modules = [*self.layers, self.norm]  # the last is both what reads tap N and what gives FINAL_NORM
        hooks = [modules[tap].register_forward_hook(partial(keep, tap)) for tap in self.taps]
        try:
            logits, *cache = super().forward(*arguments, **options)
        finally:
            for hook in hooks:
                hook.remove()
        parts = [logits[:, :, : self.vocab_size]]  # the head may be padded
        if self.taps:
            parts.append(torch.stack([states[tap] for tap in self.taps], dim=2).float())
        return [torch.cat([part.flatten(1) for part in parts], dim=1), *cache]


class TreeVerifying(torch.nn.Module):
    """Reads a step as `cache_line.py` writes it, where NxD Inference would take it for a chain."""

    speculation_length: int

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, *others: Any) -> Any:
        if tokens.shape[1] != self.speculation_length:
            return super().forward(tokens, mask, positions, *others)
        # Given rotary positions, it takes the ordinary ones only for the slots to write.
        slots = _lowest_free_slots(mask, self.speculation_length)
        return super().forward(tokens, (mask == VISIBLE).to(mask.dtype), slots, *others, rotary_position_id=positions)

    def get_model_output(self, **arguments: Any) -> Any:
        positions = arguments["rotary_position_ids"]
        if positions is not None:
            arguments["active_mask"] = _ancestry(positions)[:, None]
        return super().get_model_output(**arguments)  # type: ignore[misc]


def _lowest_free_slots(mask: torch.Tensor, count: int) -> torch.Tensor:
    """From [batch, slots] to [batch, count]. NxD Inference warms up with a full mask, which gives the last slot."""
    last = mask.shape[1] - 1
    free = torch.where(mask == FREE, torch.arange(last + 1, dtype=mask.dtype, device=mask.device), last)
    slots = []
    for _ in range(count):
        slots.append(free.amin(dim=1, keepdim=True))
        free = torch.where(free == slots[-1], last, free)
    return torch.cat(slots, dim=1)


def _ancestry(positions: torch.Tensor) -> torch.Tensor:
    """From a depth-first tree's [batch, rows] to [batch, rows, rows]: for each row, itself and its ancestors."""
    count = positions.shape[1]
    rows = torch.arange(count, dtype=positions.dtype, device=positions.device)
    # A row's descendants follow it, up to the next row that is no deeper.
    outside = (rows[None, :] > rows[:, None]) & (positions[:, None, :] <= positions[:, :, None])
    ends = torch.where(outside, rows, count).amin(dim=2)
    return (rows[:, None] >= rows[None, :]) & (rows[:, None] < ends[:, None, :])


class AcceptedOnHost(torch.nn.Module):
    """For the fused model, which expects the next round to start where its own greedy acceptance stopped."""

    target_model: Any

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, *others: Any) -> Any:
        *outputs, buffer = super().forward(tokens, mask, positions, *others)
        if tokens.shape[1] > 1:
            return [*outputs, buffer]
        # The head starts each round from the state before its first token. Keep one for wherever sampling stops.
        states = self.target_model.full_hidden_states  # [batch, rows, width]
        following = positions + torch.arange(1, 1 + states.shape[1], dtype=positions.dtype, device=positions.device)
        lines = others[0][:, None].expand_as(following)
        lines = torch.where(lines < 0, len(buffer) - 1, lines)  # the last line is for a batch's padding
        return [*outputs, torch.index_put(buffer, (lines, following % buffer.shape[1]), states)]

    def _eagle_token_gen_forward(self, *arguments: Any, **options: Any) -> list[torch.Tensor]:
        """The drafted tokens replace the head's logits, among which the host might break a tie otherwise."""
        verified, greedy, _, *others = super()._eagle_token_gen_forward(*arguments, **options)  # type: ignore[misc]
        return [verified, greedy, verified[:, 1:], *others]


class Eagle3Target(torch.nn.Module):
    """Without sequence parallelism, NxD Inference cuts a prompt's last row to one of the four states that it joins."""

    sliced_hidden: bool

    def get_model_output(self, **arguments: Any) -> tuple[torch.Tensor, Any]:
        states, cache = super().get_model_output(**arguments)  # type: ignore[misc]
        self.sliced_hidden = arguments["is_for_context_encoding"]
        if self.sliced_hidden:
            last = arguments["position_ids"].max(dim=1, keepdim=True).indices
            states = states.gather(1, last[:, :, None].expand(-1, -1, states.shape[2]))
        return states, cache
