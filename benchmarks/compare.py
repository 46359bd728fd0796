"""Draftwire beside llama.cpp on the default pair, in one run, with a check of the output against transformers."""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import memory_mb, running, say
from draftwire.options import DEFAULT_TARGET
from orchestrator.bench.figures import Figures
from orchestrator.bench.prompts import BenchPrompt, read_prompts
from orchestrator.bench.timing import Sample, time_grpc
from orchestrator.cli.options import BenchOptions

EXCUSABLE_GAP = 0.05


@dataclass(frozen=True)
class Speeds:
    decode: float
    prefill: float
    by_prompt: list[float]


def time_llama(python: str, prompts: Sequence[BenchPrompt], max_tokens: int, setups: Sequence[str]) -> list[Speeds]:
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
        file.writelines(json.dumps({"turns": [prompt.text]}) + "\n" for prompt in prompts)
        file.flush()
        script = Path(__file__).with_name("llama_peer.py")
        command = [python, str(script), f"--prompts={file.name}", f"--max-tokens={max_tokens}", "--setups", *setups]
        lines = subprocess.run(command, stdout=subprocess.PIPE, check=True, text=True).stdout.splitlines()
    results = map(json.loads, lines)
    return [Speeds(each["decode_tok_s"], each["prefill_tok_s"], each["decode_tok_s_by_prompt"]) for each in results]


def time_ours(draft_model: str, prompts: Sequence[BenchPrompt], max_tokens: int) -> tuple[list[Sample], float]:
    """The samples, and the target's peak memory in MB."""
    with running(draft_model=draft_model) as (client, stack):
        samples = [time_grpc(client, BenchOptions(max_tokens=max_tokens), prompt) for prompt in prompts]
        return samples, memory_mb(stack, "target", "VmHWM")


def speeds(samples: Sequence[Sample]) -> Speeds:
    overall = Figures.of(samples)
    return Speeds(overall.decode_tok_s, overall.prefill_tok_s, [Figures.of([each]).decode_tok_s for each in samples])


def check_with_transformers(prompts: Sequence[BenchPrompt], samples: Sequence[Sample], peak_mb: float) -> bool:
    """Every token must be transformers' greedy choice after the tokens before it."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_TARGET)
    model = AutoModelForCausalLM.from_pretrained(DEFAULT_TARGET, dtype=torch.float32)
    gaps = []
    for prompt, sample in zip(prompts, samples, strict=True):
        messages = [{"role": "user", "content": prompt.text}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        with torch.no_grad():
            logits = model(torch.tensor([[*ids, *sample.token_ids[:-1]]]), logits_to_keep=sample.tokens).logits[0]
        for position, (token, row) in enumerate(zip(sample.token_ids, logits, strict=True)):
            gaps.append(float(row.max() - row[token]))
            if gaps[-1]:
                print(f"{prompt.category}, token {position}: {token}, not {int(row.argmax())}; gap {gaps[-1]:.4f}")
    print(f"Tokens that differ from transformers in float32: {sum(gap > 0 for gap in gaps)} of {len(gaps)}")

    config = model.config
    token_bytes = 2 * 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    weights_mb = 2 * model.num_parameters() / 1e6
    cache_mb = token_bytes * max(sample.prompt_tokens + sample.tokens for sample in samples) / 1e6
    print(
        f"Target's peak memory: {peak_mb:.0f} MB; less {cache_mb:.0f} MB of cache, "
        f"{(peak_mb - cache_mb) / weights_mb:.2f} times its {weights_mb:.0f} MB of weights"
    )
    return max(gaps) < EXCUSABLE_GAP


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, required=True, help="Spec-Bench style JSONL")
    parser.add_argument("--peer-python", required=True, help="a Python that has llama-cpp-python and gguf")
    parser.add_argument("--max-tokens", type=int, default=64)
    args = parser.parse_args()
    prompts = read_prompts(args.prompts)

    # Like is timed next to like, since a machine's speed drifts.
    say("llama.cpp, plain")
    (llama_plain,) = time_llama(args.peer_python, prompts, args.max_tokens, ["0:0"])
    say("Draftwire, plain")
    plain_samples, _ = time_ours("none", prompts, args.max_tokens)
    say("Draftwire, speculative")
    samples, peak_mb = time_ours("", prompts, args.max_tokens)
    say("llama.cpp, speculative")
    llama_short, llama_long = time_llama(args.peer_python, prompts, args.max_tokens, ["5:0.4", "7:0.5"])

    plain, ours = speeds(plain_samples), speeds(samples)
    rows = {
        "llama.cpp, plain": llama_plain,
        "llama.cpp, 5 at 0.4": llama_short,
        "llama.cpp, 7 at 0.5": llama_long,
        "Draftwire, plain": plain,
        "Draftwire, speculative": ours,
    }
    print("| Tokens a second | Prefill | Decode |", " | ".join(prompt.category for prompt in prompts), "|")
    print("|---" * (3 + len(prompts)) + "|")
    for name, row in rows.items():
        print(f"| {name} |", " | ".join(f"{value:.1f}" for value in (row.prefill, row.decode, *row.by_prompt)), "|")
    best = max(llama_short, llama_long, key=lambda each: each.decode)
    print(f"\nPlain decoding: {plain.decode / llama_plain.decode:.2f} times llama.cpp's")
    print(f"Speculative decoding: {ours.decode / best.decode:.2f} times llama.cpp's best")
    print(f"Speculative decoding: {ours.decode / plain.decode:.2f} times our plain")
    print(f"Tokens a round: {Figures.of(samples).tokens_per_chunk:.2f}")
    print(f"Prefill, plain: {plain.prefill / llama_plain.prefill:.2f} times llama.cpp's")
    print(f"Prefill, with the drafter: {ours.prefill / best.prefill:.2f} times llama.cpp's with its drafter")
    same = [each.token_ids for each in samples] == [each.token_ids for each in plain_samples]
    print(f"Speculative output equals plain: {same}", flush=True)
    if not (check_with_transformers(prompts, samples, peak_mb) and same):
        raise SystemExit("the output is wrong")


if __name__ == "__main__":
    main()
