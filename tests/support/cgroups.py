"""Shows a process the limits of a container, through a folder that is laid out as the kernel's cgroup files are.

    python cgroups.py FOLDER ROOM COMMAND...

runs one of the installed commands under a limit of ROOM bytes more than importing torch takes, and keeps the folder's
usage at the process's resident size. Nothing enforces the limit.
"""

import runpy
import shutil
import sys
import threading
import time
from pathlib import Path

import proclimits
import psutil
from proclimits import _cgroup


class Cgroup:
    def __init__(self, folder, version, limit, cpus=None):
        self.folder, self._version = Path(folder), version
        quota = int(cpus * 100_000) if cpus else None
        if version == 1:
            files = {
                "mountinfo": f"2 1 0:2 / {folder} rw - cgroup cgroup rw,memory,cpu",
                "cgroup": "1:memory,cpu:/",
                "memory.limit_in_bytes": limit,
                "cpu.cfs_quota_us": quota or -1,
                "cpu.cfs_period_us": 100_000,
            }
        else:
            files = {
                "mountinfo": f"2 1 0:2 / {folder} rw - cgroup2 cgroup2 rw",
                "cgroup": "0::/",
                "cgroup.controllers": "cpu memory",
                "memory.max": limit,
                "cpu.max": f"{quota or 'max'} 100000",
            }
        self._write(files)
        self.use(0)

    def use(self, resident, files=0):
        """`files` is what the kernel has cached of files that were read lately."""
        usage, prefix = ("memory.usage_in_bytes", "total_") if self._version == 1 else ("memory.current", "")
        self._write({usage: resident + files, "memory.stat": f"{prefix}inactive_file 0\n{prefix}active_file {files}"})

    def show(self, set_attribute=setattr):
        set_attribute(_cgroup, "_PROC_SELF_MOUNTINFO", self.folder / "mountinfo")
        set_attribute(_cgroup, "_PROC_SELF_CGROUP", self.folder / "cgroup")
        proclimits.clear_cache()

    def _write(self, files):
        for name, value in files.items():
            (draft := self.folder / "new").write_text(f"{value}\n")
            draft.replace(self.folder / name)


def main():
    import torch  # noqa: F401

    _, folder, room, *sys.argv = sys.argv
    process = psutil.Process()
    cgroup = Cgroup(folder, 2, process.memory_info().rss + int(room))
    cgroup.show()

    def keep_account():
        while True:
            cgroup.use(process.memory_info().rss)
            time.sleep(0.01)

    threading.Thread(target=keep_account, daemon=True).start()
    runpy.run_path(shutil.which(sys.argv[0]), run_name="__main__")


if __name__ == "__main__":
    main()
