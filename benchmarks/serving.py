"""How the server behaves in use: many streams, a chat's second turn, copied text, and long runs."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil

from benchmarks.harness import memory_mb, running, table
from draftwire.client import Chat, Client
from draftwire.process.options import DeviceOptions
from draftwire.process.prompt_file import FilePrompt, read_prompts
from orchestrator.bench.figures import Figures
from orchestrator.bench.options import BUILT_IN, BenchOptions
from orchestrator.bench.timing import time_grpc
from orchestrator.cli.bench import run_level
from orchestrator.cli.options import StackOptions
from orchestrator.options import RoundOptions

PROGRAM = Path(__file__).with_name("inventory.txt").read_text()
TINY = str(Path(__file__).parents[1] / "tests/fixtures/target")

Results = dict[str, str]


def streams() -> Results:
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
    if not same:
        raise SystemExit("a stream's tokens changed among others")
    return {
        "8 streams, short prompts, 128 tokens each": (
            f"Their decode speeds add up to {summed:.1f} tokens a second, against {one:.1f} for one stream: "
            f"{summed / one:.2f} times. From the first token of any to the last of all, which includes seven "
            f"prefills, {overall / one:.2f} times."
        )
    }


def _first_token(client: Client, messages: list[dict[str, str]]) -> tuple[float, int]:
    started = time.perf_counter()
    usage = client.complete(Chat(messages), max_tokens=1, temperature=0).finish.usage
    return time.perf_counter() - started, usage.prompt_tokens


def second_turn() -> Results:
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
        warm, length = _first_token(client, messages)
        cold, _ = _first_token(client, [{"role": "system", "content": "Answer plainly."}, *messages])
    result = f"First token in {warm:.2f} s, against {cold:.1f} s cold: {cold / warm:.1f} times sooner"
    return {f"A short second turn, which brings a chat to {length} tokens": result}


def copying() -> Results:
    """The suffix drafter and the default one against plain, repeating a 40-line program with one name changed."""
    request = f"Repeat this program exactly, but rename the variable `shelf` to `stock`.\n\n```python\n{PROGRAM}```"
    results = {}
    for drafter in ("none", "suffix", ""):
        with running(draft_model=drafter) as (client, _):
            results[drafter] = time_grpc(client, BenchOptions(max_tokens=400), FilePrompt("copy", request))
    if any(sample.token_ids != results["none"].token_ids for sample in results.values()):
        raise SystemExit("a drafter changed the tokens")
    plain, suffix, model = (Figures.of([sample]).decode_tok_s for sample in results.values())
    return {
        "Repeating a 40-line program, with a name changed in six places": (
            f"{suffix / plain:.2f} times plain decoding with the suffix drafter, and {model / plain:.2f} times with "
            "the default one"
        )
    }


def _tiny(device: DeviceOptions) -> StackOptions:
    return StackOptions(target_model=TINY, draft_model=TINY, target=device, draft=device)


def memory() -> Results:
    """Each program's memory over 5,000 requests."""
    options = _tiny(DeviceOptions(kv_cache_memory_bytes=1 << 20, threads=1))  # so that the prefix cache fills early
    drafting = RoundOptions(num_speculative_tokens=3)  # the planner would leave the drafter idle under this load
    with running(replace(options, rounds=drafting)) as (client, stack), ThreadPoolExecutor(8) as pool:
        sizes: dict[str, list[str]] = {role: [] for role in stack.children}
        for numbers in (range(1000), range(1000, 3000), range(3000, 5000)):
            list(pool.map(lambda n: client.complete(f"Request {n}, with some more words", max_tokens=8), numbers))
            for role, child in stack.children.items():
                sizes[role].append(f"{memory_mb(child.pid):.1f}")
    return {
        "MB after 1,000, 3,000 and 5,000 requests, on the tiny test model": "; ".join(
            f"{role} {', '.join(each)}" for role, each in sizes.items()
        )
    }


def long_outputs() -> Results:
    """The orchestrator's time per token, by the length of the output."""
    with running(_tiny(DeviceOptions(threads=1)), draft_model="none") as (client, stack):
        orchestrator = psutil.Process(stack.children["orchestrator"].pid)

        def microseconds_per_token(length: int) -> float:
            before = sum(orchestrator.cpu_times()[:2])
            for seed in range(2000 // length):
                answer = client.complete("Hi", max_tokens=length, seed=seed, ignore_eos=True, stop="never said")
                if len(answer.token_ids) != length:
                    raise SystemExit(f"an output of {length} tokens ended after {len(answer.token_ids)}")
            return 1e6 * (sum(orchestrator.cpu_times()[:2]) - before) / 2000

        pairs = [(microseconds_per_token(200), microseconds_per_token(2000)) for _ in range(5)]
    short, long = map(statistics.median, zip(*pairs, strict=True))
    ratio = statistics.median(long / short for short, long in pairs)
    return {
        "The orchestrator's CPU time for each token, on that model with no drafter": (
            f"{short:.0f} µs in outputs of 200 tokens, and {long:.0f} µs in outputs of 2,000: {ratio:.2f} times"
        ),
    }


def report() -> str:
    return table(["Case", "Result"], (streams() | second_turn() | copying() | memory() | long_outputs()).items())
