"""Starting another engine, in the environment that `make benchmark` installs for it."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from draftwire.process.options import DEFAULT_DRAFT, DEFAULT_TARGET

GGUF_PRECISIONS = ("q8_0", "q4_k_m", "q4_0")
_ROOT = Path(__file__).parents[1]


class Peer(subprocess.Popen[str]):
    def __init__(self, environments: Path, name: str, precision: str, kernels: str = "avx512") -> None:
        """The builds of llama.cpp differ only in the library that is first on the path."""
        eos = str(AutoTokenizer.from_pretrained(DEFAULT_TARGET).eos_token_id)
        arguments = "benchmarks.peers.worker", name, DEFAULT_TARGET, DEFAULT_DRAFT, precision, eos
        environment = os.environ | {"PYTHONPATH": str(environments / "avx2") if kernels == "avx2" else ""}
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        super().__init__([environments / name / "bin/python", "-m", *arguments], cwd=_ROOT, env=environment, **pipes)
        self._name = name
        if name == "llama_cpp" and self.call("has_avx512") != (kernels == "avx512"):
            self.kill()
            raise SystemExit(f"llama.cpp was not compiled for {kernels}")

    def call(self, method: str, *arguments: object) -> Any:
        assert self.stdout
        print(json.dumps([method, *arguments]), file=self.stdin, flush=True)
        if not (reply := self.stdout.readline()):
            raise SystemExit(f"{self._name} failed")
        return json.loads(reply)

    @staticmethod
    def gguf_file(environments: Path, precision: str) -> str:
        command = environments / "llama_cpp/bin/python", "-m", "benchmarks.peers.gguf_files", DEFAULT_TARGET, precision
        return subprocess.check_output(command, cwd=_ROOT, text=True).splitlines()[-1]
