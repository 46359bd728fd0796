"""The bench command."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from draftwire.errors import ConfigError, DraftwireError
from draftwire.process.prompt_file import FilePrompt, read_prompts
from draftwire.process.reporting import Reporter
from orchestrator.bench.comparison import Comparison, run_pairs
from orchestrator.bench.figures import Level
from orchestrator.bench.options import BUILT_IN, BenchOptions
from orchestrator.bench.report import draw_chart, draw_comparison, print_comparison, print_level
from orchestrator.bench.sending import Refusals, enough_for, progress_bar, send_all
from orchestrator.bench.timing import OpenAiServer, Sample, Timer, time_grpc
from orchestrator.cli.connection import connect, refuse_stack_flags, request_fields
from orchestrator.cli.options import StackOptions
from orchestrator.options import ServerChoice

_MAX_CONCURRENCY = 1024
_WARM_UP = FilePrompt("warm-up", "Hello")


def run_bench(options: BenchOptions, server: ServerChoice, stack: StackOptions, reporter: Reporter) -> None:
    prompts = read_prompts(Path(options.prompts) if options.prompts else BUILT_IN, options.num_prompts)
    concurrencies = _parse_concurrency(options.concurrency)
    _check_outputs(options)
    if options.repeats > 1 and not options.compare:
        raise ConfigError("--repeats needs --compare")
    with _timer(options, server, stack, reporter) as timer:
        warm_up = timer(replace(options, max_tokens=4), _WARM_UP)
        if options.compare and not warm_up.rounds:
            raise ConfigError("--compare needs a Draftwire server that lets a request turn drafting off")
        (_compare if options.compare else _sweep)(Refusals(timer), options, prompts, concurrencies)


def run_level(
    timer: Callable[[BenchOptions, FilePrompt], Sample],
    options: BenchOptions,
    prompts: Sequence[FilePrompt],
    concurrency: int,
) -> list[Sample]:
    sent = enough_for(concurrency, prompts)
    with progress_bar(f"{concurrency} at once", len(sent)) as advance:
        return send_all(partial(timer, options), sent, concurrency, advance)


def _sweep(timer: Refusals, options: BenchOptions, prompts: Sequence[FilePrompt], concurrencies: list[int]) -> None:
    levels = []
    for concurrency in concurrencies:
        samples = run_level(timer, options, prompts, concurrency)
        timer.report(prompts)
        levels.append(Level.of(concurrency, [sample for sample in samples if sample.chunks]))
        if options.json != "-":
            print_level(levels[-1])
    _write_json(options, levels=list(map(asdict, levels)))
    if options.chart:
        draw_chart(levels, options.chart)


def _compare(timer: Refusals, options: BenchOptions, prompts: Sequence[FilePrompt], concurrencies: list[int]) -> None:
    levels = []
    for concurrency in concurrencies:
        pairs = run_pairs(timer, options, prompts, concurrency)
        timer.report(prompts)
        levels.append(Comparison.of(concurrency, pairs))
        if options.json != "-":
            print_comparison(levels[-1])
    _write_json(options, comparisons=list(map(asdict, levels)))
    if options.chart:
        draw_comparison(levels, options.chart)
    if any(level.differences for level in levels):
        raise DraftwireError(
            "the tokens differed; on a runner that is not exact, a near-tie between logits can do that"
        )


def _write_json(options: BenchOptions, **figures: Any) -> None:
    report = json.dumps({"max_tokens": options.max_tokens, **figures}, indent=2)
    if options.json == "-":
        print(report)
    elif options.json:
        Path(options.json).write_text(report + "\n")


@contextmanager
def _timer(options: BenchOptions, server: ServerChoice, stack: StackOptions, reporter: Reporter) -> Iterator[Timer]:
    model = options.model or server.model_name
    if options.url:
        refuse_stack_flags()
        openai = OpenAiServer(options.url, model, server)
        with closing(openai.http):
            yield partial(openai.time, **request_fields(stack))
        return
    # A cached prompt would say nothing about prefill.
    uncached = replace(stack, capacity=replace(stack.capacity, enable_prefix_caching=False))
    with connect(server, uncached, reporter) as client:
        info = client.info().for_model(model)
        if options.compare and info.model.name and all(drafter.problem for drafter in info.drafters):
            raise ConfigError("--compare needs a drafter, and the server has none that it can use")
        as_chat = not options.raw and info.has_chat_template
        yield partial(time_grpc, client, as_chat=as_chat, model=model or "", **request_fields(stack))


def _parse_concurrency(text: str) -> list[int]:
    parts = text.replace(",", " ").split()
    if not parts or not all(part.isdecimal() and 1 <= int(part) <= _MAX_CONCURRENCY for part in parts):
        raise ConfigError(f"--concurrency must be numbers from 1 to {_MAX_CONCURRENCY}, such as 1,4,8, not '{text}'")
    return list(dict.fromkeys(map(int, parts)))


def _check_outputs(options: BenchOptions) -> None:
    """Before the run, which may be long."""
    for name in (options.json, options.chart):
        if name and (Path(name).is_dir() or not Path(name).parent.is_dir()):
            raise ConfigError(f"cannot write {name}: it is a folder, or its folder does not exist")
    if options.chart and Path(options.chart).suffix not in (".png", ".svg", ".pdf"):
        raise ConfigError("--chart must end in .png, .svg or .pdf")
    if options.chart and not find_spec("matplotlib"):
        raise ConfigError("--chart needs matplotlib")
