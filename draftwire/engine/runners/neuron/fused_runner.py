"""The runner over a target that is compiled together with its EAGLE head. It has never run on Neuron hardware.

A step takes one token. The device drafts a chain after it, greedily, and verifies that. Only the chain and the target's
logits are used: the host samples and accepts as it does for any other proposal, so the head cannot change the text.
"""

from dataclasses import replace
from typing import Any

import torch

from draftwire.engine.runner import Output
from draftwire.engine.runners.neuron.neuron_runner import Feed, NeuronRunner, Result
from draftwire.engine.runners.neuron.plan import Plan
from draftwire.tree import TokenTree


class FusedRunner(NeuronRunner):
    def __init__(self, model: Any, plan: Plan, vocab_size: int, hidden_size: int) -> None:
        super().__init__(model, plan, vocab_size, hidden_size)
        self.capabilities = replace(self.capabilities, fused_head=True)

    @property
    def _step_rows(self) -> int:
        return 1

    def _unpack(self, reply: Any, *, prefill: bool) -> list[Result]:
        """As `traced.AcceptedOnHost` leaves them."""
        chains, logits = reply.fused_outputs[4:6]
        no_states = torch.empty(self._plan.longest, 0, self._hidden_size)
        return [
            Result(rows[:, : self._vocab_size], no_states, () if prefill else chain.tolist())
            for chain, rows in zip(chains, logits, strict=True)
        ]

    def _output(self, feed: Feed) -> Output:
        # No drafter is of use to this target, so one that asks for states is not told how to get them.
        feed.segment = replace(feed.segment, taps=())
        output, held, step = super()._output(feed), feed.held, feed.last_step
        room = min(feed.segment.room, held.reserved - len(held))
        if not step or held.branch or room < 1:
            return output
        held.branch = TokenTree.chain(step.drafted[:room])
        feed.line.add_nodes(range(len(held.branch)))
        logits = torch.cat([feed.logits, step.logits[1 : 1 + len(held.branch)]])
        return replace(output, logits=logits, drafted={feed.segment.sequence: held.branch})
