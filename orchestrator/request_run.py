"""An admitted request's choices, each of which runs its rounds whenever it has a turn."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing

from draftwire.generation import Chunk
from orchestrator.choice import Choice, Round
from orchestrator.chunk_buffer import ChunkBuffer
from orchestrator.request_record import RequestRecord
from orchestrator.turns import Share, Turns

_BUFFERED_CHUNKS = 256
_HICCUP_SECONDS = 0.25  # a choice keeps its turn for this long while its client is behind
_STALL_SECONDS = 60.0


class RequestRun:
    """A choice that gives up its turn leaves its target, and later goes on from its tokens, as after a failover."""

    def __init__(
        self,
        choices: Sequence[Choice],
        turns: Turns,
        record: RequestRecord,
        rounds: Callable[[Choice], AsyncGenerator[Sequence[Round]]],
    ) -> None:
        """The choices start at once. `rounds` puts one on a target."""
        self._turns = turns
        self._share = Share(time.monotonic())
        self._record = record
        self._rounds = rounds
        self._buffer = ChunkBuffer(_BUFFERED_CHUNKS, _STALL_SECONDS)
        self._prompt_cached = asyncio.Event()
        turns.admitted += len(choices)
        self._tasks = [asyncio.create_task(self._run(choice, leading=choice is choices[0])) for choice in choices]
        for task in self._tasks:
            task.add_done_callback(self._ended)

    async def chunks(self) -> AsyncGenerator[Chunk]:
        """Leaving early cancels the choices."""
        unfinished = len(self._tasks)
        try:
            while unfinished:
                if not self._buffer.items:
                    await self._buffer.arrival()
                chunk = self._buffer.take()
                unfinished -= chunk.finish is not None
                yield chunk
        except BaseException:
            for task in self._tasks:
                task.cancel()
            raise

    async def _run(self, choice: Choice, leading: bool) -> None:
        if not leading:
            await self._prompt_cached.wait()  # the other choices find the prompt in the first one's cache
        finished = False
        while not finished:
            await self._wait_for_client()
            async with self._turns.turn(self._share):
                if not self._buffer.full:
                    finished = await self._take_turn(choice)

    async def _wait_for_client(self) -> None:
        """Out of the queue meanwhile, or a few clients that have stopped reading would fill it."""
        self._turns.admitted -= 1
        try:
            await self._buffer.caught_up()
        finally:
            self._turns.admitted += 1

    async def _take_turn(self, choice: Choice) -> bool:
        """Whether the choice finished in it."""
        buffer = self._buffer
        self._record.choice_started(choice.name)
        async with aclosing(self._rounds(choice)) as groups:
            async for rounds in groups:
                self._prompt_cached.set()
                if rounds[0].prompt_logprobs:  # they can be many
                    chunk, used = await asyncio.to_thread(choice.commit, rounds)
                else:
                    chunk, used = choice.commit(rounds)
                self._record.add_chunk(choice.name, chunk, used)
                buffer.put(chunk)
                if chunk.finish:
                    return True
                if self._turns.is_owed(self._share) or (buffer.full and not await buffer.room(_HICCUP_SECONDS)):
                    break
        return False

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._turns.admitted -= 1
        if not task.cancelled() and (error := task.exception()):
            self._buffer.put(error)
