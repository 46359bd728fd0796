"""A real target with a fault that a request can set off, standing for one that nobody has found yet.

    python trap.py COMMAND...

runs one of the installed commands. A pass over a prompt that begins with EXIT ends the process, and one with HANG
never returns.
"""

import os
import runpy
import shutil
import sys
import threading

EXIT, HANG = [261, 261, 261, 1], [261, 261, 261, 2]
STATUS = 139


class Trap:
    def __init__(self, brake=None):
        self._brake = brake

    def around(self, command):
        if self._brake:
            return self._brake.around([__file__, *command])
        return [sys.executable, "-P", __file__, *command]


def main():
    from draftwire.engine.runners.paged import PagedRunner

    run = PagedRunner.run

    def run_unless_marked(self, segments):
        beginnings = [list(segment.trunk[: len(EXIT)]) for segment in segments]
        if EXIT in beginnings:
            os._exit(STATUS)
        if HANG in beginnings:
            threading.Event().wait()
        return run(self, segments)

    PagedRunner.run = run_unless_marked
    del sys.argv[0]
    runpy.run_path(shutil.which(sys.argv[0]), run_name="__main__")


if __name__ == "__main__":
    main()
