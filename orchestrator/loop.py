"""The round loop: plan, propose, verify, emit."""

import time
from collections.abc import AsyncGenerator

from draftwire.proposal import Budget
from orchestrator.choice import Choice
from orchestrator.draft_stream import DraftStream
from orchestrator.planner import Plan
from orchestrator.round import Round
from orchestrator.target_stream import TargetStream


async def run_rounds(choice: Choice, plan: Plan, drafter: DraftStream, target: TargetStream) -> AsyncGenerator[Round]:
    finished = False
    try:
        while not finished:
            committed, started = len(choice.tokens), time.perf_counter()
            # The first round runs the prompt, on both services at once, and its token waits for no proposal.
            drafting = drafter.ready() and choice.generated > 0
            room = choice.max_length - committed - 1
            budget = plan.budget(drafter.info, room, target.neighbours) if drafting else Budget()
            offered = await drafter.propose(budget, plan.timeout)
            proposal = plan.prune(offered)
            proposed = time.perf_counter()

            verdict = await target.verify(proposal.tree, drafter.indices, drafter.forward)
            verified = time.perf_counter()
            drafter.forward(verdict.hidden_states)

            chunk = choice.commit(verdict, len(proposal.tree))
            finished = chunk.finish is not None
            times = 1e3 * (proposed - started), drafter.compute_ms, 1e3 * (verified - proposed)
            round = Round(choice.name, committed, budget, offered, proposal, verdict, chunk, *times)
            plan.observe(round)
            yield round
    finally:
        target.close()
        drafter.close(finished)
