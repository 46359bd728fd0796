"""What --kv-cache-dtype int8 saves, and what it costs.

python -m benchmarks.kv_cache speed                  # memory, and attention's time in a pass
python -m benchmarks.kv_cache quality --text FILE    # perplexity over the start of a text
"""

import argparse
import statistics
import timeit
from functools import partial
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch.nn import functional

from benchmarks.attention import FilledCache
from benchmarks.harness import table
from draftwire.engine.backends.cpu.cpu_backend import CpuBackend
from draftwire.engine.backends.devices import usable_cores
from draftwire.engine.loading import load_decoder
from draftwire.engine.models.families import parse_config
from draftwire.engine.runner import Segment
from draftwire.engine.weights.hub import ModelFiles
from draftwire.process.options import DEFAULT_TARGET, CapacityOptions, DeviceOptions

CACHES = "auto", "int8"
ROWS = 1, 4, 8, 264
TIMED_LAYERS = 8  # enough to outgrow the processor's caches
TURNS = 3


def speed(model: str, tokens: int, kernels: str) -> str:
    config = parse_config(ModelFiles(model).config)
    new_backend = partial(CpuBackend, torch.float16, threads=usable_cores(), kernels=kernels)
    backends = [new_backend(kv_cache_dtype=each) for each in CACHES]
    caches = [FilledCache(config, each, TIMED_LAYERS, tokens) for each in backends]
    lines = [["KiB a token", *(f"{config.layers * each.layer_bytes / 1024:.1f}" for each in caches)]]
    for rows in ROWS:
        works = [each.attention(rows) for each in caches]
        # The best of three, since the other back end's threads go on spinning for a while.
        turns = [[min(timeit.repeat(work, number=1, repeat=3)) for work in works] for _ in range(TURNS)]
        seconds = [statistics.median(each) * config.layers / TIMED_LAYERS for each in zip(*turns, strict=True)]
        lines.append([f"Attention in a pass of {rows}, ms", *(f"{1e3 * each:.1f}" for each in seconds)])
    return table([f"At {tokens:,} tokens, {backends[0].kernels}", *CACHES], lines)


def predictions(model: str, cache: str, text: str, tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The log-probabilities after each of the text's first tokens, and the tokens that came next."""
    options = DeviceOptions(device="cpu", kv_cache_dtype=cache)  # type: ignore[arg-type]
    loaded = load_decoder(ModelFiles(model), options, CapacityOptions(max_model_len=tokens), drafter=False)
    ids = Tokenizer.from_str(loaded.tokenizer.tokenizer_json).encode(text).ids[: tokens + 1]
    loaded.runner.open(0)
    loaded.runner.reserve(0, tokens)
    logits = loaded.runner.run([Segment(0, ids[:-1], outputs=len(ids) - 1)]).logits
    return logits.log_softmax(1), torch.tensor(ids[1:])


def quality(model: str, tokens: int, text: str) -> str:
    (wide, following), (narrow, _) = (predictions(model, each, text, tokens) for each in CACHES)
    divergence = functional.kl_div(narrow, wide, reduction="batchmean", log_target=True)
    agreement = (narrow.argmax(1) == wide.argmax(1)).float().mean()
    lines = [
        ["Perplexity", *(f"{functional.nll_loss(each, following).exp():.4f}" for each in (wide, narrow))],
        ["Mean KL divergence from auto", "", f"{divergence:.5f}"],
        ["The same likeliest token", "", f"{agreement:.1%}"],
    ]
    return table([f"Over {len(following):,} tokens", *CACHES], lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=["speed", "quality"])
    parser.add_argument("--model", default=DEFAULT_TARGET)
    parser.add_argument("--tokens", type=int, default=3300)
    parser.add_argument("--kernels", default="auto", help="for speed")
    parser.add_argument("--text", type=Path, help="for quality")
    flags = parser.parse_args()
    if flags.measure == "speed":
        print(speed(flags.model, flags.tokens, flags.kernels))
    elif flags.text:
        print(quality(flags.model, flags.tokens, flags.text.read_text(encoding="utf-8-sig")))
    else:
        parser.error("quality needs --text")
