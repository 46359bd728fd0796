"""The life of a process: signals, a vanished parent, and errors as one line."""

import asyncio
import gc
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, TypeVar

import uvloop

from draftwire.errors import DraftwireError
from draftwire.process.open_files import raise_open_files_limit
from draftwire.process.options import ServerOptions
from draftwire.process.reporting import PipeReporter, Reporter, configure_logging
from draftwire.process.telemetry.spans import export_spans, flush_spans

T = TypeVar("T")

# The longest that the engine's thread, back from a pass, waits for a busy event loop. Python's own is 5 ms.
_SWITCH_SECONDS = 0.0005
OBJECTS_BETWEEN_COLLECTIONS = 10_000  # more than a pass of a full server makes, so that few are ever examined


@contextmanager
def errors_as_exit(reporter: Reporter) -> Iterator[None]:
    try:
        yield
    except DraftwireError as error:
        reporter.failed(str(error))
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    finally:
        reporter.clear()


def run_server(name: str, options: ServerOptions, serve: Callable[[Reporter], Coroutine[Any, Any, None]]) -> NoReturn:
    """Run `serve` until SIGTERM or SIGINT cancels it, upon which it drains. A second signal cuts that short."""
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)  # before torch, whose import makes many objects and no garbage
    raise_open_files_limit()
    configure_logging(name, options.log_level)
    reporter = report_to_parent() if options.supervised else Reporter()
    reporter.before_ready = _tune_for_rounds

    if options.otlp_traces_endpoint:
        from draftwire.process.telemetry.otlp import Exporter  # only then, since OpenTelemetry is slow to import

        with errors_as_exit(reporter):
            export_spans(Exporter(name, options.otlp_traces_endpoint))

    async def main() -> NoReturn:
        task = asyncio.create_task(serve(reporter))
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        status = 0
        try:
            with errors_as_exit(reporter), suppress(asyncio.CancelledError):
                await task
        except SystemExit:
            status = 1
        except Exception:
            traceback.print_exc()
            status = 1
        flush_spans()
        # A thread may be deep in a download or a pass, and the interpreter's own exit would wait for it or crash it.
        sys.stderr.flush()
        os._exit(status)

    uvloop.run(main())  # a tenth less time for each RPC than asyncio's own loop


async def in_background(function: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but nothing ever waits for the thread."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)


def report_to_parent() -> Reporter:
    """For a child of a `Supervisor`, which from now on ends when its parent does."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    return PipeReporter()


def _exit_with_parent() -> None:
    # The parent holds the other end of stdin, which the system closes however the parent dies.
    while os.read(0, 1):
        pass
    os._exit(0)


def _tune_for_rounds() -> None:
    """Once all is loaded. A full collection would otherwise stop every stream while it walked torch's objects."""
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.collect()
    gc.freeze()
