"""Real processes that can be killed, frozen and started again at the same address."""

import os
import random
import signal
import socket
import subprocess
from contextlib import suppress

from draftwire.errors import DraftwireError
from draftwire.probe import require_serving
from tests.support.cluster import drafter_load, eventually, target_load
from tests.support.models import FIXTURES, TARGET
from tests.support.processes import command

# One drafter that reads tokens alone, and one that reads the target's hidden states.
DRAFTERS = {
    "model": ("--model", TARGET),
    "eagle3": ("--model", FIXTURES / "speculators-eagle3-a", "--target-model", TARGET),
}

# A port must not be stolen while its program is down. So these are below the range that connections take their own
# from, and no two pytest workers have one in common.
_WORKER, _WORKERS = int(os.getenv("PYTEST_XDIST_WORKER", "gw0")[2:]), int(os.getenv("PYTEST_XDIST_WORKER_COUNT", "1"))
_OWN_PORTS = range(20000 + _WORKER, 30000, _WORKERS)
_ports = iter(random.SystemRandom().sample(_OWN_PORTS, len(_OWN_PORTS)))


def free_port():
    for port in _ports:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise RuntimeError("no port is free")


def free_address():
    return f"127.0.0.1:{free_port()}"


def is_serving(address):
    try:
        require_serving(address)
    except DraftwireError:
        return False
    return True


class Program:
    def __init__(self, log, executable, *flags, load=None, wrapper=None):
        self.address = free_address()
        self.log = log
        self.process = None
        self.frozen = False
        self._command = command(executable, "serve", "--listen", self.address, *flags)
        if wrapper:
            self._command = wrapper.around(self._command)
        self._load = load

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None

    def add_flags(self, *flags):
        """For its next start. A later flag overrules an earlier one."""
        self._command += map(str, flags)

    def start(self):
        """Start it or thaw it, whichever it needs, without waiting for it."""
        if not self.running:
            with self.log.open("a") as output:
                self.process = subprocess.Popen(self._command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        self.process.send_signal(signal.SIGCONT)
        self.frozen = False

    def wait_until_serving(self):
        eventually(lambda: not self.running or is_serving(self.address), 120)
        assert self.running, self.log.read_text()

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
        self.frozen = False

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        self.frozen = True

    def terminate(self):
        self.process.terminate()

    def load(self):
        return self._load(self)


def target_program(log, *flags, wrapper=None):
    return Program(
        log, "draftwire-target", "--model", TARGET, "--threads", 1, *flags, load=target_load, wrapper=wrapper
    )


def draft_program(log, kind, *flags, wrapper=None):
    return Program(log, "draftwire-draft", *DRAFTERS[kind], "--threads", 1, *flags, load=drafter_load, wrapper=wrapper)


def orchestrator_program(log, targets, drafters, *flags):
    services = [*(f"--target={each.address}" for each in targets), *(f"--draft={each.address}" for each in drafters)]
    return Program(log, "draftwire", *services, *flags)


def bring_up(programs):
    for program in programs:
        program.start()
    for program in programs:
        program.wait_until_serving()
