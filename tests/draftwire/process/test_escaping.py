"""Text from elsewhere cannot forge a line of the log, or give a terminal orders."""

import subprocess
import sys

from draftwire.process.escaping import as_prose

FORGERY = "a\n2030-01-01 00:00:00 INFO forged\x1b[2J\r\u202e"


def test_a_record_is_one_line_and_its_traceback_is_indented():
    script = f"""
import logging
from draftwire.process.reporting import Reporter, configure_logging
configure_logging("test", "info")
logging.warning("%s", {FORGERY!r})
logging.error("failed", exc_info=ValueError({FORGERY!r}))
Reporter().failed({FORGERY!r})
"""
    log = subprocess.run([sys.executable, "-c", script], capture_output=True).stderr.decode()
    assert not set(log) & set("\x1b\r\u202e")
    first, second, last = (line for line in log.splitlines() if not line.startswith(" "))
    assert first.endswith(ascii(FORGERY)[1:-1]) and second.endswith("failed") and last.startswith("error: a")


def test_prose_keeps_its_layout_and_its_scripts():
    assert as_prose("é\t語\r\n\x1b]0;x\x07\x9b") == "é\t語\n\\x1b]0;x\\x07\\x9b"
