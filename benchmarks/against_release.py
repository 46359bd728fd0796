"""This checkout beside a release: the same bits, programs that work with each other's, and the same speed.

git worktree add ../released COMMIT && (cd ../released && python setup.py build_ext --inplace)
python -m benchmarks.against_release ../released
"""

import argparse
import statistics

from benchmarks.harness import say
from benchmarks.programs import UNCACHED, Programs
from draftwire.client import Chat, Client
from draftwire.process.options import DEFAULT_DRAFT
from orchestrator.bench.figures import Figures
from orchestrator.bench.options import BenchOptions
from orchestrator.bench.prompts import BUILT_IN, read_prompts
from orchestrator.bench.timing import time_grpc

PAIRS = 5


def compare_outputs(release: str) -> None:
    chat = Chat([{"role": "user", "content": "Why is the sky blue?"}])
    for quantization in ("none", "int8", "int4"):
        with Programs(release) as old, Programs() as new:
            targets = [each.target(f"--model={DEFAULT_DRAFT}", f"--quantization={quantization}") for each in (old, new)]
            # Each orchestrator has the other's drafter, and each target in turn.
            drafters = [each.drafter(model="suffix").address for each in (new, old)]
            clients = [
                each.client(target, drafter)
                for each, drafter in zip((old, new), drafters, strict=True)
                for target in targets
            ]
            replies = [client.complete(chat, seed=1, max_tokens=64, logprobs=5) for client in clients]
            same = all(
                (reply.token_ids, reply.logprobs) == (replies[0].token_ids, replies[0].logprobs) for reply in replies
            )
            identities = {client.info().model.identity for client in clients}
            print(f"{quantization}: tokens and log-probabilities equal: {same}; identities: {len(identities)}")


def compare_speed(release: str) -> None:
    def speeds(client: Client) -> tuple[float, float]:
        figures = Figures.of([time_grpc(client, BenchOptions(), prompt, True) for prompt in read_prompts(BUILT_IN, 3)])
        return figures.decode_tok_s, figures.prefill_tok_s

    with Programs(release) as old, Programs() as new:
        clients = [each.client(each.target(UNCACHED), each.drafter(UNCACHED).address) for each in (old, new)]
        for client in clients:
            speeds(client)  # the planners learn their costs
        ratios = []
        for pair in range(PAIRS):
            measured = {client: speeds(client) for client in clients[:: 1 if pair % 2 else -1]}
            before, after = (measured[client] for client in clients)
            say(
                f"decode {before[0]:.2f} and {after[0]:.2f}, prefill {before[1]:.1f} and {after[1]:.1f} tokens a second"
            )
            ratios.append([ours / theirs for ours, theirs in zip(after, before, strict=True)])
    for name, each in zip(("decode", "prefill"), zip(*ratios, strict=True), strict=True):
        print(f"{name}: {statistics.median(each):.3f} of the release's ({min(each):.3f} to {max(each):.3f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release")
    release = parser.parse_args().release
    compare_outputs(release)
    compare_speed(release)
