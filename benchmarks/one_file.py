"""Any GGUF as `draftwire up` serves it, with its default drafter and plain, beside the peers on the same file.

    python -m benchmarks.one_file MODEL.gguf --tokenizer REPO --prompts question.jsonl --peers llama-server ...

`compare.py` is the fuller comparison, and takes only SmolLM2, whose smallest model drafts for every engine.
"""

import argparse
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.compare import OURS, PLAIN, Engine, decode_speed, prefill_speed
from benchmarks.harness import running, table, take_turns
from benchmarks.peers.llama_server import identify
from benchmarks.spec_bench import TUNING, SpecBench
from draftwire.process.prompt_file import FilePrompt
from orchestrator.bench.options import BenchOptions
from orchestrator.bench.timing import time_grpc

CONTEXT = 2048


def report(args: argparse.Namespace) -> str:
    tokenizer, prompts = AutoTokenizer.from_pretrained(args.tokenizer), []
    for question in SpecBench(args.prompts).take(args.questions):
        text = tokenizer.apply_chat_template(question.fields["messages"], add_generation_prompt=True, tokenize=False)
        prompts.append(FilePrompt(question.category, text))
    with ExitStack() as stack:
        client, _ = stack.enter_context(running(target_model=str(args.model)))
        ours = partial(time_grpc, client, as_chat=False)
        engines: dict[str, Engine] = {OURS: ours, PLAIN: partial(ours, num_speculative_tokens=0)}
        for peer in identify(args.peers):
            for setup in peer.setups:
                if not (setup.draft_precision or setup.long):
                    server = stack.enter_context(
                        peer.serve(args.model.absolute(), setup.flags.split(), context=CONTEXT)
                    )
                    server.time(BenchOptions(max_tokens=4), FilePrompt("warm-up", "One, two,"))
                    engines[f"{peer.name}, {setup.name}"] = server.time
        options = BenchOptions(max_tokens=args.max_tokens)
        samples = take_turns(list(engines), len(prompts), lambda name, turn: engines[name](options, prompts[turn]))
    rows = []
    for name, own in samples.items():
        speeds = [prefill_speed([own]), decode_speed([own]), *(decode_speed([[sample]]) for sample in own)]
        rows.append([name, *(f"{speed:.1f}" for speed in speeds)])
    same = sum(a.token_ids == b.token_ids for a, b in zip(samples[OURS], samples[PLAIN], strict=True))
    headings = ["Tokens a second", "Prefill", "Decode", *(prompt.category for prompt in prompts)]
    return f"{table(headings, rows)}\n\n{same} of {len(prompts)} answers have the same tokens with drafting as without."


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--tokenizer", required=True, help="the repository that has the model's chat template")
    parser.add_argument("--prompts", type=Path, required=True, help="Spec-Bench's question.jsonl")
    parser.add_argument("--questions", type=int, nargs="+", default=TUNING)
    parser.add_argument("--peers", type=Path, nargs="*", default=[], help="llama-server programs")
    parser.add_argument("--max-tokens", type=int, default=64)
    print(report(parser.parse_args()))
