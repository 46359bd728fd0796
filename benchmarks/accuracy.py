"""What the speed does not cost: greedy tokens against transformers, and perplexity beside each peer's."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.harness import say, table
from benchmarks.peer import GGUF_PRECISIONS, Peer
from draftwire.engine.loading import load_decoder
from draftwire.engine.runner import Segment
from draftwire.engine.weights.hub import ModelFiles
from draftwire.process.options import DEFAULT_TARGET, CapacityOptions, DeviceOptions
from draftwire.process.prompt_file import FilePrompt
from orchestrator.bench.timing import Sample

EXCUSABLE_GAP = 0.05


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


def our_loss(texts: Sequence[list[int]], model: str) -> float:
    runner = load_decoder(ModelFiles(model), DeviceOptions(device="cpu"), CapacityOptions(), drafter=False).runner
    loss = 0.0
    for ids in texts:
        runner.open(0)
        runner.reserve(0, len(ids))
        logits = runner.run([Segment(0, ids[:-1], outputs=len(ids) - 1)]).logits
        runner.release(0)
        loss += float(torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:]), reduction="sum"))
    return loss


def perplexities(prompts: Sequence[FilePrompt], environments: Path) -> str:
    texts = chat_ids(prompts)
    count = sum(len(ids) - 1 for ids in texts)

    def theirs(name: str, precision: str) -> float:
        with Peer(environments, name, precision) as peer:
            return math.exp(sum(peer.call("loss", ids) for ids in texts) / count)

    rows = [["bfloat16, as published", f"{math.exp(our_loss(texts, DEFAULT_TARGET) / count):.3f}", "", ""]]
    for precision in GGUF_PRECISIONS:
        ours = math.exp(our_loss(texts, Peer.gguf_file(environments, precision)) / count)
        llama = theirs("llama_cpp", precision)
        rows.append([precision.upper(), f"{ours:.3f}", f"{llama:.3f}", f"{ours / llama - 1:+.2%}"])
    rows += [[f"OpenVINO's {each}", "", f"{theirs('openvino', each):.3f}", ""] for each in ("int8", "int4")]
    return table([f"Perplexity over {count:,} tokens", "Draftwire", "The peer", "Difference"], rows)
