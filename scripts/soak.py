"""Random faults in real processes on loopback, under load: `python -m scripts.soak`, after `make dev`.

Two targets, a draft model and a hidden-state drafter stand behind one orchestrator. Faults overlap, but one target is
always left alive. Afterwards each reply is compared with plain decoding on a target that met no fault.
"""

import argparse
import itertools
import random
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from draftwire.client import Client
from tests.faults.programs import DRAFTERS, Program, bring_up, draft_program, orchestrator_program, target_program
from tests.faults.streams import Stream, seeded_request
from tests.support.cluster import Cluster, is_empty

MAX_REQUESTS = 20_000
DISTINCT_REQUESTS = 128  # each needs an undisturbed run to compare with
SETTLE_SECONDS = 15.0


class Soak:
    def __init__(self, logs: Path, seed: int) -> None:
        flags = "--max-num-batched-tokens", 16, "--drain-seconds", 1
        self.targets = [
            target_program(logs / "target-0.log", *flags),
            # Requests repeat, and this keeps long prefills among the faults' victims.
            target_program(logs / "target-1.log", *flags, "--no-enable-prefix-caching"),
        ]
        self.drafters = [draft_program(logs / f"draft-{kind}.log", kind, *flags) for kind in DRAFTERS]
        rounds = "--num-speculative-tokens", 3, "--draft-timeout", 0.5
        self.orchestrator = orchestrator_program(logs / "orchestrator.log", self.targets, self.drafters, *rounds)
        self.programs = [self.orchestrator, *self.targets, *self.drafters]
        self.streams: list[Stream] = []
        self.faults: Counter[str] = Counter()
        self.done = threading.Event()
        self._random = random.Random(seed)
        self._seeds = itertools.cycle(range(seed * DISTINCT_REQUESTS, (seed + 1) * DISTINCT_REQUESTS))

    def send_requests(self) -> None:
        with Client(self.orchestrator.address) as client:
            while not self.done.is_set() and len(self.streams) < MAX_REQUESTS:
                sizes = random.Random(seed := next(self._seeds))
                stream = Stream(client, seeded_request(seed, sizes.randint(1, 600), sizes.randint(1, 200)))
                self.streams.append(stream)
                stream.wait()

    def inject_faults(self, count: int, pool: ThreadPoolExecutor) -> None:
        outages: dict[Program, Future[None]] = {}
        while self.faults.total() < count:
            time.sleep(self._random.uniform(0.05, 0.6))
            for program in [program for program, outage in outages.items() if outage.done()]:
                outages.pop(program).result()
            victim = self._random.choice([*self.programs, *self.targets])
            if victim in outages or (victim in self.targets and outages.keys() & self.targets):
                continue
            # A client's connection dies with its orchestrator, so that one is only frozen.
            fault = "freeze" if victim is self.orchestrator else self._random.choice(["kill", "freeze", "terminate"])
            # Freezes fall on both sides of the 7 seconds after which keepalives give a peer up.
            seconds = self._random.uniform(0.1, 9.0 if fault == "freeze" else 1.0)
            if victim is self.orchestrator and self._random.random() < 0.93:
                continue  # nothing is generated meanwhile, which would hide the other faults
            self.faults[f"{fault} {victim.log.stem}"] += 1
            outages[victim] = pool.submit(_outage, victim, fault, seconds)
        for outage in outages.values():
            outage.result()

    def holding_cache(self) -> list[str]:
        deadline = time.monotonic() + SETTLE_SECONDS
        while True:
            holding = [each.log.stem for each in (*self.targets, *self.drafters) if not is_empty(each.load())]
            if not holding or time.monotonic() > deadline:
                return holding
            time.sleep(0.2)


def _outage(victim: Program, fault: str, seconds: float) -> None:
    if not victim.running:
        raise RuntimeError(f"a program died by itself: see {victim.log}")
    getattr(victim, fault)()
    if fault == "terminate" and (status := victim.process.wait(30)):
        raise RuntimeError(f"SIGTERM gave status {status}: see {victim.log}")
    time.sleep(seconds)
    bring_up([victim])


def count_wrong(streams: list[Stream]) -> int:
    cluster = Cluster()
    reference = cluster.client()
    distinct = {stream.request[1]["seed"]: stream for stream in streams}
    with ThreadPoolExecutor(16) as pool:
        replies = pool.map(lambda stream: stream.expected(reference).token_ids, distinct.values())
        by_seed = dict(zip(distinct, replies, strict=True))
    cluster.end_test()
    cluster.close()

    def is_wrong(stream: Stream) -> bool:
        expected = by_seed[stream.request[1]["seed"]]
        return bool(stream.tokens != (expected[: len(stream.tokens)] if stream.error else expected))

    return sum(map(is_wrong, streams))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--streams", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if min(arguments.faults, arguments.streams) < 1 or arguments.seed < 0:
        parser.error("--faults and --streams must be at least 1, and --seed at least 0")

    soak = Soak(logs := Path(tempfile.mkdtemp(prefix="draftwire-soak-")), arguments.seed)
    print(f"logs: {logs}", flush=True)
    with ThreadPoolExecutor(arguments.streams + len(soak.programs)) as pool, ExitStack() as cleanup:
        for program in soak.programs:
            cleanup.callback(program.kill)
        cleanup.callback(soak.done.set)
        bring_up(soak.programs)
        started = time.monotonic()
        senders = [pool.submit(soak.send_requests) for _ in range(arguments.streams)]
        soak.inject_faults(arguments.faults, pool)
        soak.done.set()
        for sender in senders:
            sender.result()
        seconds, holding = time.monotonic() - started, soak.holding_cache()

    failures = Counter(str(stream.error) for stream in soak.streams if stream.error)
    log = soak.orchestrator.log.read_text()
    print(f"{soak.faults.total()} faults in {seconds:.0f} s: {dict(sorted(soak.faults.items()))}")
    print(f"{len(soak.streams)} requests, {sum(len(stream.tokens) for stream in soak.streams)} tokens")
    print(f"a stream lost its target {log.count('lost target')} times, and its drafter {log.count('lost drafter')}")
    print(f"failed requests: {failures.total()} {dict(failures) or ''}")
    tracebacks = [each.log.stem for each in soak.programs if "Traceback" in each.log.read_text()]
    print(f"logs with a traceback: {len(tracebacks)} {tracebacks or ''}")
    print(f"services still holding cache: {len(holding)} {holding or ''}", flush=True)
    print(f"requests with a wrong token: {(wrong := count_wrong(soak.streams))}")
    raise SystemExit(bool(failures or tracebacks or holding or wrong))


if __name__ == "__main__":
    main()
