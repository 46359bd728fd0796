"""The round loop: plan, propose, verify, emit."""

import asyncio
import time
from collections.abc import AsyncGenerator

from draftwire.hidden_states import NO_STATES
from draftwire.proposal import NO_BUDGET, NO_PROPOSAL, Proposal
from orchestrator.choice import Choice
from orchestrator.planning.plan import Plan, Situation, lead_rule
from orchestrator.round import Round
from orchestrator.streams.draft_stream import DraftStream
from orchestrator.streams.target_stream import TargetStream


async def run_rounds(choice: Choice, plan: Plan, drafter: DraftStream, target: TargetStream) -> AsyncGenerator[Round]:
    """A round is one of the target's passes. With no lead and no work ahead, the two services take turns."""
    drafter.on_late = lambda base, offer: target.offer(base, plan.prune(offer.proposal).tree)
    lead_for, finished = lead_rule(plan), False
    try:
        while not finished:
            committed, started, led = len(choice.tokens), time.perf_counter(), target.is_leading
            streams = target.neighbours
            wanted = plan.wants_drafter(streams, connected=drafter.info is not None)
            info = drafter.info if wanted and drafter.ready() else None
            budget, offer, proposal, ahead = NO_BUDGET, None, NO_PROPOSAL, None
            # The first round runs the prompt, on both services at once, and its token waits for no proposal.
            # Nor is one asked for that the target would outrun.
            if info and choice.generated and not target.has_results and (not led or lead_for(True)):
                room = choice.max_length - committed - 1
                budget = plan.budget(Situation(info, drafter.round_trip_ms, room, streams))
                offer = await drafter.propose(budget, plan.timeout)
            if offer:
                proposal = plan.prune(offer.proposal)
                ahead = plan.ahead(proposal)
            if ahead:
                drafter.work_ahead(ahead)
            proposed = time.perf_counter()

            lead = lead_for(info is not None and (offer is not None or not budget))
            verdict = await target.verify(
                proposal.tree, drafter.indices if wanted else NO_STATES, drafter.forward, lead
            )
            times = 1e3 * (proposed - started), 1e3 * (time.perf_counter() - proposed)
            drafter.forward(verdict.hidden_states)
            if verdict.tree is not None and verdict.tree is not proposal.tree and verdict.tree != proposal.tree:
                proposal = Proposal(verdict.tree, (1.0,) * len(verdict.tree))

            if verdict.prompt_logprobs:  # they can be many
                chunk = await asyncio.to_thread(choice.commit, verdict, len(proposal.tree))
            else:
                chunk = choice.commit(verdict, len(proposal.tree))
            finished = chunk.finish is not None
            late = drafter.late()
            round = Round(choice.name, committed, budget, offer, proposal, ahead, verdict, chunk, late, *times, led)
            plan.observe(round)
            yield round
    finally:
        target.close(finished)
        drafter.close(finished)
