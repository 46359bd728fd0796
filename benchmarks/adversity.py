"""Where speculation is known to lose: a bad drafter, a busy target, a long link and a narrow one."""

import json
import os
import statistics
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from benchmarks.harness import say, table, take_turns
from benchmarks.link import link
from benchmarks.programs import UNCACHED, Programs
from benchmarks.random_drafters import random_head, random_model
from draftwire.client import Client
from draftwire.process.options import DEFAULT_TARGET
from draftwire.process.prompt_file import FilePrompt
from orchestrator.bench.figures import Figures, Level
from orchestrator.bench.options import BenchOptions
from orchestrator.bench.timing import Sample, time_grpc
from orchestrator.cli.bench import run_level

PAIRS = 5
NARROW_BYTES_PER_SECOND = 250_000
SERIAL_CHAINS = (3, 5, 7)

Work = Callable[[Client, int], Sequence[Sample]]  # for a client, and the number of the pair
Runs = list[Sequence[Sample]]


def interleave(work: Work, clients: Mapping[str, Client]) -> list[Runs]:
    """Each client's runs."""

    def run(name: str, pair: int) -> Sequence[Sample]:
        samples = work(clients[name], pair)
        say(f"{name}: {_decode(samples):.2f} tokens a second for each stream")
        return samples

    return list(take_turns(list(clients), PAIRS, run).values())


def _decode(samples: Sequence[Sample]) -> float:
    return Figures.of(samples).decode_tok_s


def _throughput(samples: Sequence[Sample]) -> float:
    return Level.of(len(samples), samples).total_tok_s


def _first_token(samples: Sequence[Sample]) -> float:
    return sum(sample.first_at - sample.started for sample in samples)


def _row(name: str, figure: Callable[[Sequence[Sample]], float], runs: Runs, baseline: Runs) -> list[str]:
    ratios = [figure(ours) / figure(other) for ours, other in zip(runs, baseline, strict=True)]
    ids, expected = ([sample.token_ids for run in each for sample in run] for each in (runs, baseline))
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    return [name, f"{statistics.median(ratios):.2f}", spread, "yes" if ids == expected else "**no**"]


def _run(client: Client, prompts: Sequence[FilePrompt], streams: int = 1, **options: int) -> Sequence[Sample]:
    return run_level(partial(time_grpc, client), BenchOptions(**options), prompts, streams)  # type: ignore[arg-type]


def floors(tasks: Sequence[FilePrompt], short: Sequence[FilePrompt], long: FilePrompt) -> str:
    """A pair with one stream takes the next of `tasks`."""
    with tempfile.TemporaryDirectory() as model, tempfile.TemporaryDirectory() as head, Programs() as programs:
        target, drafter = programs.target(UNCACHED), programs.drafter(UNCACHED).address
        useless = programs.drafter(UNCACHED, model=random_model(Path(model))).address
        eagle = programs.drafter(UNCACHED, f"--target-model={DEFAULT_TARGET}", model=random_head(Path(head))).address
        far, narrow = map(programs.enter_context, (link(drafter, 200), link(eagle, 0, NARROW_BYTES_PER_SECOND)))
        plain = programs.client(target)

        clients = {"useless": programs.client(target, useless), "plain": plain, "far": programs.client(target, far)}
        bad, alone, distant = interleave(lambda client, pair: _run(client, [tasks[pair]], ignore_eos=True), clients)
        rows = [
            _row("A drafter with random weights: decode speed", _decode, bad, alone),
            _row("The default drafter, 200 ms away: decode speed", _decode, distant, alone),
        ]
        for streams, max_tokens in ((8, 48), (32, 24)):
            runs = interleave(
                lambda client, pair, n=streams, most=max_tokens: _run(
                    client, short[:n], n, max_tokens=most, ignore_eos=True
                ),
                {"drafted": programs.client(target, drafter), "plain": plain},
            )
            rows.append(_row(f"{streams} streams: total tokens a second, prefill included", _throughput, *runs))
        clients = {"narrow": programs.client(target, narrow), "plain": plain}
        runs = interleave(lambda client, pair: _run(client, [long], max_tokens=24), clients)
        rows.append(_row("A head behind 2 Mbit/s: *time* to the first token", _first_token, *runs))
        rows.append(_row("The same: decode speed", _decode, *runs))
    return table(["Against plain decoding", "Median", "Range", "Same tokens"], rows)


def drafting_ahead(prompts: Sequence[FilePrompt]) -> str:
    """The prefix cache is on, since only decoding is timed."""
    first, second, *_ = sorted(os.sched_getaffinity(0))
    with tempfile.NamedTemporaryFile("r") as trace, Programs() as programs:
        target = programs.target(cores=[first])
        drafter = programs.enter_context(link(programs.drafter(cores=[second]).address, 40))
        settings = {"the planner": "--no-draft-ahead"}
        settings |= {f"a chain of {length}": f"--num-speculative-tokens={length}" for length in SERIAL_CHAINS}
        serial = {name: programs.client(target, drafter, flag) for name, flag in settings.items()}
        speeds = {name: _decode(_run(client, prompts)) for name, client in serial.items()}
        best = max(speeds, key=speeds.__getitem__)
        clients = {"ahead": programs.client(target, drafter, f"--trace={trace.name}"), "serial": serial[best]}
        ahead, baseline = interleave(lambda client, pair: _run(client, prompts), clients)
        hits = [json.loads(line)["drafted_ahead"] for line in trace]
    _, median, spread, same = _row("", _decode, ahead, baseline)
    rows = [[f"Serial, with {name}", f"{speed:.1f} tokens a second"] for name, speed in speeds.items()]
    rows += [
        [f"Default flags, against serial with {best}", f"{median} times ({spread})"],
        ["Rounds whose proposal had been sent ahead", f"{statistics.mean(hits):.0%}"],
        ["Same tokens", same],
    ]
    return table(["Setting", "Result"], rows)
