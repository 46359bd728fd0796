"""What the speed does not cost: greedy tokens against transformers, and the perplexity of an int8 target."""

import math
from collections.abc import Sequence

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.harness import say
from draftwire.engine.loading import load_decoder
from draftwire.engine.runner import Segment
from draftwire.engine.weights.hub import ModelFiles
from draftwire.process.options import DEFAULT_TARGET, CapacityOptions, DeviceOptions
from orchestrator.bench.prompts import BenchPrompt
from orchestrator.bench.timing import Sample

EXCUSABLE_GAP = 0.05


def chat_ids(prompts: Sequence[BenchPrompt]) -> list[list[int]]:
    chats = [[{"role": "user", "content": prompt.text}] for prompt in prompts]
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_TARGET)
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)


def against_transformers(prompts: Sequence[BenchPrompt], samples: Sequence[Sample], peak_mb: float) -> dict[str, str]:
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
    weights_mb = 2 * model.num_parameters() / 1e6
    return {
        "Tokens that differ from transformers in float32, on the tuning prompts": (
            f"{sum(gap > 0 for gap in gaps)} of {len(gaps)}" + f", by at most {max(gaps):.3f} in logits" * any(gaps)
        ),
        "The target's peak memory, loading and cache included": (
            f"{peak_mb:,.0f} MB: {peak_mb / weights_mb:.2f} times its weights"
        ),
    }


def perplexity(texts: Sequence[list[int]], quantization: str) -> float:
    options = DeviceOptions(device="cpu", quantization=quantization)  # type: ignore[arg-type]
    runner = load_decoder(ModelFiles(DEFAULT_TARGET), options, CapacityOptions(), drafter=False).runner
    loss = 0.0
    for ids in texts:
        runner.open(0)
        runner.reserve(0, len(ids))
        (output,) = runner.run([Segment(0, ids[:-1], outputs=len(ids) - 1)])
        runner.release(0)
        loss += torch.nn.functional.cross_entropy(
            torch.from_numpy(output.logits), torch.tensor(ids[1:]), reduction="sum"
        )
    return math.exp(loss / sum(len(ids) - 1 for ids in texts))


def report(prompts: Sequence[BenchPrompt]) -> str:
    texts = chat_ids(prompts)
    stored, int8 = perplexity(texts, "none"), perplexity(texts, "int8")
    return (
        f"On {len(texts)} of the summarization prompts ({sum(map(len, texts)):,} tokens), perplexity is {stored:.3f} "
        f"as stored and {int8:.3f} in int8: {int8 / stored - 1:+.2%}."
    )
