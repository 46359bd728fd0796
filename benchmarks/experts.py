"""How near a mixture of experts comes to the memory bandwidth, for the bytes that a pass must read.

    python -m benchmarks.experts [--quantization int8]

The model has random weights and the layers of Qwen3-30B-A3B, four of them: 5 GB in bfloat16.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from benchmarks.harness import table
from benchmarks.machine import Machine
from draftwire.engine.backends.cpu.cpu_backend import CpuBackend
from draftwire.engine.backends.cpu.cpu_matrix import PackedMatrix
from draftwire.engine.backends.devices import usable_cores
from draftwire.engine.models.decoder import Decoder
from draftwire.engine.models.families import parse_config
from draftwire.engine.models.layers.cache.layout import Layout
from draftwire.engine.models.layers.ops import Experts, Function
from draftwire.engine.runner import Segment
from draftwire.engine.runners.paged import PagedRunner
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.hub import ModelFiles
from draftwire.tree import TokenTree

# A small vocabulary, so that the head has about the share of a pass that it has in the whole model.
CONFIG = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 4,
    "head_dim": 128,
    "vocab_size": 12800,
    "norm_topk_prob": True,
}
SIZES = (1, 2, 4, 8)
PASSES = 10  # between two measurements of the bandwidth, each with other tokens and so with other experts
REPEATS = 15


def write_model(folder: Path) -> None:
    (folder / "config.json").write_text(json.dumps(CONFIG))
    config = parse_config(ModelFiles(str(folder)).config)
    assert config.experts
    hidden, inner, count = config.hidden_size, config.experts.intermediate_size, config.experts.count
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    layer = {f"self_attn.{name}_proj": (width, hidden) for name, width in (("q", queries), ("k", keys), ("v", keys))}
    layer |= {"self_attn.o_proj": (hidden, queries), "mlp.gate": (count, hidden)}
    layer |= {f"self_attn.{name}_norm": (config.head_size,) for name in "qk"}
    layer |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    for index in range(count):
        layer |= {f"mlp.experts.{index}.{name}_proj": (inner, hidden) for name in ("gate", "up")}
        layer[f"mlp.experts.{index}.down_proj"] = hidden, inner
    shards = [{f"model.layers.{i}.{name}": shape for name, shape in layer.items()} for i in range(config.layers)]
    shards.append(
        {
            "model.embed_tokens": (config.vocab_size, hidden),
            "lm_head": (config.vocab_size, hidden),
            "model.norm": (hidden,),
        }
    )

    def tensor(name: str, shape: Sequence[int]) -> torch.Tensor:
        if len(shape) == 1:
            return torch.ones(shape, dtype=torch.bfloat16)
        return torch.empty(shape, dtype=torch.bfloat16).uniform_(-1, 1).mul_(1 if "embed" in name else shape[1] ** -0.5)

    for index, shard in enumerate(shards):
        save_file(
            {f"{name}.weight": tensor(name, shape) for name, shape in shard.items()}, folder / f"{index}.safetensors"
        )
    weight_map = {f"{name}.weight": f"{index}.safetensors" for index, shard in enumerate(shards) for name in shard}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


class Spy:
    """Passes the operations on, and notes which matrices they name."""

    def __init__(self, ops: Any) -> None:
        self.dense_bytes = 0
        self.routers: list[tuple[Any, Experts]] = []
        self._ops = ops

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def linear(self, x: Any, matrix: PackedMatrix, residual: Any = None) -> Any:
        self.dense_bytes += matrix.data.nbytes
        return self._ops.linear(x, matrix, residual)

    def experts(self, x: Any, logits: Any, experts: Experts) -> Any:
        self.routers.append((logits, experts))
        return self._ops.experts(x, logits, experts)


class CountingBackend(CpuBackend):
    """While `counting`, a program also gives its routers' logits, from which follow the bytes that it had to read."""

    counting = False
    bytes = experts = 0

    def compile(self, function: Function) -> Any:
        spies: list[Spy] = []

        def spied_on(ops: Any, *inputs: Any) -> list[Any]:
            spies.append(Spy(ops))
            return [*function(spies[-1], *inputs), *(logits for logits, _ in spies[-1].routers)]

        plain, spied = super().compile(function), super().compile(spied_on)

        def program(*inputs: torch.Tensor, layout: Layout | None = None) -> Sequence[torch.Tensor]:
            if not self.counting:
                return plain(*inputs, layout=layout)
            outputs, spy = list(spied(*inputs, layout=layout)), spies[-1]
            self.bytes += spy.dense_bytes
            for _, experts in reversed(spy.routers):
                chosen = outputs.pop().topk(experts.routing.chosen).indices.unique().tolist()
                self.bytes += sum(
                    experts.gate_ups[index].data.nbytes + experts.downs[index].data.nbytes for index in chosen
                )
                self.experts += len(chosen)
            return outputs

        return program


def report(quantization: str) -> str:
    torch.manual_seed(0)
    backend = CountingBackend(torch.bfloat16, quantization, usable_cores())
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder))
        torch.set_num_threads(1)
        files = ModelFiles(folder)
        config = parse_config(files.config)
        runner = PagedRunner(Decoder(config, Checkpoint(files), backend), backend, 64)
    runner.open(0)
    runner.reserve(0, 64)
    machine, tokens, lines, bandwidths = Machine(), random.Random(0), [], []

    def run(chains: Sequence[TokenTree], counting: bool) -> float:
        backend.counting, backend.bytes, backend.experts, started = counting, 0, 0, time.perf_counter()
        for chain in chains:
            runner.run([Segment(0, branch=chain, outputs=len(chain))])
            runner.commit({0: ()})
        return time.perf_counter() - started

    for rows in SIZES:
        figures = []
        for _ in range(REPEATS):
            chains = [TokenTree.chain(tokens.sample(range(config.vocab_size), rows)) for _ in range(PASSES)]
            run(chains, counting=True)
            read, experts = backend.bytes, backend.experts
            bandwidths.append(machine.bandwidth())
            seconds = run(chains, counting=False)
            figures.append(
                (experts / PASSES / config.layers, read / PASSES, seconds / PASSES, read / seconds / bandwidths[-1])
            )
        experts, read, seconds, share = map(statistics.median, zip(*figures, strict=True))
        lines.append([str(rows), f"{experts:.1f}", f"{read / 1e6:.0f}", f"{1e3 * seconds:.1f}", f"{share:.0%}"])
    headings = ["Rows", "Experts read in a layer", "MB read", "Milliseconds", "Of the bandwidth"]
    return f"The machine read {statistics.median(bandwidths) / 1e9:.1f} GB/s.\n\n{table(headings, lines)}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantization", choices=("none", "int8", "int4"), default="none")
    print(report(parser.parse_args().quantization))
