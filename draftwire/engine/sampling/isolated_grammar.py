"""Each sequence's grammar in a small process of its own.

Schemas of a few kilobytes can overflow llguidance's stack or keep it busy for minutes, in more ways than any check
could list. Here the worst that one can do is to end its own process. Every call blocks: make it on a spare thread.
"""

import os
import subprocess
import sys
import threading
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle

import numpy as np
from numpy.typing import NDArray

from draftwire.engine.sampling.grammar import subject_of, unpack_bitmask
from draftwire.errors import DraftwireError, InvalidRequestError
from draftwire.info import TokenizerBundle
from draftwire.limits import MAX_GRAMMAR_BYTES, MAX_GRAMMAR_SECONDS
from draftwire.sampling import Frame, SamplingParams


class IsolatedGrammar:
    """Its process ends when this object is dropped, which closes the connection."""

    def __init__(self, connection: Connection, sampling: SamplingParams, vocab_size: int, frame: Frame | None) -> None:
        self._subject = subject_of(sampling)
        self._connection = connection
        self._vocab_size = vocab_size
        self._unsent: list[int] = []
        self._bitmask = b""
        connection.send((sampling, frame))

    def commit(self, token: int) -> None:
        self._unsent.append(token)

    def allowed(self) -> NDArray[np.bool_]:
        if self._unsent or not self._bitmask:
            self._bitmask, self._unsent = self._ask(), []
        return unpack_bitmask(self._bitmask, self._vocab_size)

    def _ask(self) -> bytes:
        try:
            self._connection.send(self._unsent)
            reply: bytes | InvalidRequestError = self._connection.recv()
        except (EOFError, OSError):
            raise InvalidRequestError(
                f"{self._subject} is too complex: its grammar needs more than {MAX_GRAMMAR_SECONDS:.0f} seconds for a "
                f"step, more than {MAX_GRAMMAR_BYTES >> 20} MiB, or too deep a recursion"
            ) from None
        if isinstance(reply, InvalidRequestError):
            raise reply
        return reply


class IsolatedGrammars:
    """The worker starts at first use, since it takes a second and tens of MB."""

    def __init__(self, tokenizer: TokenizerBundle, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._lock = threading.Lock()
        self._worker: tuple[subprocess.Popen[bytes], Connection] | None = None

    def build(self, sampling: SamplingParams, frame: Frame | None = None) -> IsolatedGrammar:
        with self._lock:
            for _ in range(2):
                try:
                    return IsolatedGrammar(self._fork(), sampling, self._vocab_size, frame)
                except (EOFError, OSError):
                    self.close()
        raise DraftwireError("the process that builds grammars could not be started")

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            process, connection = worker
            connection.close()
            process.kill()
            process.wait()

    def _fork(self) -> Connection:
        process, connection = self._worker or self._start()
        ours, theirs = Pipe()
        with theirs:
            send_handle(connection, theirs.fileno(), process.pid)
        ours.recv()
        return ours

    def _start(self) -> tuple["subprocess.Popen[bytes]", Connection]:
        ours, theirs = Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "draftwire.engine.sampling.grammar_worker", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # a crash may quote the schema
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # it forks, so it must have no threads
                process_group=0,  # Ctrl-C must leave it running while the service drains
            )
        self._worker = process, ours
        ours.send((self._tokenizer, self._vocab_size))
        return self._worker
