"""What one hostile client or bad model costs a stream that is running beside it, and the programs' memory.

    python -m benchmarks.isolation [--model MODEL] [--only TEXT]

It fails if another client waits for more than a second, or a case ends otherwise than it should.
Linux only. If the programs grow by a gigabyte they are killed, which fails the rest of the run.
"""

import argparse
import itertools
import resource
import time

import httpx
import psutil

from benchmarks.harness import say, table
from benchmarks.isolation import bad_models, large_requests, slow_clients
from benchmarks.isolation.bystander import Bystander
from benchmarks.isolation.case import Case, Servers
from benchmarks.programs import Programs
from draftwire.client import Client
from draftwire.errors import DraftwireError
from draftwire.process.open_files import raise_open_files_limit
from draftwire.process.options import DEFAULT_DRAFT
from tests.support.ports import free_address

LONGEST_PAUSE_SECONDS = 1.0
USUAL_OPEN_FILES = 1024
TOOLS_TEMPLATE = "{{ tools | tojson | truncate(500) }}{% for m in messages %}{{ m.content }}{% endfor %}"
HEADINGS = "Case", "Outcome", "Took, s", "Longest pause, s", "Slowest /health, s", "TreeBuilder, MB"


def start(programs: Programs, model: str, special_token: int) -> Servers:
    """The programs inherit the soft limit on open files that most shells have."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (USUAL_OPEN_FILES, hard))
    http, metrics = free_address(), free_address()
    target = programs.target(f"--model={model}", f"--metrics-listen={metrics}").address
    drafter = programs.drafter(model="suffix").address
    grpc = programs.orchestrator(target, drafter, f"--http={http}", f"--chat-template={TOOLS_TEMPLATE}").address
    raise_open_files_limit()
    client = programs.enter_context(Client(grpc))
    client.complete("Hello", max_tokens=4)
    return Servers(
        model=model,
        special_token=special_token,
        target=target,
        drafter=drafter,
        metrics=metrics,
        grpc=grpc,
        http=http,
        bystander=Bystander(client, f"http://{http}"),
    )


def measure(case: Case, bystander: Bystander) -> tuple[list[str], bool]:
    """Its row of the table, and whether it passed."""
    with bystander.watching() as watch:
        started = time.monotonic()
        try:
            outcome = case.run()
        except (DraftwireError, httpx.HTTPError, OSError, psutil.TimeoutExpired) as error:
            outcome = f"{type(error).__name__}: {error}"
        seconds = time.monotonic() - started
    times = (f"{each:.2f}" for each in (seconds, watch.pause, watch.health))
    row = [case.name[0].upper() + case.name[1:], outcome, *times, f"{watch.growth_mb:.0f}"]
    return row, outcome == case.expected and watch.pause <= LONGEST_PAUSE_SECONDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_DRAFT)
    parser.add_argument("--special-token", type=int, default=0, help="the id of one of the model's special tokens")
    parser.add_argument("--only", default="", help="run the cases whose names hold this text")
    arguments = parser.parse_args()
    rows, failed = [], []
    with Programs() as programs:
        servers = start(programs, arguments.model, arguments.special_token)
        nothing = Case("nothing", lambda: time.sleep(3) or "", expected="")
        groups = large_requests.cases(servers), slow_clients.cases(servers), bad_models.cases(servers)
        for case in itertools.chain([nothing], *groups):
            if arguments.only in case.name:
                row, passed = measure(case, servers.bystander)
                say(" | ".join(row))
                rows.append(row)
                if not passed:
                    failed.append(case.name)
    print(table(HEADINGS, rows))
    if not rows:
        raise SystemExit(f"no case's name holds {arguments.only!r}")
    if failed:
        raise SystemExit(f"failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
