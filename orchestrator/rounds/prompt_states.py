"""A prompt's hidden states, from the target to a head.

They pass through unread, on connections of their own, so that no token queues behind them.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

import grpc

from draftwire.info import DraftInfo, TargetInfo
from draftwire.v1 import draft_pb2, target_pb2
from orchestrator.replicas.pool import Replica

_GRACE_SECONDS = 2.0


async def relay_prompt_states(sequence: int, target: Replica[TargetInfo], drafter: Replica[DraftInfo]) -> None:
    """A failure only ends it, since the sequence's own streams report on both services."""
    source = target.bulk_stub.GetPromptStates(target_pb2.GetPromptStatesRequest(sequence=sequence))

    async def parts() -> AsyncIterator[draft_pb2.PutPromptStatesRequest]:
        with suppress(grpc.RpcError):
            async for part in source:
                yield draft_pb2.PutPromptStatesRequest(hidden_states=part.hidden_states)

    try:
        with suppress(grpc.RpcError):
            await drafter.bulk_stub.PutPromptStates(parts())
    finally:
        source.cancel()


def hurry(relay: asyncio.Task[None]) -> None:
    """For the sequence's first token. States that have not crossed soon after it would only keep the drafter behind."""
    asyncio.get_running_loop().call_later(_GRACE_SECONDS, relay.cancel)
