"""Ending a stream in good order, without a request waiting for it."""

import asyncio

_SECONDS = 5.0

_tasks: set[asyncio.Task[None]] = set()  # the loop holds only weak references to tasks


def let_finish(task: asyncio.Task[None]) -> None:
    """The task is cancelled if it takes more than a few seconds."""
    timer = asyncio.get_running_loop().call_later(_SECONDS, task.cancel)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    task.add_done_callback(lambda _: timer.cancel())
