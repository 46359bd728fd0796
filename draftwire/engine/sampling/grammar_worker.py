"""The process that `isolated_grammar` starts. It holds the tokenizer, and forks a child for each sequence.

A child is sent its constraints, and then lists of new tokens. It answers each list with the bitmask of the tokens
that may follow, or with an error. Past its limits on time and memory it dies, and its socket closes.
"""

import os
import resource
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path

from draftwire.engine.sampling.grammar import Grammars
from draftwire.errors import InvalidRequestError
from draftwire.limits import MAX_GRAMMAR_BYTES, MAX_GRAMMAR_SECONDS


def main(service: Connection) -> None:
    grammars = Grammars(*service.recv())
    with suppress(InvalidRequestError):  # each child will meet it again, and has somebody to tell
        _ = grammars.tokenizer
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # which leaves no zombies
    while True:
        with Connection(recv_handle(service)) as sequence:
            if os.fork() == 0:
                try:
                    service.close()
                    _follow(grammars, sequence)
                finally:
                    os._exit(0)


def _follow(grammars: Grammars, sequence: Connection) -> None:
    _limit_memory()
    sequence.send(None)  # from here on, it is the schema's fault if this process dies
    (sampling, frame), tokens = sequence.recv(), sequence.recv()
    try:
        _limit_time()
        grammar = grammars.build(sampling, frame)
        while True:
            for token in tokens:
                _limit_time()
                grammar.commit(token)
            sequence.send(grammar.bitmask())
            tokens = sequence.recv()
    except InvalidRequestError as error:
        sequence.send(error)


def _limit_time() -> None:
    """Processor time, so that a busy machine refuses no schema. SIGPROF ends a process even in native code."""
    signal.setitimer(signal.ITIMER_PROF, MAX_GRAMMAR_SECONDS)


def _limit_memory() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError, ValueError):  # only Linux has this file, and a lower limit may be in force
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        limit = pages * resource.getpagesize() + MAX_GRAMMAR_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


if __name__ == "__main__":
    with suppress(EOFError):
        main(Connection(int(sys.argv[1])))
