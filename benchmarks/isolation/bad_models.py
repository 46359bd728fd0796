"""Another target on the same machine, whose model is malformed or slow. No client can cause these."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf

from benchmarks.isolation.case import Case, Servers
from benchmarks.programs import Programs
from draftwire.client import Client
from tests.support.gguf_files import make_original, write_gguf


def cases(servers: Servers) -> Iterator[Case]:
    with TemporaryDirectory() as folder:
        many = _gguf(Path(folder), "mixtral", "expert_count", 2**32 - 1)
        yield Case("a GGUF with 4 billion experts", partial(_load, many, cause="expert"), "refused")
        flat = _gguf(Path(folder), "qwen3", "rope.freq_base", 1.0)
        yield Case("a GGUF with a RoPE base of 1", partial(_load, flat, cause="rope"), "refused")
    with Programs() as programs:
        slow = "--runner=transformers", "--threads=1", "--max-num-batched-tokens=1024", "--pass-timeout=2"
        client = programs.client(programs.target(f"--model={servers.model}", *slow))
        yield Case("a healthy pass that outlasts --pass-timeout", partial(_long_pass, client), "OK")


def _gguf(folder: Path, model: str, key: str, value: float) -> str:
    original, architecture = make_original(model, folder / model)

    def edit(writer: gguf.GGUFWriter, tensors: object) -> None:
        writer.kv_data[0][f"{architecture}.{key}"].value = value

    return str(write_gguf(original, folder / f"{model}.gguf", architecture, edit=edit))


def _load(path: str, cause: str) -> str:
    with Programs() as programs:
        try:
            programs.target(f"--model={path}", "--threads=1")
        except SystemExit as failure:
            return "refused" if cause in str(failure).lower() else str(failure)
    return "served"


def _long_pass(client: Client) -> str:
    client.complete("word " * 1000, max_tokens=1)
    return "OK"
