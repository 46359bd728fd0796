"""The machine's own limits, which can change from one second to the next where it is shared."""

import ctypes
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from draftwire.engine.backends.cpu.cpu_memory import WeightArena
from draftwire.engine.backends.devices import usable_cores

_BYTES = 2 << 30  # far more than any cache
_STEPS = 20_000_000


class Machine:
    def __init__(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            source, library = Path(__file__).with_name("machine.c"), Path(folder, "machine.so")
            flags = "-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"
            subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
            self._library = ctypes.CDLL(str(library))
        self._library.read_memory.restype = self._library.multiply.restype = ctypes.c_double
        self._cores = usable_cores()
        self._threads = ThreadPoolExecutor(self._cores)
        self._memory = WeightArena().take(_BYTES).fill_(1)

    def bandwidth(self) -> float:
        """Bytes a second."""
        start, share = self._memory.data_ptr(), _BYTES // self._cores
        read = self._library.read_memory
        return self._rate(lambda core: read(ctypes.c_void_p(start + core * share), ctypes.c_size_t(share)))

    def peak(self) -> float:
        """Float32 operations a second."""
        return self._rate(lambda core: self._library.multiply(ctypes.c_size_t(_STEPS)))

    def _rate(self, work: Callable[[int], float]) -> float:
        started = time.perf_counter()
        return sum(self._threads.map(work, range(self._cores))) / (time.perf_counter() - started)
