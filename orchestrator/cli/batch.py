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
    line_numbers, models = _survey(requests)
    if results.exists() and results.samefile(requests):
        raise ConfigError("the output file must not be the input file")
    with closing(ResultFile(results, line_numbers)) as output:
        tally = Tally(len(line_numbers), len(output.answered))
        if len(output.answered) < len(line_numbers):
            with connect(server, stack, reporter) as client, tally:
                answerer = Answerer(client, request_fields(stack))
                others = sorted(models - {answerer.model})
                if others and answerer.model:
                    log.warning("the file asks for %s, and is answered by %s", others[0][:200], answerer.model)
                lines = (line for line in read_lines(requests) if line.id not in output.answered)
                with closing(_answer_all(answerer, lines, options.concurrency)) as answers:
                    for result in answers:
                        output.add(result.line.number, result.fields)
                        tally.add(result)
            output.put_in_order()
    if not tally.answered:
        raise DraftwireError(f"every line failed; {results} says why")
    print(tally)


def _survey(requests: Path) -> tuple[dict[str, int], set[str]]:
    """Each line's number by its id, and the models that the lines name. Done before any model is loaded."""
    line_numbers, models = {}, set()
    for line in read_lines(requests):
        line_numbers[line.id] = line.number
        if line.body and line.body.get("model"):
            models.add(str(line.body["model"]))
    if not line_numbers:
        raise ConfigError(f"{requests} has no requests")
    return line_numbers, models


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
