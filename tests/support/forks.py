"""The installed commands, in processes that are forked from one that has spent the seconds to import torch."""

import multiprocessing
import os
import runpy
import sys
import threading
from multiprocessing.context import ForkServerProcess

from draftwire.process.flags import ENVIRONMENT_PREFIX

# None of the orchestrator's modules, since each orchestrator must draw its own ids as it starts.
_IMPORTED = [
    "draft_service.networks",
    "draft_service.server",
    "draftwire.engine.backends.cpu.cpu_backend",
    "target_service.server",
    "target_service.target",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.configuration_llama",
    "typer",
]


class Fork(ForkServerProcess):
    """Runs a Python script with its arguments, and has the methods of `subprocess.Popen` that tests need."""

    def __init__(self, command, stdout, stderr):
        """Its output is added to these two files, which may be one."""
        super().__init__(daemon=True)
        self._command = command[2:] if command[:2] == [sys.executable, "-P"] else command
        self._outputs = {1: stdout, 2: stderr}
        multiprocessing.set_forkserver_preload(_IMPORTED)
        self.start()

    def poll(self):
        return self.exitcode

    def wait(self, timeout=None):
        self.join(timeout)
        return self.exitcode

    def send_signal(self, number):
        os.kill(self.pid, number)

    def run(self):
        for descriptor, path in self._outputs.items():
            with path.open("a") as output:
                os.dup2(output.fileno(), descriptor)
        for name in [name for name in os.environ if name.startswith(ENVIRONMENT_PREFIX)]:
            del os.environ[name]
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        sys.argv = self._command
        runpy.run_path(sys.argv[0], run_name="__main__")


def _exit_with_parent():
    multiprocessing.parent_process().join()
    os._exit(1)
