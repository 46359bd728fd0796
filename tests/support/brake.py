"""Stops the sequences of a real service at a position, so that a fault meets them there on a machine of any speed.

    python brake.py FILE COMMAND...

runs one of the installed commands. While FILE exists, no sequence joins a pass once its cache is as long as FILE says.
"""

import os
import runpy
import shutil
import sys
import time
from pathlib import Path
from unittest.mock import patch


class Brake:
    def __init__(self, path):
        self._path = Path(path)

    def around(self, command):
        return [sys.executable, "-P", __file__, str(self._path), *command]

    def stop_at(self, position):
        (draft := self._path.with_suffix(".new")).write_text(str(position))
        draft.replace(self._path)

    def release(self):
        self._path.unlink(missing_ok=True)

    def position(self):
        try:
            return int(self._path.read_text())
        except FileNotFoundError:
            return sys.maxsize

    def fit(self, patch=setattr):
        """To the services of this process."""
        from draft_service.drafters.base.neural import NeuralDrafter
        from target_service.table import SequenceTable

        due, catch_up = SequenceTable.due, NeuralDrafter.catch_up

        def moving(sequences, runner):
            position = self.position()
            return [each for each in sequences if not each.reserved or runner.length(each.number) < position]

        def catch_up_without_the_stopped(drafter, sequences):
            if sequences := moving(sequences, drafter.runner):
                catch_up(drafter, sequences)
            else:
                time.sleep(0.005)

        patch(SequenceTable, "due", lambda table: moving(due(table), table._scheduler.runner))
        patch(NeuralDrafter, "catch_up", catch_up_without_the_stopped)


def run_in_this_process(executable, command, environment):
    """In place of the exec of `draftwire up --only`, which would leave the brake behind."""
    sys.argv = command[command.index("-m") + 1 :]
    os.environ.clear()
    os.environ.update(environment)
    runpy.run_module(sys.argv[0], run_name="__main__")


def main():
    _, path, *sys.argv = sys.argv
    Brake(path).fit()
    # As on hosts of their own, where the drafter runs a prompt while the target does.
    patch("draftwire.engine.loading._host_mark", lambda: str(os.getpid())).start()
    os.execve = run_in_this_process
    runpy.run_path(shutil.which(sys.argv[0]) or sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
