"""The batch command."""

import logging
from collections.abc import Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing
from itertools import islice
from pathlib import Path

from draftwire.errors import ConfigError, DraftwireError
from draftwire.process.reporting import Reporter
from orchestrator.batch.answering import Answerer, Result
from orchestrator.batch.request_file import Line, read_lines
from orchestrator.batch.result_file import ResultFile
from orchestrator.batch.tally import Tally
from orchestrator.cli.connection import connect, request_fields
from orchestrator.cli.options import BatchOptions, StackOptions
from orchestrator.options import ServerChoice

log = logging.getLogger("draftwire")

_RESUMING = "the same command goes on from here"


def run_batch(
    requests: Path, results: Path, options: BatchOptions, server: ServerChoice, stack: StackOptions, reporter: Reporter
) -> None:
    line_numbers = {each: line.number for line in read_lines(requests, server.model_name) for each in line.ids}
    total = len(set(line_numbers.values()))
    if not total:
        raise ConfigError(f"{requests} has no requests")
    if results.exists() and results.samefile(requests):
        raise ConfigError("the output file must not be the input file")
    with closing(ResultFile(results, line_numbers)) as output:
        tally = Tally(total, len(output.offsets))
        waiting = {each: number for each, number in line_numbers.items() if number not in output.offsets}
        if waiting:
            with connect(server, stack, reporter) as client, tally:
                answerer = Answerer(client, request_fields(stack))
                # The file is read a second time, and may have changed since the first.
                lines = (line for line in read_lines(requests, server.model_name) if line.id in waiting)
                with closing(_answer_all(answerer, lines, options.concurrency)) as answers:
                    for result in answers:
                        output.add(waiting[result.line.id], result.fields)
                        tally.add(result)
        if lost := total - len(output.offsets):
            raise DraftwireError(
                f"{requests} changed during the run, and {lost} of its {total} lines were not sent; "
                f"once it is whole again, {_RESUMING}"
            )
        output.put_in_order()
    if not tally.answered:
        raise DraftwireError(f"every line failed; {results} says why")
    print(tally)


def _answer_all(answerer: Answerer, lines: Iterator[Line], concurrency: int) -> Generator[Result]:
    """As they come. Only the lines that are being answered are in memory."""
    pool = ThreadPoolExecutor(concurrency)
    running: set[Future[Result]] = set()
    try:
        while True:
            running |= {pool.submit(answerer.answer, line) for line in islice(lines, concurrency - len(running))}
            if not running:
                return
            done, running = wait(running, return_when=FIRST_COMPLETED)
            for future in sorted(done, key=lambda each: each.exception() is not None):
                yield future.result()
    except DraftwireError as error:
        raise DraftwireError(f"{error}; {_RESUMING}") from None
    except KeyboardInterrupt:
        log.info("stopped; %s", _RESUMING)
        raise
    finally:
        answerer.stopped.set()
        pool.shutdown(wait=False)
