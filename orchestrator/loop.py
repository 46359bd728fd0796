"""The round loop: plan, propose, verify, emit."""

import asyncio
import time
from collections.abc import AsyncGenerator
from functools import partial

from draftwire.hidden_states import HiddenStateIndices
from draftwire.proposal import Budget, Proposal
from orchestrator.choice import Choice
from orchestrator.planning.plan import Plan, Situation
from orchestrator.round import Round
from orchestrator.streams.draft_stream import DraftStream
from orchestrator.streams.target_stream import TargetStream


async def run_rounds(choice: Choice, plan: Plan, drafter: DraftStream, target: TargetStream) -> AsyncGenerator[Round]:
    """Without `work_ahead` this is the serial loop, in which the two services take turns."""
    finished = False
    try:
        while not finished:
            committed, started = len(choice.tokens), time.perf_counter()
            wanted = plan.wants_drafter(streams := target.neighbours, connected=bool(drafter.info))
            # The first round runs the prompt, on both services at once, and its token waits for no proposal.
            info = drafter.info if wanted and drafter.ready() and choice.generated else None
            room = choice.max_length - committed - 1
            budget = plan.budget(Situation(info, drafter.round_trip_ms, room, streams)) if info else Budget()
            offer = await drafter.propose(budget, plan.timeout)
            proposal = plan.prune(offer.proposal) if offer else Proposal()
            if ahead := plan.ahead(proposal) if offer else None:
                drafter.work_ahead(ahead)
            proposed = time.perf_counter()

            indices = drafter.indices if wanted else HiddenStateIndices()
            verdict = await target.verify(proposal.tree, indices, drafter.forward)
            if verdict.tree is not None:
                proposal = Proposal(verdict.tree, (1.0,) * len(verdict.tree))
            times = 1e3 * (proposed - started), 1e3 * (time.perf_counter() - proposed)
            drafter.forward(verdict.hidden_states)

            commit = partial(choice.commit, verdict, len(proposal.tree))
            chunk = await asyncio.to_thread(commit) if verdict.prompt_logprobs else commit()  # they can be many
            finished = chunk.finish is not None
            round = Round(
                choice.name, committed, budget, offer, proposal, ahead, verdict, chunk, drafter.late(), *times
            )
            plan.observe(round)
            yield round
    finally:
        target.close(finished)
        drafter.close(finished)
