"""Drafters for one target, beside suffix drafting and plain decoding, on prompts that nothing was tuned on."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.harness import say, table
from benchmarks.programs import UNCACHED, Programs
from benchmarks.spec_bench import HELD_OUT, SpecBench
from draftwire.client import Client
from orchestrator.bench.figures import Figures
from orchestrator.bench.options import BenchOptions
from orchestrator.bench.prompts import BenchPrompt
from orchestrator.bench.timing import Sample, time_grpc

_CHAIN = 3
_HEADINGS = [
    "Drafter",
    f"Tokens a round: a chain of {_CHAIN}",
    "The planner",
    "Tokens a second",
    "Against plain",
    "Against suffix",
    "Same tokens",
]

Runs = dict[str, list[Sample]]


def take_turns(
    clients: Mapping[str, Client], prompts: Sequence[BenchPrompt], options: BenchOptions, **fields: int
) -> Runs:
    """The order is reversed for each prompt, so that a steady drift favours none."""
    runs: Runs = {name: [] for name in clients}
    for index, prompt in enumerate(prompts):
        say(f"Prompt {index + 1} of {len(prompts)}")
        for name in list(clients)[:: -1 if index % 2 else 1]:
            runs[name].append(time_grpc(clients[name], options, prompt, not options.raw, **fields))
    return runs


def compare(target_model: str, drafters: Sequence[str], prompts: Sequence[BenchPrompt], options: BenchOptions) -> str:
    with Programs() as programs:
        target = programs.target(UNCACHED, f"--model={target_model}")
        clients = {}
        for model in ("suffix", *drafters):
            drafter = programs.drafter(UNCACHED, f"--target-model={target_model}", model=model)
            clients[Path(model).name] = programs.client(target, drafter.address)
        planned = take_turns({"none": programs.client(target), **clients}, prompts, options)
        chains = take_turns(clients, prompts, options, num_speculative_tokens=_CHAIN)
    chains["none"] = planned["none"]
    return table(_HEADINGS, [_row(name, planned, chains[name]) for name in planned])


def _row(name: str, planned: Runs, chain: Sequence[Sample]) -> list[str]:
    figures, plain, suffix = (Figures.of(planned[each]) for each in (name, "none", "suffix"))
    expected = [sample.token_ids for sample in planned["none"]]
    same = all([sample.token_ids for sample in run] == expected for run in (planned[name], chain))
    return [
        name,
        f"{Figures.of(chain).tokens_per_round:.2f}",
        f"{figures.tokens_per_round:.2f}",
        f"{figures.decode_tok_s:.1f}",
        f"{figures.decode_tok_s / plain.decode_tok_s:.2f}",
        f"**{figures.decode_tok_s / suffix.decode_tok_s:.2f}**",
        "yes" if same else "**no**",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("drafters", nargs="+", help="draft models or heads")
    parser.add_argument("--target-model", required=True)
    parser.add_argument("--prompts", type=Path, required=True, help="Spec-Bench's question.jsonl")
    parser.add_argument("--num-prompts", type=int, default=len(HELD_OUT))
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--raw", action="store_true", help="send text to continue, for a model with no chat template")
    args = parser.parse_args()
    options = BenchOptions(max_tokens=args.max_tokens, temperature=args.temperature, seed=0, raw=args.raw)
    prompts = SpecBench(args.prompts).take(HELD_OUT[: args.num_prompts])
    print(compare(args.target_model, args.drafters, prompts, options))


if __name__ == "__main__":
    main()
