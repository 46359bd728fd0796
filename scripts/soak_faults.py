"""The programs of the soak, and what is done to them."""

import itertools
import json
import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import httpx
import psutil

from draftwire.client import Client
from draftwire.errors import FatalRequestError
from tests.faults.programs import (
    DRAFTERS,
    bring_up,
    draft_program,
    is_serving,
    loads,
    orchestrator_program,
    target_program,
)
from tests.faults.streams import Stream
from tests.support import trap
from tests.support.cluster import eventually, is_empty
from tests.support.hostile import PAST_A_LIMIT, TOO_COMPLEX
from tests.support.ports import free_address
from tests.support.processes import Program

# The methods of `Faults`, by how often each is chosen. Those that restart several targets take the longest.
KINDS = {
    "kill": 7,
    "terminate": 4,
    "freeze": 12,
    "cancel": 30,
    "oversized_request": 30,
    "complex_schema": 10,
    "fatal_request": 0.7,
    "hanging_request": 0.7,
    "rollout": 0.5,
}
QUANTIZATIONS = ("none", "int8")
SETTLE_SECONDS = 15.0
HOSTILE_CLIENTS = 3


class Fleet:
    def __init__(self, logs: Path) -> None:
        flags = "--max-num-batched-tokens", 16, "--drain-seconds", 1, "--pass-timeout", 4
        self.targets = [
            target_program(logs / f"target-{index}.log", *flags, wrapper=trap.Trap(), program=Program)
            for index in range(3)
        ]
        # Requests repeat, and this keeps long prefills among the faults' victims.
        self.targets[0].add_flags("--no-enable-prefix-caching")
        # A rollout ends with this one, and its streams have nowhere else to go.
        self.targets[-1].add_flags("--drain-seconds", 100)
        self.drafters = [draft_program(logs / f"draft-{kind}.log", kind, *flags, program=Program) for kind in DRAFTERS]
        self.http = free_address()
        own = "--draft-timeout", 0.5, "--http", self.http
        self.orchestrator = orchestrator_program(
            logs / "orchestrator.log", self.targets, self.drafters, *own, program=Program
        )
        self.programs = [self.orchestrator, *self.targets, *self.drafters]

    def memory_mb(self) -> dict[str, int]:
        return {each.log.stem: psutil.Process(each.process.pid).memory_info().rss // 10**6 for each in self.programs}

    def holding_cache(self) -> list[str]:
        deadline = time.monotonic() + SETTLE_SECONDS
        while True:
            services = zip((*self.targets, *self.drafters), loads(self.targets, self.drafters), strict=True)
            holding = [service.log.stem for service, load in services if not is_empty(load)]
            if not holding or time.monotonic() > deadline:
                return holding
            time.sleep(0.2)


class Faults:
    """A fault starts as soon as the ones that are under way allow it, so none is skipped."""

    def __init__(self, fleet: Fleet, pool: ThreadPoolExecutor, seed: int) -> None:
        self.count: Counter[str] = Counter()
        self.surprises: list[str] = []
        self._fleet = fleet
        self._pool = pool
        self._random = random.Random(seed)
        self._client = Client(fleet.orchestrator.address)
        self._outages: dict[Future[None], tuple[Program, str]] = {}
        self._requests: set[Future[None]] = set()
        self._quantizations = itertools.cycle(reversed(QUANTIZATIONS))

    def inject(self, kinds: Sequence[str], until: int) -> None:
        while self.count.total() < until:
            time.sleep(self._random.uniform(0.02, 0.3))
            (kind,) = self._random.choices(kinds, [KINDS[kind] for kind in kinds])
            getattr(self, kind)()
            self.count[kind] += 1
        self._settle()

    def kill(self) -> None:
        self._outage("kill", self._random.uniform(0.1, 1))

    def terminate(self) -> None:
        self._outage("terminate", self._random.uniform(0.1, 1))

    def freeze(self) -> None:
        # On both sides of the 7 seconds after which keepalives give a peer up.
        self._outage("freeze", self._random.uniform(0.1, 9))

    def cancel(self) -> None:
        self._send(self._leave_early, self._random.randint(1, 5))

    def oversized_request(self) -> None:
        self._send(self._post, self._random.choice(list(PAST_A_LIMIT.values())))

    def complex_schema(self) -> None:
        (make,) = self._random.choices(list(TOO_COMPLEX.values()), (4, 4, 1))  # the last takes its whole time limit
        self._send(self._post, make)

    def fatal_request(self, mark: list[int] = trap.EXIT) -> None:
        self._settle()
        # A new prompt each time, or it would be refused from memory.
        error = Stream(self._client, (mark + self._random.choices(range(256), k=8), {})).wait().error
        time.sleep(1)
        victims = [target for target in self._fleet.targets if not is_serving(target.address)]
        if not isinstance(error, FatalRequestError) or len(victims) != 2:
            self.surprises.append(f"a fatal request took {len(victims)} targets, and got {error!r}")
        for victim in victims:
            victim.kill()
        bring_up(victims)
        self._settle()

    def hanging_request(self) -> None:
        self.fatal_request(trap.HANG)

    def rollout(self) -> None:
        self._settle()
        quantization = next(self._quantizations)
        for target in self._fleet.targets:
            target.add_flags("--quantization", quantization)
            self._strike(target, "terminate", 0)
            self._settle()

    def _send(self, request: Callable[[Any], None], argument: object) -> None:
        if len(self._requests) == HOSTILE_CLIENTS:
            done, self._requests = wait(self._requests, return_when=FIRST_COMPLETED)
            for each in done:
                each.result()
        self._requests.add(self._pool.submit(request, argument))

    def _leave_early(self, chunks_read: int) -> None:
        chunks = self._client.generate("Hello", n=4, max_tokens=500, ignore_eos=True)
        list(itertools.islice(chunks, chunks_read))
        chunks.close()

    def _post(self, make: Callable[[], tuple[str, object, str]]) -> None:
        route, body, cause = make()
        content = json.dumps(body, separators=(",", ":"))
        response = httpx.post(f"http://{self._fleet.http}{route}", content=content, timeout=120)
        if response.status_code != 400 or cause not in response.text:
            self.surprises.append(f"{response.status_code} {response.text[:200]}")

    def _outage(self, fault: str, seconds: float) -> None:
        fleet = self._fleet
        victim = self._random.choice([*fleet.targets, *fleet.drafters])
        # A client's connection dies with its orchestrator, so that one is only frozen; and seldom, since nothing is
        # generated meanwhile, which would hide the other faults.
        if fault == "freeze" and self._random.random() < 0.05:
            victim = fleet.orchestrator
        while not self._may_strike(victim, fault):
            for outage in wait(self._outages, return_when=FIRST_COMPLETED).done:
                del self._outages[outage]
                outage.result()
        self._outages[self._pool.submit(self._strike, victim, fault, seconds)] = victim, fault

    def _may_strike(self, victim: Program, fault: str) -> bool:
        """One target is left alive. Nor are two killed at once, which would be taken for a fatal request's doing."""
        faults = dict(self._outages.values())
        on_targets = [faults[target] for target in self._fleet.targets if target in faults]
        if victim in faults:
            return False
        return victim not in self._fleet.targets or (len(on_targets) < 2 and [*on_targets, fault].count("kill") < 2)

    def _strike(self, victim: Program, fault: str, seconds: float) -> None:
        if not victim.running:
            raise RuntimeError(f"a program died by itself: see {victim.log}")
        getattr(victim, fault)()
        if fault == "terminate" and victim.process.wait(120):
            raise RuntimeError(f"SIGTERM gave status {victim.process.returncode}: see {victim.log}")
        time.sleep(seconds)
        bring_up([victim])

    def _settle(self) -> None:
        for each in (*self._outages, *self._requests):
            each.result()
        self._outages, self._requests = {}, set()
        eventually(lambda: not any(target.problem for target in self._client.info().targets), 60)
