"""Decoding through the three programs: the Triton runner plain and with a drafter, and the torch runner."""

import math
import statistics
import time
from dataclasses import dataclass

from benchmarks.programs import UNCACHED, Programs
from draftwire.client import Chat, Client
from draftwire.engine.models.family import EMBEDDING, HEAD
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.hub import ModelFiles

PROMPTS = (
    "Write a Python function that merges two sorted lists, and explain it.",
    "Describe how a suspension bridge carries its load.",
    "A train covers 180 km in 2.5 hours, then 90 km in 1 hour. Work out its mean speed, step by step.",
    "Write a short letter that thanks a neighbour for looking after a garden.",
    "Translate into French: The library opens at nine, and closes early on Saturdays.",
)


@dataclass(frozen=True)
class Run:
    speed: float  # tokens a second, the median of the prompts
    outputs: list[list[int]]


def measure(model: str, draft_model: str, device: str, prompts: int, tokens: int) -> dict[str, Run]:
    """The runners take turns on the GPU, so that it needs room for only one target."""
    common = f"--device={device}", "--max-model-len=1024", "--max-num-seqs=4", UNCACHED

    def run(client: Client) -> Run:
        speeds, outputs = zip(*(_decode(client, prompt, tokens) for prompt in PROMPTS[:prompts]), strict=True)
        return Run(statistics.median(speeds), list(outputs))

    with Programs() as programs:
        runs = {"torch": run(programs.client(programs.target(f"--model={model}", "--runner=torch", *common)))}
    with Programs() as programs:
        target = programs.target(f"--model={model}", "--runner=triton", *common)
        runs["plain"] = run(programs.client(target))
        drafter = programs.drafter("--runner=triton", f"--target-model={model}", *common, model=draft_model)
        runs["drafted"] = run(programs.client(target, drafter.address))
    return runs


def bytes_for_a_token(model: str) -> float:
    """The weights as stored, less the embedding unless it is also the head. That holds for a model without experts."""
    checkpoint = Checkpoint(ModelFiles(model))
    sizes = {name: math.prod(shape) for name, shape in checkpoint.shapes.items()}
    unread = sizes.get(EMBEDDING, 0) if HEAD in sizes else 0
    return checkpoint.bytes * (1 - unread / sum(sizes.values()))


def _decode(client: Client, prompt: str, tokens: int) -> tuple[float, list[int]]:
    """The speed leaves out the first chunk."""
    chunks = client.generate(
        Chat([{"role": "user", "content": prompt}]), temperature=0, max_tokens=tokens, ignore_eos=True
    )
    first = next(chunk.token_ids for chunk in chunks if chunk.token_ids)
    started = time.perf_counter()
    rest = [token for chunk in chunks for token in chunk.token_ids]
    return len(rest) / (time.perf_counter() - started), [*first, *rest]
