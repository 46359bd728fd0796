"""How the server behaves in use: many streams, a chat's second turn, copied text, and long runs."""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil

from benchmarks.harness import memory_mb, running
from draftwire.client import Chat, Client
from draftwire.options import DeviceOptions
from orchestrator.bench.command import run_level
from orchestrator.bench.figures import Figures
from orchestrator.bench.prompts import BUILT_IN, BenchPrompt, read_prompts
from orchestrator.bench.timing import time_grpc
from orchestrator.cli.options import BenchOptions, StackOptions

PROGRAM = Path(__file__).with_name("inventory.txt").read_text()
TINY = str(Path(__file__).parents[1] / "tests/fixtures/target")


def streams() -> None:
    """Total decode speed of 8 streams against one, with short prompts and 128 tokens each."""
    short = [prompt for prompt in read_prompts(BUILT_IN) if len(prompt.text) < 200]
    prompts = [short[index % len(short)] for index in range(8)]
    options = BenchOptions(max_tokens=128, ignore_eos=True)
    with running() as (client, _):
        alone = run_level(partial(time_grpc, client), options, short, 1)
        together = run_level(partial(time_grpc, client), options, prompts, 8)
    one = Figures.of([alone[index % len(short)] for index in range(8)]).decode_tok_s
    summed = sum(Figures.of([each]).decode_tok_s for each in together)
    seconds = max(each.last_at for each in together) - min(each.first_at for each in together)
    overall = sum(each.tokens - each.first_tokens for each in together) / seconds
    same = all(each.token_ids == alone[index % len(short)].token_ids for index, each in enumerate(together))
    print(f"One stream decodes {one:.1f} tokens a second. The same tokens among 8: {same}")
    print(f"The 8 streams' decode speeds add up to {summed:.1f}: {summed / one:.2f} times")
    print(
        f"From the first token of any to the last of all, 7 prefills included: {overall:.1f}, {overall / one:.2f} times"
    )


def _first_token(client: Client, messages: list[dict[str, str]]) -> tuple[float, str]:
    started = time.perf_counter()
    usage = client.complete(Chat(messages), max_tokens=1, temperature=0).finish.usage
    return time.perf_counter() - started, f"{usage.prompt_tokens} tokens, {usage.cached_tokens} cached"


def second_turn() -> None:
    """Time to the first token of a 40-token turn on an 800-token chat, warm and cold."""
    question = (
        "Thank you. Now please tell me, in one plain sentence, which of the functions in that program "
        "you would expect to be the slowest, and why."
    )
    with running(StackOptions()) as (client, _):
        messages = [
            {"role": "user", "content": f"Which of these three differs?\n\n{PROGRAM}\n{PROGRAM}\n{PROGRAM[:650]}"}
        ]
        answer = client.complete(Chat(messages), max_tokens=32, temperature=0).text
        messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": question}]
        warm, warm_usage = _first_token(client, messages)
        cold, cold_usage = _first_token(client, [{"role": "system", "content": "Answer plainly."}, *messages])
    print(f"Warm {warm:.2f} s ({warm_usage}), cold {cold:.2f} s ({cold_usage}): {cold / warm:.1f} times sooner")


def copying() -> None:
    """The suffix drafter against plain, repeating a 40-line program with one name changed."""
    request = f"Repeat this program exactly, but rename the variable `shelf` to `stock`.\n\n```python\n{PROGRAM}```"
    results = {}
    for drafter in ("none", "suffix"):
        with running(draft_model=drafter) as (client, _):
            results[drafter] = time_grpc(client, BenchOptions(max_tokens=400), BenchPrompt("copy", request))
    plain, suffix = (Figures.of([sample]) for sample in results.values())
    print(
        f"Plain {plain.decode_tok_s:.1f} tokens a second, suffix {suffix.decode_tok_s:.1f}: "
        f"{suffix.decode_tok_s / plain.decode_tok_s:.2f} times, at {suffix.tokens_per_chunk:.1f} tokens a round over "
        f"{suffix.tokens} tokens. The same tokens: {results['none'].token_ids == results['suffix'].token_ids}"
    )


def long_runs() -> None:
    """On the tiny fixture: memory over 5,000 requests, and the orchestrator's time per token by output length."""
    small = DeviceOptions(kv_cache_memory_bytes=8 << 20, threads=1)  # so that the prefix cache fills early
    options = replace(StackOptions(target_model=TINY, draft_model=TINY), target=small, draft=small)
    with running(options) as (client, stack), ThreadPoolExecutor(8) as pool:
        for thousand in range(5):
            numbers = range(1000 * thousand, 1000 * (thousand + 1))
            list(pool.map(lambda n: client.complete(f"Request {n}, with some more words", max_tokens=8), numbers))
            sizes = ", ".join(f"{role} {memory_mb(stack, role):.1f}" for role in stack.children)
            print(f"MB after {numbers.stop} requests: {sizes}", flush=True)

    with running(options, draft_model="none") as (client, stack):
        orchestrator = psutil.Process(stack.children["orchestrator"].pid)

        def microseconds_per_token(length: int) -> float:
            before = sum(orchestrator.cpu_times()[:2])
            for seed in range(2000 // length):
                client.complete("Hi", max_tokens=length, seed=seed, ignore_eos=True, stop="never said")
            return 1e6 * (sum(orchestrator.cpu_times()[:2]) - before) / 2000

        pairs = [(microseconds_per_token(200), microseconds_per_token(2000)) for _ in range(5)]
    short, long = map(statistics.median, zip(*pairs, strict=True))
    ratio = statistics.median(long / short for short, long in pairs)
    print(f"Orchestrator CPU per token: {short:.0f} us at 200 tokens, {long:.0f} us at 2,000; median ratio {ratio:.2f}")


def main() -> None:
    benchmarks = {each.__name__: each for each in (streams, second_turn, copying, long_runs)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=benchmarks, default=list(benchmarks))
    for name in parser.parse_args().only:
        print(f"\n{benchmarks[name].__doc__}", flush=True)
        benchmarks[name]()


if __name__ == "__main__":
    main()
