"""Memory and plain decoding for each type of GGUF weights, beside llama.cpp on the same file.

    python -m benchmarks.formats llama.cpp/build/bin/llama-server [--types iq3_s q3_k+iq4_xs]

A file has SmolLM2-1.7B's shapes, since the smaller models' widths do not take these types. It repeats one layer of
random weights, which llama-quantize rounds in seconds. Its matrices have the type, or with `a+b` the gates have `b`.
The embedding, which is also the head, is Q6_K, as in published files.
"""

import argparse
import json
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import snapshot_download

from benchmarks.compare import decode_speed, race
from benchmarks.harness import memory_mb, say, table
from benchmarks.peers.gguf_files import finish_file, start_file
from benchmarks.peers.llama_server import Peer, find_tool, identify
from benchmarks.programs import UNCACHED, Programs
from draftwire.engine.weights.formats.gguf.header import Entry, read_header
from draftwire.process.options import DEFAULT_DRAFT
from draftwire.process.prompt_file import FilePrompt
from orchestrator.bench.options import BenchOptions
from orchestrator.bench.timing import time_grpc

TYPES = ("q2_k", "q3_k", "iq3_s", "iq4_xs", "iq4_nl", "q3_k+iq4_xs")
HIDDEN, INNER, LAYERS, HEADS = 2048, 8192, 24, 32
EMBEDDING = "token_embd.weight"
PROMPT = FilePrompt("counting", "One, two, three,")
TINY_MODEL = Path(__file__).parents[1] / "tests/fixtures/target"


@dataclass(frozen=True)
class Files:
    """Each is made if it is not in the folder."""

    folder: Path
    quantizer: Path

    def model(self, types: str) -> Path:
        path = self.folder / f"random-{types}.gguf"
        if not path.exists():
            out = self._start(path.with_suffix(".partial"), LAYERS)
            for name, entry in self._tensors(types):
                out.add_tensor(name, entry.bytes(), raw_dtype=entry.type)
            finish_file(out)
            path.with_suffix(".partial").rename(path)
        return path

    def _tensors(self, types: str) -> Iterator[tuple[str, Entry]]:
        usual, _, of_gates = types.partition("+")
        entries = self._one_layer(usual)
        entries["blk.0.ffn_gate.weight"] = self._one_layer(of_gates or usual)["blk.0.ffn_gate.weight"]
        entries[EMBEDDING] = self._one_layer("q6_k")[EMBEDDING]
        for name, entry in entries.items():
            for layer in range(LAYERS if name.startswith("blk.") else 1):
                yield name.replace("blk.0.", f"blk.{layer}."), entry

    def _one_layer(self, kind: str) -> dict[str, Entry]:
        floats, path = self.folder / "layer-f16.gguf", self.folder / f"layer-{kind}.gguf"
        if not floats.exists():
            self._write_floats(floats)
        if not path.exists():
            embedding = kind if kind == "q6_k" else "f16"
            command = [self.quantizer, "--pure", "--token-embedding-type", embedding, floats, path, kind]
            subprocess.run(command, capture_output=True, check=True)
        return read_header(path).entries

    def _write_floats(self, path: Path) -> None:
        out, random = self._start(path, layers=1), np.random.default_rng(0)
        shapes = {f"blk.0.attn_{part}": (HIDDEN, HIDDEN) for part in ("q", "k", "v", "output")}
        shapes |= {
            "blk.0.ffn_gate": (INNER, HIDDEN),
            "blk.0.ffn_up": (INNER, HIDDEN),
            "blk.0.ffn_down": (HIDDEN, INNER),
        }
        shapes["token_embd"] = self._config()["vocab_size"], HIDDEN
        for name, shape in shapes.items():
            out.add_tensor(f"{name}.weight", (random.standard_normal(shape, np.float32) / 50).astype(np.float16))
        for name in "blk.0.attn_norm", "blk.0.ffn_norm", "output_norm":
            out.add_tensor(f"{name}.weight", np.ones(HIDDEN, np.float32))
        finish_file(out)

    def _start(self, path: Path, layers: int) -> gguf.GGUFWriter:
        sizes = {"hidden_size": HIDDEN, "intermediate_size": INNER, "num_hidden_layers": layers}
        heads = {"num_attention_heads": HEADS, "num_key_value_heads": HEADS}
        self.folder.mkdir(parents=True, exist_ok=True)
        return start_file(path, self._config() | sizes | heads, self._source())

    def _config(self) -> dict:
        return json.loads((self._source() / "config.json").read_text())

    def _source(self) -> Path:
        """Of the vocabulary and the other settings."""
        return Path(snapshot_download(DEFAULT_DRAFT, allow_patterns=["*.json"]))


def resident_mb(pid: int) -> float:
    """Without the pages of libraries, which come and go."""
    return memory_mb(pid, "RssAnon")


def without_weights() -> float:
    with Programs() as programs:
        return resident_mb(programs.target(f"--model={TINY_MODEL}").pid)


def measure(model: Path, peer: Peer, kernels: str, turns: int, tokens: int, bare_mb: float) -> list[str]:
    with Programs() as programs, peer.serve(model, peer.setups[0].flags.split(), context=256) as server:
        target = programs.target(UNCACHED, f"--model={model}", f"--kernels={kernels}")
        client, memory = programs.client(target), resident_mb(target.pid) - bare_mb
        server.time(BenchOptions(max_tokens=4), PROMPT)
        engines = {
            "ours": partial(time_grpc, client, as_chat=False),
            "peer": server.time,
        }
        ours, theirs = race(engines, [[PROMPT]] * turns, tokens).values()
    size = model.stat().st_size / 1e6
    speed, peers_speed = decode_speed(ours), decode_speed(theirs)
    sizes = [f"{size:.0f}", f"{memory:.0f}", f"{memory / size:.2f}"]
    return [*sizes, f"{speed:.1f}", f"{peers_speed:.1f}", f"{speed / peers_speed:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", type=Path, help="a llama-server, with llama-quantize beside it")
    parser.add_argument("--types", nargs="+", default=TYPES)
    parser.add_argument("--gguf", type=Path, default=Path(__file__).parents[1] / ".benchmarks/gguf")
    parser.add_argument("--kernels", default="auto", help="our instruction set")
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument("--max-tokens", type=int, default=16)
    args = parser.parse_args()
    (peer,) = identify([args.peer])
    if not (quantizer := find_tool("llama-quantize", [peer])):
        parser.error(f"there is no llama-quantize beside {args.peer}")
    files, bare_mb = Files(args.gguf.absolute(), quantizer), without_weights()
    rows = []
    for types in args.types:
        cells = measure(files.model(types), peer, args.kernels, args.turns, args.max_tokens, bare_mb)
        rows.append([types.upper(), *cells])
        say(" ".join(rows[-1]))
    print(table(["Type", "File, MB", "Memory, MB", "Ratio", "Tokens a second", peer.name, "Ratio"], rows))


if __name__ == "__main__":
    main()
