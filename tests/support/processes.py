"""The installed commands, as real processes."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.support.cluster import eventually

BIN = Path(sys.executable).parent


def command(name, *arguments):
    return [str(BIN / name), *map(str, arguments)]


def run(name, *arguments, input="", **variables):
    return subprocess.run(
        command(name, *arguments),
        input=input,
        capture_output=True,
        encoding="utf-8",
        timeout=120,
        env=os.environ | variables,
    )


def error_line(result):
    """The single line with which a command failed."""
    assert result.returncode == 1 and not result.stdout
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ")
    return line


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def serving(log, name, *arguments):
    """A server whose output goes to the file `log`. Gives the process and its gRPC address, once it serves."""
    with log.open("w") as output:
        process = psutil.Popen(command(name, *arguments), stdout=output, stderr=output, stdin=subprocess.DEVNULL)
    try:
        eventually(lambda: "serving " in log.read_text() or process.poll() is not None, 120)
        announcement = re.search(r"serving .* on (\S+)", log.read_text())
        assert announcement, log.read_text()
        yield process, announcement[1]
    finally:
        if process.poll() is None:
            process.kill()
        process.wait()
