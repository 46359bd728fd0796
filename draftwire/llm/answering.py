"""Answering a list of requests: enough of them at once to keep the server full, under a progress bar."""

import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

from draftwire.client import Client
from draftwire.errors import DraftwireError, OverloadedError, UnavailableError
from draftwire.generation import Chat, Infill, Prompt, Request
from draftwire.llm.outputs import RequestOutput, request_output

_REDRAW_SECONDS = 0.5
_PATIENCE_SECONDS = 60.0  # with a server whose queue others keep full
_RETRY_SECONDS = 1.0


class PromptError(DraftwireError, ValueError):
    """The prompt at `index` got no answer. `outputs` has those that were finished, and None for the others."""

    def __init__(self, cause: str, index: int = 0, outputs: Sequence[RequestOutput | None] = ()) -> None:
        super().__init__(cause)
        self.index = index
        self.outputs = list(outputs)

    def __str__(self) -> str:
        return f"prompt {self.index}: {super().__str__()}"


class Answering:
    """On threads, because a notebook's own event loop is already running."""

    def __init__(self, requests: Sequence[Request], ids: Sequence[str], most_at_once: int) -> None:
        self._requests = requests
        self._ids = ids
        self._most_at_once = self._at_once = most_at_once
        self._outputs: list[RequestOutput | None] = [None] * len(requests)
        # Taken from the end. The longest goes first, so that one that does not fit is refused before work is spent.
        self._waiting = sorted(range(len(requests)), key=lambda index: (_size(requests[index].prompt), -index))
        self._running: dict[Future[RequestOutput], int] = {}
        self._running_tokens: dict[int, int] = {}  # by request
        self._finished_tokens = 0
        self._give_up_at = 0.0

    def run(self, client: Client, bar: Any) -> list[RequestOutput]:
        """It closes the client, which on an error or Ctrl-C cancels whatever is still running."""
        started = time.monotonic()
        with ThreadPoolExecutor(self._most_at_once) as threads, client:
            with suppress(UnavailableError):  # the requests will say so
                client.info()  # or every thread would ask what the server takes
            while self._waiting or self._running:
                while self._waiting and len(self._running) < self._at_once:
                    index = self._waiting.pop()
                    self._running[threads.submit(self._answer, client, index)] = index
                done, _ = wait(self._running, _REDRAW_SECONDS, FIRST_COMPLETED)
                # Results first, so that an error has them.
                answered = sum(map(self._take, sorted(done, key=lambda future: future.exception() is not None)))
                tokens = self._finished_tokens + sum(self._running_tokens.copy().values())
                speed = tokens / (time.monotonic() - started)
                bar.set_postfix_str(f"{tokens} tokens, {speed:.1f} a second", refresh=not done)
                if answered:
                    bar.update(answered)
        return [output for output in self._outputs if output]

    def _answer(self, client: Client, index: int) -> RequestOutput:
        request, chunks = self._requests[index], []
        for chunk in client.send(request):
            chunks.append(chunk)
            self._running_tokens[index] = self._running_tokens.get(index, 0) + len(chunk.token_ids)
        return request_output(self._ids[index], request, chunks)

    def _take(self, future: Future[RequestOutput]) -> bool:
        """Whether its request has been answered."""
        index = self._running.pop(future)
        try:
            self._outputs[index] = future.result()
        except DraftwireError as error:
            if isinstance(error, OverloadedError) and self._make_room():
                self._waiting.append(index)
                return False
            raise PromptError(str(error), index, self._outputs) from error
        self._finished_tokens += self._running_tokens.pop(index)
        self._at_once = min(self._at_once + 1, self._most_at_once)
        self._give_up_at = 0.0
        return True

    def _make_room(self) -> bool:
        """After the server's queue was full. Gives whether another try is worth making."""
        self._at_once = max(len(self._running), 1)
        if self._running:
            return True
        self._give_up_at = self._give_up_at or time.monotonic() + _PATIENCE_SECONDS
        time.sleep(_RETRY_SECONDS)
        return time.monotonic() < self._give_up_at


def _size(prompt: Prompt) -> int:
    """Roughly, and in characters or tokens alike."""
    return len(repr(prompt) if isinstance(prompt, Chat | Infill) else prompt)
