"""Streams that each send one request after another, as lightly as Python can."""

import asyncio
import itertools
import os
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
    cpu_seconds: Mapping[str, float]  # by program

    def since(self, start: "Reading") -> "Reading":
        cpu = {name: seconds - start.cpu_seconds[name] for name, seconds in self.cpu_seconds.items()}
        return Reading(self.seconds - start.seconds, self.tokens - start.tokens, self.rounds - start.rounds, cpu)

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


def measure(address: str, texts: Sequence[Text], streams: int, tokens: int, pids: Mapping[str, int]) -> Reading:
    """The time for that many tokens in all, after a quarter as many. Every token is checked."""
    processes = {name: psutil.Process(pid) for name, pid in {**pids, "client": os.getpid()}.items()}
    return uvloop.run(_measure(address, _requests(texts), streams, tokens, processes))


def _requests(texts: Sequence[Text]) -> Iterator[tuple[list[int], list[int]]]:
    """Prompts, each with its answer."""
    for number, text in enumerate(itertools.cycle(texts)):
        start = text.prompt_length + number * _OFFSET_STEP % (ANSWER_TOKENS - _REQUEST_TOKENS)
        yield text.tokens[:start], text.tokens[start : start + _REQUEST_TOKENS]


async def _measure(
    address: str,
    requests: Iterator[tuple[list[int], list[int]]],
    streams: int,
    tokens: int,
    processes: Mapping[str, psutil.Process],
) -> Reading:
    received, goal, reached = 0, 0, asyncio.Event()

    async def stream() -> None:
        nonlocal received
        for prompt, expected in requests:
            request = pb.GenerateRequest(max_tokens=len(expected), ignore_eos=True)
            request.token_ids.ids.extend(prompt)
            request.sampling.temperature = 0
            answer: list[int] = []
            async for chunk in stub.Generate(request):
                answer += chunk.token_ids
                received += len(chunk.token_ids)
                if received >= goal:
                    reached.set()
            if answer != expected:
                raise RuntimeError("the tokens are not those that were recorded")

    async def read_after(more: int) -> Reading:
        nonlocal goal
        goal = received + more
        reached.clear()
        await reached.wait()
        now, count = time.perf_counter(), received
        cpu = {name: sum(process.cpu_times()[:2]) for name, process in processes.items()}
        return Reading(now, count, (await stub.Info(pb.GenerationInfoRequest())).acceptance.rounds, cpu)

    async with grpc.aio.insecure_channel(address) as channel, asyncio.TaskGroup() as group:
        stub = GenerationStub(channel)
        tasks = [group.create_task(stream()) for _ in range(streams)]
        start = await read_after(tokens // 4)
        end = await read_after(tokens)
        for task in tasks:
            task.cancel()
    return end.since(start)
