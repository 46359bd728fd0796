"""Reading a chat's messages from a terminal, with editing and history."""

import os
from collections.abc import Callable, Collection
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from draftwire.errors import ConfigError


def line_editor(history: str | None, commands: Collection[str]) -> Callable[[], str]:
    """Gives the function that reads one message, and raises EOFError at Ctrl-D."""
    keys = KeyBindings()

    def is_command(text: str) -> bool:
        return any(word in commands for word in text.split()[:1])

    @keys.add("enter")
    @keys.add("c-j")
    def send_unless_pasting(event: KeyPressEvent) -> None:
        # Most terminals mark a paste. In the others, its next line is already waiting.
        waiting = "".join(key.data for key in event.key_processor.input_queue).lstrip()
        more_text = waiting[:1].isprintable() and waiting and not is_command(waiting)
        if more_text and not is_command(event.current_buffer.text):
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def break_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    session = PromptSession[str](
        "> ", multiline=True, key_bindings=keys, history=_history(history), output=create_output(always_prefer_tty=True)
    )

    def read() -> str:
        try:
            return session.prompt()
        except KeyboardInterrupt:
            return ""

    return read


def _history(name: str | None) -> History:
    if name == "none":
        return InMemoryHistory()
    state = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state")
    path = (Path(name) if name else state / "draftwire/chat_history").expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))  # it holds what the user wrote
    except OSError as error:
        if name:
            raise ConfigError(f"cannot write --history {name}: {error.strerror}") from None
        return InMemoryHistory()  # a container's home may be read-only
    return FileHistory(path)
