"""The installed commands, as real processes."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil

from draftwire.process.supervisor import ChildError, Supervisor
from tests.support.forks import Fork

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


def run_forked(name, *arguments):
    """As `run`, without the time that the command's imports take."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = Path(folder, "stdout"), Path(folder, "stderr")
        fork = Fork(command(name, *arguments), *outputs)
        status = fork.wait(120)
        fork.kill()
        return subprocess.CompletedProcess(name, status, *(path.read_text() for path in outputs))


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


class Program:
    """A server that can be killed, frozen and started again. It logs to the file `log`."""

    def __init__(self, log, command, address=None):
        """It has the `address` that its command gives it, which is otherwise known once it serves."""
        self.log = log
        self.address = address
        self.process = None
        self._command = list(command)
        self._supervisor = Supervisor()

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None

    def add_flags(self, *flags):
        """For its next start. A later flag overrules an earlier one."""
        self._command += map(str, flags)

    def start(self):
        """Start it or thaw it, whichever it needs, without waiting for it."""
        if not self.running:
            self.kill()
            self.process = self._spawn()
        self.process.send_signal(signal.SIGCONT)

    def wait_until_ready(self):
        try:
            self._supervisor.wait_for(self.log.stem, "ready", timeout=120)
        except ChildError as error:
            raise AssertionError(f"{error}\n{self.log.read_text()}") from None
        self.address = self._supervisor.wait_for(self.log.stem, "listening")

    def kill(self):
        self._supervisor.close()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def terminate(self):
        self.process.terminate()

    def _spawn(self):
        self._supervisor = Supervisor()
        with self.log.open("a") as output:
            return self._supervisor.start(self.log.stem, self._command, log=output)


class ForkedProgram(Program):
    """It starts in a tenth of the time, and reports nothing: it must be given its address, and asked for its health."""

    def wait_until_ready(self):
        pass

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def _spawn(self):
        return Fork(self._command, self.log, self.log)


@contextmanager
def serving(log, name, *arguments):
    """Gives the server's process and its gRPC address, once it serves."""
    program = Program(log, command(name, *arguments))
    try:
        program.start()
        program.wait_until_ready()
        yield program.process, program.address
    finally:
        program.kill()
