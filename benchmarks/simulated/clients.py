"""Streams that each send one request after another, as lightly as Python can."""

import asyncio
import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import grpc
import psutil
import uvloop

from benchmarks.simulated.recording import ANSWER_TOKENS, Text
from draftwire.v1 import generation_pb2 as pb
from draftwire.v1.generation_pb2_grpc import GenerationStub

_REQUEST_TOKENS = 192
_OFFSET_STEP = 13  # so that streams on one text are at different places in it


@dataclass(frozen=True)
class Reading:
    """Totals so far, or their differences."""

    seconds: float
    tokens: int
    rounds: int
    chunks: int
    cpu_seconds: Mapping[str, float]  # by program

    def since(self, start: "Reading") -> "Reading":
        cpu = {name: seconds - start.cpu_seconds[name] for name, seconds in self.cpu_seconds.items()}
        counts = self.tokens - start.tokens, self.rounds - start.rounds, self.chunks - start.chunks
        return Reading(self.seconds - start.seconds, *counts, cpu)

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


def measure(
    address: str, texts: Sequence[Text], streams: int, chain: int | None, seconds: float, pids: Mapping[str, list[int]]
) -> Reading:
    """What happens in that time, after half as long to settle. With no `chain`, the planner decides."""
    processes = {name: list(map(psutil.Process, own)) for name, own in pids.items()}
    return uvloop.run(_measure(address, _requests(texts, chain), streams, seconds, processes))


def _requests(texts: Sequence[Text], chain: int | None) -> Iterator[tuple[pb.GenerateRequest, list[int]]]:
    """Each with its answer."""
    for number, text in enumerate(itertools.cycle(texts)):
        start = text.prompt_length + number * _OFFSET_STEP % (ANSWER_TOKENS - _REQUEST_TOKENS)
        request = pb.GenerateRequest(max_tokens=_REQUEST_TOKENS, ignore_eos=True, num_speculative_tokens=chain)
        request.token_ids.ids.extend(text.tokens[:start])
        request.sampling.temperature = 0
        yield request, text.tokens[start : start + _REQUEST_TOKENS]


async def _measure(
    address: str,
    requests: Iterator[tuple[pb.GenerateRequest, list[int]]],
    streams: int,
    seconds: float,
    processes: Mapping[str, list[psutil.Process]],
) -> Reading:
    tokens = chunks = 0

    async def stream() -> None:
        nonlocal tokens, chunks
        for request, expected in requests:
            answer: list[int] = []
            async for chunk in stub.Generate(request):
                ids = chunk.token_ids[:]
                answer += ids
                tokens, chunks = tokens + len(ids), chunks + 1
            if answer != expected:
                raise RuntimeError("the tokens are not those that were recorded")

    async def read_after(wait: float) -> Reading:
        await asyncio.sleep(wait)
        rounds = (await stub.Info(pb.GenerationInfoRequest())).acceptance.rounds
        cpu = {name: sum(sum(each.cpu_times()[:2]) for each in own) for name, own in processes.items()}
        return Reading(time.perf_counter(), tokens, rounds, chunks, cpu)

    async with grpc.aio.insecure_channel(address) as channel, asyncio.TaskGroup() as group:
        stub = GenerationStub(channel)
        tasks = [group.create_task(stream()) for _ in range(streams)]
        start = await read_after(seconds / 2)
        end = await read_after(seconds)
        for task in tasks:
            task.cancel()
    return end.since(start)
