"""The bench command."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path

from rich.console import Console
from rich.progress import track

from draftwire.errors import ConfigError
from draftwire.process.reporting import Reporter
from orchestrator.bench.figures import Level
from orchestrator.bench.options import BenchOptions
from orchestrator.bench.prompts import BUILT_IN, BenchPrompt, read_prompts
from orchestrator.bench.report import draw_chart, print_level
from orchestrator.bench.timing import OpenAiServer, Sample, time_grpc
from orchestrator.cli.connection import connect, refuse_stack_flags
from orchestrator.cli.options import StackOptions
from orchestrator.options import ServerChoice

Timer = Callable[[BenchOptions, BenchPrompt], Sample]

_MAX_CONCURRENCY = 1024


def run_bench(options: BenchOptions, server: ServerChoice, stack: StackOptions, reporter: Reporter) -> None:
    prompts = read_prompts(Path(options.prompts) if options.prompts else BUILT_IN, options.num_prompts)
    concurrencies = _parse_concurrency(options.concurrency)
    _check_outputs(options)
    levels = []
    with _timer(options, server, stack, reporter) as timer:
        timer(replace(options, max_tokens=4), BenchPrompt("warm-up", "Hello"))
        for concurrency in concurrencies:
            levels.append(Level.of(concurrency, run_level(timer, options, prompts, concurrency)))
            if options.json != "-":
                print_level(levels[-1])
    report = json.dumps({"max_tokens": options.max_tokens, "levels": list(map(asdict, levels))}, indent=2)
    if options.json == "-":
        print(report)
    elif options.json:
        Path(options.json).write_text(report + "\n")
    if options.chart:
        draw_chart(levels, options.chart)


def run_level(timer: Timer, options: BenchOptions, prompts: Sequence[BenchPrompt], concurrency: int) -> list[Sample]:
    """Each prompt once, and again from the top if there are fewer prompts than streams."""
    pool = ThreadPoolExecutor(concurrency)
    try:
        count = max(len(prompts), concurrency)
        futures = [pool.submit(timer, options, prompts[index % len(prompts)]) for index in range(count)]
        bar = {"console": Console(stderr=True), "transient": True, "disable": not sys.stderr.isatty()}
        for future in track(as_completed(futures), f"{concurrency} at once", count, refresh_per_second=1, **bar):  # type: ignore[arg-type]
            future.result()
        return [future.result() for future in futures]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


@contextmanager
def _timer(options: BenchOptions, server: ServerChoice, stack: StackOptions, reporter: Reporter) -> Iterator[Timer]:
    if options.url:
        refuse_stack_flags()
        openai = OpenAiServer(options.url, options.model, server)
        with closing(openai.http):
            yield openai.time
        return
    # A cached prompt would say nothing about prefill.
    uncached = replace(stack, capacity=replace(stack.capacity, enable_prefix_caching=False))
    with connect(server, uncached, reporter) as client:
        as_chat = not options.raw and client.info().has_chat_template
        yield lambda options, prompt: time_grpc(client, options, prompt, as_chat)


def _parse_concurrency(text: str) -> list[int]:
    parts = text.replace(",", " ").split()
    if not parts or not all(part.isdecimal() and 1 <= int(part) <= _MAX_CONCURRENCY for part in parts):
        raise ConfigError(f"--concurrency must be numbers from 1 to {_MAX_CONCURRENCY}, such as 1,4,8, not '{text}'")
    return [int(part) for part in parts]


def _check_outputs(options: BenchOptions) -> None:
    """Before the run, which may be long."""
    for name in (options.json, options.chart):
        if name and (Path(name).is_dir() or not Path(name).parent.is_dir()):
            raise ConfigError(f"cannot write {name}: it is a folder, or its folder does not exist")
    if options.chart and Path(options.chart).suffix not in (".png", ".svg", ".pdf"):
        raise ConfigError("--chart must end in .png, .svg or .pdf")
    if options.chart and not find_spec("matplotlib"):
        raise ConfigError("--chart needs matplotlib")
