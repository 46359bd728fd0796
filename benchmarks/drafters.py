"""Drafters for one target, beside suffix drafting and plain decoding, on prompts that nothing was tuned on."""

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import table, take_turns
from benchmarks.programs import UNCACHED, Programs
from benchmarks.spec_bench import HELD_OUT, SpecBench
from draftwire.process.prompt_file import FilePrompt
from orchestrator.bench.figures import Figures
from orchestrator.bench.options import BenchOptions
from orchestrator.bench.timing import Sample, time_grpc

_TREES = {"the planner": (), "a chain of 3": ("--num-speculative-tokens=3",)}  # with the orchestrator's flags
_HEADINGS = ["Drafter", "Tokens a round", "Tokens a second", "Against plain", "Against suffix", "Same tokens"]
_PLAIN = "none"


def compare(target_model: str, drafters: Sequence[str], prompts: Sequence[FilePrompt], options: BenchOptions) -> str:
    with Programs() as programs:
        target = programs.target(UNCACHED, f"--model={target_model}")
        clients = {_PLAIN: programs.client(target)}
        # A drafter learns from what it serves, so each row has its own, which meets no prompt twice.
        for model, (tree, flags) in itertools.product(("suffix", *drafters), _TREES.items()):
            drafter = programs.drafter(UNCACHED, f"--target-model={target_model}", model=model)
            clients[f"{Path(model).name}, {tree}"] = programs.client(target, drafter.address, *flags)

        def answer(name: str, turn: int) -> Sample:
            return time_grpc(clients[name], options, prompts[turn], not options.raw)

        runs = take_turns(list(clients), len(prompts), answer)
    best_suffix = max(Figures.of(runs[f"suffix, {tree}"]).decode_tok_s for tree in _TREES)
    return table(_HEADINGS, [_row(name, samples, runs[_PLAIN], best_suffix) for name, samples in runs.items()])


def _row(name: str, samples: Sequence[Sample], plain: Sequence[Sample], suffix_speed: float) -> list[str]:
    figures = Figures.of(samples)
    same = [sample.token_ids for sample in samples] == [sample.token_ids for sample in plain]
    return [
        name,
        f"{figures.tokens_per_round:.2f}",
        f"{figures.decode_tok_s:.1f}",
        f"{figures.decode_tok_s / Figures.of(plain).decode_tok_s:.2f}",
        f"**{figures.decode_tok_s / suffix_speed:.2f}**",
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
