"""Random faults in real processes on loopback, under load: `python -m scripts.soak`, after `make dev`.

Three targets, a draft model and a hidden-state drafter stand behind one orchestrator. Faults overlap, but one target
is always left alive. Afterwards each reply is compared with plain decoding on a target that met no fault.
"""

import argparse
import itertools
import random
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from draftwire.client import Client
from scripts.soak_faults import HOSTILE_CLIENTS, KINDS, QUANTIZATIONS, Faults, Fleet
from tests.faults.programs import bring_up
from tests.faults.streams import Stream, seeded_request
from tests.support.cluster import Cluster

MAX_REQUESTS = 50_000
DISTINCT_REQUESTS = 128  # each needs an undisturbed run to compare with
CHAINS = 3, 3, 3, None, None, 0  # so that fixed, planned and plain requests share each loop
PAUSE_SECONDS = 0.3  # between one client's requests, which leaves a restarting program some of the processor


def send_requests(address: str, seeds: "itertools.cycle[int]", streams: list[Stream], done: threading.Event) -> None:
    with Client(address) as client:
        while not done.wait(PAUSE_SECONDS) and len(streams) < MAX_REQUESTS:
            seed = next(seeds)
            sizes = random.Random(seed)
            prompt, options = seeded_request(seed, sizes.randint(1, 600), sizes.randint(1, 200))
            stream = Stream(client, (prompt, options | {"num_speculative_tokens": sizes.choice(CHAINS)}))
            streams.append(stream)
            stream.wait()


def count_wrong(streams: list[Stream]) -> int:
    """A reply must be wholly that of one of the models between which the rollouts change."""
    cluster = Cluster()
    references = [cluster.client(cluster.target(quantization=each)) for each in QUANTIZATIONS]
    distinct = {stream.request[1]["seed"]: stream for stream in streams}
    with ThreadPoolExecutor(16) as pool:
        replies = pool.map(lambda stream: [stream.expected(each).token_ids for each in references], distinct.values())
        by_seed = dict(zip(distinct, replies, strict=True))
    cluster.end_test()
    cluster.close()

    def is_wrong(stream: Stream) -> bool:
        length = len(stream.tokens) if stream.error else None
        return stream.tokens not in [expected[:length] for expected in by_seed[stream.request[1]["seed"]]]

    return sum(map(is_wrong, streams))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--streams", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if min(arguments.faults, arguments.streams) < 1 or arguments.seed < 0:
        parser.error("--faults and --streams must be at least 1, and --seed at least 0")

    logs = Path(tempfile.mkdtemp(prefix="draftwire-soak-"))
    print(f"logs: {logs}", flush=True)
    fleet, done, streams = Fleet(logs), threading.Event(), []
    seeds = itertools.cycle(range(arguments.seed * DISTINCT_REQUESTS, (arguments.seed + 1) * DISTINCT_REQUESTS))
    with ThreadPoolExecutor(arguments.streams + HOSTILE_CLIENTS + len(fleet.programs)) as pool, ExitStack() as cleanup:
        for program in fleet.programs:
            cleanup.callback(program.kill)
        cleanup.callback(done.set)
        bring_up(fleet.programs)
        started, faults = time.monotonic(), Faults(fleet, pool, arguments.seed)
        address = fleet.orchestrator.address
        senders = [pool.submit(send_requests, address, seeds, streams, done) for _ in range(arguments.streams)]
        for fifth in range(1, 6):
            faults.inject(arguments.kinds, until=arguments.faults * fifth // 5)
            print(f"MB after {faults.count.total()} faults: {fleet.memory_mb()}", flush=True)
        done.set()
        for sender in senders:
            sender.result()
        seconds, holding = time.monotonic() - started, fleet.holding_cache()

    failures = Counter(str(stream.error) for stream in streams if stream.error)
    log = fleet.orchestrator.log.read_text()
    print(f"{faults.count.total()} faults in {seconds:.0f} s: {dict(faults.count.most_common())}")
    print(f"{len(streams)} requests, {sum(len(stream.tokens) for stream in streams)} tokens")
    print(f"a stream lost its target {log.count('lost target')} times, and its drafter {log.count('lost drafter')}")
    print(f"failed requests: {failures.total()} {dict(failures) or ''}")
    print(
        f"hostile requests that were not answered as they should be: {len(faults.surprises)} {faults.surprises or ''}"
    )
    tracebacks = [each.log.stem for each in fleet.programs if "Traceback" in each.log.read_text()]
    print(f"logs with a traceback: {len(tracebacks)} {tracebacks or ''}")
    print(f"services still holding cache: {len(holding)} {holding or ''}", flush=True)
    wrong = count_wrong(streams)
    print(f"requests with a wrong token: {wrong}")
    raise SystemExit(bool(failures or faults.surprises or tracebacks or holding or wrong))


if __name__ == "__main__":
    main()
