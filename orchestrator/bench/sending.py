"""Sending many prompts, some at a time."""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import Progress

from draftwire.errors import InvalidRequestError
from draftwire.process.prompt_file import FilePrompt
from orchestrator.bench.options import BenchOptions
from orchestrator.bench.timing import Sample, Timer

log = logging.getLogger("draftwire")


def enough_for(concurrency: int, prompts: Sequence[FilePrompt]) -> list[FilePrompt]:
    """Each prompt once, and again from the top if there are fewer prompts than streams."""
    return [prompts[index % len(prompts)] for index in range(max(len(prompts), concurrency))]


def send_all(
    send: Callable[[FilePrompt], Sample], prompts: Sequence[FilePrompt], concurrency: int, advance: Callable[[], None]
) -> list[Sample]:
    pool = ThreadPoolExecutor(concurrency)
    try:
        futures = [pool.submit(send, prompt) for prompt in prompts]
        for future in as_completed(futures):
            future.result()
            advance()
        return [future.result() for future in futures]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


@contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[], None]]:
    """Gives the function that advances it."""
    hidden = not sys.stderr.isatty()
    with Progress(console=Console(stderr=True), transient=True, disable=hidden, refresh_per_second=1) as bar:
        task = bar.add_task(label, total=total)
        yield lambda: bar.advance(task)


class Refusals:
    """A timer that outlasts prompts that the server refuses, such as those that are too long. Theirs have no chunks."""

    def __init__(self, timer: Timer) -> None:
        self._timer = timer
        self._errors: dict[FilePrompt, InvalidRequestError] = {}

    def __call__(self, options: BenchOptions, prompt: FilePrompt, **fields: Any) -> Sample:
        try:
            return self._timer(options, prompt, **fields)
        except InvalidRequestError as error:
            self._errors[prompt] = error
            return Sample(prompt.category)

    def report(self, prompts: Sequence[FilePrompt]) -> None:
        """Say which have been left out since the last time, and fail if that is all of them."""
        errors, self._errors = self._errors, {}
        refused = [prompt for prompt in prompts if prompt in errors]
        if len(refused) == len(prompts):
            raise errors[refused[0]]
        if refused:
            first = prompts.index(refused[0]) + 1, errors[refused[0]]
            log.warning("left out %d of %d prompts, such as number %d: %s", len(refused), len(prompts), *first)
