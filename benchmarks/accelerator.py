"""What verifying five tokens costs beside a plain step, on this machine's best device.

python benchmarks/accelerator.py passes [--model M | --shape 8b] [the target's device flags]
"""

import json
import shutil
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from safetensors.torch import save_file

from draftwire.engine.loading import load_decoder
from draftwire.engine.runner import Runner, Segment
from draftwire.engine.sampling.draws import Draws
from draftwire.engine.weights.hub import ModelFiles
from draftwire.process.flags import flag, new_app, with_groups
from draftwire.process.options import CapacityOptions, DeviceOptions
from draftwire.process.program import errors_as_exit
from draftwire.process.reporting import Reporter, configure_logging
from draftwire.sampling import SamplingParams
from draftwire.tree import TokenTree

TOKENIZER = Path(__file__).parents[1] / "tests" / "fixtures" / "target"
# Vocabulary, hidden size, MLP size, layers, heads and KV heads, as in Llama 3 and SmolLM2.
SHAPES = {
    "135m": (49152, 576, 1536, 30, 9, 3),
    "1b": (128256, 2048, 8192, 16, 32, 8),
    "8b": (128256, 4096, 14336, 32, 32, 8),
    "70b": (128256, 8192, 28672, 80, 64, 8),
}
NODES = 5
WARM_UPS = 3

app = new_app(__doc__)


@dataclass(frozen=True)
class Trial:
    model: str | None = flag(None, "A hub name or a folder. Default: random weights of --shape.")
    shape: Literal["135m", "1b", "8b", "70b"] = flag("8b", "Takes two bytes a parameter in the temporary folder.")
    context: int = flag(512, "Tokens in the cache.", min=1)
    repeats: int = flag(30, "Timed passes of each size.", min=1)


@app.command()
@with_groups
def passes(trial: Trial, device: DeviceOptions) -> None:
    """Print the median milliseconds of both passes, sampling included, and their ratio."""
    configure_logging("benchmark", "info")
    with errors_as_exit(Reporter()), tempfile.TemporaryDirectory() as scratch:
        files = ModelFiles(trial.model or write_random_model(Path(scratch), trial.shape), device.revision)
        capacity = CapacityOptions(max_model_len=trial.context + 1 + NODES, max_num_seqs=1)
        model = load_decoder(files, device, capacity, drafter=False, max_nodes=NODES)
        plain, verify = time_passes(model.runner, trial)
    setting = {"model": trial.model or f"random {trial.shape}", "runner": model.info.runner, "dtype": model.info.dtype}
    figures = {"plain_ms": round(plain, 2), "verify_ms": round(verify, 2), "ratio": round(verify / plain, 3)}
    print(json.dumps({**setting, "context": trial.context, **figures}))


def time_passes(runner: Runner, trial: Trial) -> list[float]:
    runner.open(0)
    runner.reserve(0, trial.context + 1 + NODES)
    runner.run([Segment(0, [1] * trial.context)])
    times: dict[int, list[float]] = {1: [], 1 + NODES: []}
    for _ in range(WARM_UPS + trial.repeats):
        for rows, taken in times.items():
            draws = Draws(range(rows), [SamplingParams()] * rows, range(rows))
            started = time.perf_counter()
            output = runner.run([Segment(0, branch=TokenTree.chain([1] * rows), outputs=rows)])
            runner.sampler.sample(output.logits, draws)
            taken.append(1e3 * (time.perf_counter() - started))
            runner.commit({0: ()})
    return [statistics.median(taken[WARM_UPS:]) for taken in times.values()]


def write_random_model(folder: Path, shape: str) -> str:
    vocabulary, hidden, inner, layers, heads, kv_heads = SHAPES[shape]

    def matrix(outputs: int, inputs: int) -> torch.Tensor:
        return torch.empty(outputs, inputs, dtype=torch.bfloat16).normal_(std=0.02)

    keys = hidden // heads * kv_heads
    sizes = {"q": (hidden, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, hidden)}
    layer = {f"self_attn.{name}_proj": matrix(*size) for name, size in sizes.items()}
    sizes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    layer |= {f"mlp.{name}_proj": matrix(*size) for name, size in sizes.items()}
    ones = torch.ones(hidden, dtype=torch.bfloat16)
    layer |= {"input_layernorm": ones, "post_attention_layernorm": ones.clone()}
    # A pass takes as long whatever the numbers are, so all layers are copies of one.
    shards = [{f"model.layers.{index}.{name}": tensor for name, tensor in layer.items()} for index in range(layers)]
    table = matrix(vocabulary, hidden)
    shards += [{"model.embed_tokens": table, "model.norm": ones}, {"lm_head": table}]
    weight_map = {}
    for number, shard in enumerate(shards):
        tensors = {f"{name}.weight": tensor for name, tensor in shard.items()}
        save_file(tensors, folder / f"model-{number}.safetensors", {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, f"model-{number}.safetensors")
    config = {
        "model_type": "llama",
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": 131072,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    for path in TOKENIZER.glob("tokenizer*.json"):
        shutil.copy(path, folder)
    return str(folder)


if __name__ == "__main__":
    app()
