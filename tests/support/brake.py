"""Stops the sequences of a real service at a position, so that a fault meets them there on a machine of any speed.

    python brake.py FILE COMMAND...

runs one of the installed commands. While FILE exists, no sequence joins a pass once its cache is as long as FILE says.
"""

import runpy
import shutil
import sys
import time
from pathlib import Path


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


def main():
    from draftwire.engine.scheduler import Scheduler

    _, path, *sys.argv = sys.argv
    brake, step = Brake(path), Scheduler.step

    def step_without_the_stopped(self):
        position, running = brake.position(), self._running
        stopped = {each: running.pop(each) for each in list(running) if self._runner.length(each) >= position}
        if running:
            step(self)
        else:
            time.sleep(0.005)
        running.update(stopped)

    Scheduler.step = step_without_the_stopped
    runpy.run_path(shutil.which(sys.argv[0]), run_name="__main__")


if __name__ == "__main__":
    main()
