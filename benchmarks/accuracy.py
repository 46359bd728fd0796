"""What the speed does not cost: greedy tokens against transformers, and perplexity beside each peer's."""

import math
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.harness import pieces_of, say, table
from benchmarks.peers.llama_server import Peer, find_tool
from draftwire.engine.backends.devices import usable_cores
from draftwire.engine.loading import load_decoder
from draftwire.engine.runner import Segment
from draftwire.engine.weights.hub import ModelFiles
from draftwire.process.options import DEFAULT_TARGET, CapacityOptions, DeviceOptions
from draftwire.process.prompt_file import FilePrompt
from orchestrator.bench.timing import Sample

EXCUSABLE_GAP = 0.05
# As `llama-perplexity` does, we cut a text into chunks, and score the tokens after the middle one of each.
CHUNK = 512
UNSCORED = CHUNK // 2 + 1


def chat_ids(prompts: Sequence[FilePrompt]) -> list[list[int]]:
    chats = [[{"role": "user", "content": prompt.text}] for prompt in prompts]
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_TARGET)
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)


def against_transformers(prompts: Sequence[FilePrompt], samples: Sequence[Sample]) -> str:
    """Every token must be transformers' greedy choice after the tokens before it."""
    model = AutoModelForCausalLM.from_pretrained(DEFAULT_TARGET, dtype=torch.float32)
    gaps = []
    for ids, sample in zip(chat_ids(prompts), samples, strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([[*ids, *sample.token_ids[:-1]]]), logits_to_keep=sample.tokens).logits[0]
        for position, (token, row) in enumerate(zip(sample.token_ids, logits, strict=True)):
            gaps.append(float(row.max() - row[token]))
            if gaps[-1]:
                say(f"{sample.category}, token {position}: {token}, not {int(row.argmax())}; gap {gaps[-1]:.4f}")
    if max(gaps) >= EXCUSABLE_GAP:
        raise SystemExit("the output differs from transformers' by more than a near-tie")
    widest = f", by at most {max(gaps):.3f} in logits" * any(gaps)
    share = f"{sum(gap > 0 for gap in gaps)} of {len(gaps)}"
    return f"In bfloat16, {share} greedy tokens differ from transformers in float32{widest}."


def chunks_of(text: str, model: str, count: int) -> list[list[int]]:
    return pieces_of(AutoTokenizer.from_pretrained(model).encode(text, verbose=False), count, CHUNK, "tokens")


def our_perplexity(chunks: Sequence[list[int]], model: Path, options: DeviceOptions) -> float:
    runner = load_decoder(ModelFiles(str(model)), options, CapacityOptions(), drafter=False).runner
    loss = 0.0
    for ids in chunks:
        runner.open(0)
        runner.reserve(0, CHUNK)
        logits = runner.run([Segment(0, ids[:-1], outputs=CHUNK - UNSCORED)]).logits
        runner.release(0)
        loss += float(torch.nn.functional.cross_entropy(logits, torch.tensor(ids[UNSCORED:])))
    return math.exp(loss / len(chunks))


def their_perplexity(program: Path, text: str, model: Path, chunks: int) -> float:
    """`program` is a `llama-perplexity`."""
    flags = f"--ctx-size {CHUNK} --batch-size {CHUNK} --chunks {chunks} --threads {usable_cores()} --no-escape"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "text").write_text(text, encoding="utf-8")
        command = program, "--model", model, "--file", "text", *flags.split()
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if not (figure := re.search(rf"\[{chunks}\]([\d.]+),", done.stdout)):
        raise SystemExit(f"{program} gave no perplexity:\n{done.stderr[-2000:]}")
    return float(figure[1])


def perplexities(text: str, chunks: Sequence[list[int]], model: Path, kernels: str, peers: Sequence[Peer]) -> str:
    """Ours, and that of each peer that has a `llama-perplexity` beside its server. `chunks` begin the text."""
    ours = our_perplexity(chunks, model, DeviceOptions(device="cpu", kernels=kernels))  # type: ignore[arg-type]
    rows = [["Draftwire", f"{ours:.4f}", ""]]
    for peer in peers:
        if program := find_tool("llama-perplexity", [peer]):
            theirs = their_perplexity(program, text, model, len(chunks))
            rows.append([peer.name, f"{theirs:.4f}", f"{ours / theirs - 1:+.2%}"])
        else:
            say(f"There is no llama-perplexity beside {peer.program}")
    return table([f"Over {len(chunks) * (CHUNK - UNSCORED):,} tokens", "Perplexity", "Ours against it"], rows)
