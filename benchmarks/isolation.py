"""What one hostile or very large request costs a stream that is running beside it, and the programs' memory.

    python -m benchmarks.isolation [--model MODEL]

Linux only. Each request has a minute, and a program that grows by a gigabyte is killed, which ends the run.
"""

import argparse
import itertools
import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc
import httpx
import psutil

from benchmarks.harness import table
from benchmarks.programs import Programs
from draftwire.client import Client
from draftwire.errors import DraftwireError
from draftwire.process.options import DEFAULT_DRAFT
from draftwire.v1 import draft_pb2, target_pb2
from tests.faults.programs import free_address
from tests.support.hostile import PAST_A_LIMIT, TOO_COMPLEX, with_chat, with_prompt, with_schema

SECONDS = 60
MOST_GROWTH_MB = 1000
TOOLS_TEMPLATE = "{{ tools | tojson | truncate(500) }}{% for m in messages %}{{ m.content }}{% endfor %}"

Send = Callable[[], str]  # gives the status


def record(fields: int) -> dict[str, Any]:
    properties = {f"field_{index}": {"type": "string", "description": "What it holds."} for index in range(fields)}
    return {"type": "object", "properties": properties, "required": list(properties)}


# Ten times what a busy client sends.
TEN_TIMES = {
    "a prompt of 7,000 tokens": lambda: with_prompt("word " * 7000),
    "500 messages": lambda: with_chat(messages=[{"role": "user", "content": "Go on."}] * 500),
    "300 tools": lambda: with_chat(
        tools=[{"type": "function", "function": {"name": f"f{i}", "parameters": record(5)}} for i in range(300)],
        tool_choice="required",
    ),
    "a schema of 300 fields": lambda: with_schema(record(300)),
    "3,000 biases": lambda: with_prompt("Hi", logit_bias=dict.fromkeys(map(str, range(3000)), 1)),
    "40 stop strings": lambda: with_prompt("Hi", stop=[f"stop {index}" for index in range(40)]),
    "80 prompts with 20 log-probabilities": lambda: with_prompt(["Hi"] * 80, logprobs=20),
}


@dataclass
class Watch:
    pause: float = 0.0  # the longest between two chunks
    health: float = 0.0  # the slowest answer
    growth_mb: float = 0.0


class Bystander:
    """Streams without end, polls /health, and adds up the memory of the programs and their children."""

    def __init__(self, client: Client, url: str) -> None:
        self._watch, self._base_mb = Watch(), float("inf")
        self._last_chunk = time.monotonic()
        for work in (partial(self._stream, client), partial(self._poll, url), self._weigh):
            threading.Thread(target=work, daemon=True).start()

    @contextmanager
    def watching(self) -> Iterator[Watch]:
        time.sleep(0.5)
        self._base_mb, self._watch = memory_mb(), Watch()
        yield self._watch
        time.sleep(0.3)
        self._watch.pause = max(self._watch.pause, time.monotonic() - self._last_chunk)
        self._watch = Watch()

    def _stream(self, client: Client) -> None:
        with suppress(DraftwireError, ValueError):  # the run is over
            for seed in itertools.count():
                for _ in client.generate("Once", seed=seed, max_tokens=200, ignore_eos=True):
                    now = time.monotonic()
                    self._watch.pause, self._last_chunk = max(self._watch.pause, now - self._last_chunk), now

    def _poll(self, url: str) -> None:
        with httpx.Client(timeout=SECONDS) as http, suppress(httpx.HTTPError):
            while True:
                seconds = http.get(f"{url}/health").elapsed.total_seconds()
                self._watch.health = max(self._watch.health, seconds)
                time.sleep(0.1)

    def _weigh(self) -> None:
        while True:
            self._watch.growth_mb = max(self._watch.growth_mb, memory_mb() - self._base_mb)
            if self._watch.growth_mb > MOST_GROWTH_MB:
                for child in psutil.Process().children():
                    child.kill()
            time.sleep(0.02)


def memory_mb() -> float:
    """Pages that a grammar's process shares with the one that forked it count twice."""
    total = 0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += child.memory_info().rss
    return total / 1e6


def over_http(http: httpx.Client, route: str, body: dict[str, Any], *_: str) -> Send:
    content = json.dumps(body, separators=(",", ":")).encode()
    return lambda: str(http.post(route, content=content).status_code)


def opening(address: str, method: str, kind: Any, tokens: int) -> Send:
    fields = {"tokens": [1] * tokens, "prompt_length": 1, "max_length": tokens + 1}
    message = kind(open={"opening": fields}).SerializeToString()

    def send() -> str:
        with grpc.insecure_channel(address) as channel:
            call = channel.stream_stream(f"/draftwire.v1.{method}")(iter([message]), timeout=SECONDS)
            return str(call.code().name)

    return send


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_DRAFT)
    model = parser.parse_args().model
    with Programs() as programs:
        target, drafter, address = programs.target(f"--model={model}"), programs.drafter(model="suffix"), free_address()
        client = programs.client(target, drafter.address, f"--http={address}", f"--chat-template={TOOLS_TEMPLATE}")
        http = programs.enter_context(httpx.Client(base_url=f"http://{address}", timeout=SECONDS))
        verify = partial(opening, target.address, "Target/Verify", target_pb2.VerifyRequest)
        propose = partial(opening, drafter.address, "Draft/Propose", draft_pb2.ProposeRequest)
        requests: dict[str, Callable[[], Send]] = {
            "nothing": lambda: lambda: time.sleep(3) or "",
            "the first schema, which starts the grammars' worker": lambda: over_http(http, *with_schema(record(1))),
            **{
                name: lambda make=make: over_http(http, *make())
                for name, make in (PAST_A_LIMIT | TOO_COMPLEX | TEN_TIMES).items()
            },
            "60 million tokens on Verify": partial(verify, 60_000_000),
            "8 million tokens on Verify": partial(verify, 8_000_000),
            "10 million tokens on Propose": partial(propose, 10_000_000),
        }
        bystander, rows = Bystander(client, str(http.base_url).rstrip("/")), []
        for name, prepare in requests.items():
            send = prepare()
            with bystander.watching() as watch:
                started = time.monotonic()
                status = send()
                seconds = time.monotonic() - started
            times = (f"{each:.2f}" for each in (seconds, watch.pause, watch.health))
            rows.append([name[0].upper() + name[1:], status, *times, f"{watch.growth_mb:.0f}"])
    print(table(["Request", "Status", "Answered in, s", "Longest pause, s", "Slowest /health, s", "Growth, MB"], rows))


if __name__ == "__main__":
    main()
