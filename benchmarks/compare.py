"""Draftwire beside llama.cpp and transformers. All stay loaded and take each prompt in turn, since machines drift."""

import json
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks.harness import memory_mb, say, table
from benchmarks.programs import UNCACHED, Programs
from draftwire.process.options import DEFAULT_DRAFT, DEFAULT_TARGET
from orchestrator.bench.figures import Figures
from orchestrator.bench.options import BenchOptions
from orchestrator.bench.prompts import BenchPrompt
from orchestrator.bench.timing import Sample, time_grpc

GREEDY, WARM = BenchOptions(), BenchOptions(temperature=0.7)
LLAMA_SETUPS = ("5:0.4", "7:0.5")
TASKS = {
    "coding": "Coding",
    "translation": "Translation",
    "summarization": "Summary",
    "qa": "QA",
    "math_reasoning": "Maths",
    "rag": "RAG",
}

OURS, PLAIN, INT8 = "Draftwire", "Draftwire, plain", "Draftwire, int8"
OURS_WARM, PLAIN_WARM, PLAIN_INT8 = "Draftwire at 0.7", "Draftwire, plain at 0.7", "Draftwire, int8, plain"
LLAMA_PLAIN, ASSISTED = "llama.cpp F16, plain", "transformers, assisted"

Timer = Callable[[BenchPrompt], Sample]


@dataclass(frozen=True)
class Comparison:
    samples: Mapping[str, Sequence[Sample]]  # by engine
    rounds: Sequence[Mapping[str, Any]]  # the trace of `OURS`, less its prefills

    def decode(self, engine: str, task: str | None = None) -> float:
        return Figures.of([each for each in self.samples[engine] if task in (None, each.category)]).decode_tok_s

    def prefill(self, engine: str) -> float:
        return Figures.of(self.samples[engine]).prefill_tok_s

    def best_llama(self, precision: str) -> str:
        return max((_llama_name(precision, setup) for setup in LLAMA_SETUPS), key=self.decode)

    def same_tokens(self, first: str, second: str) -> bool:
        return [each.token_ids for each in self.samples[first]] == [each.token_ids for each in self.samples[second]]


def _llama_name(precision: str, setup: str) -> str:
    return f"llama.cpp {precision}, {setup.replace(':', ' at ')}"


def _peer(programs: Programs, python: str, kind: str, precision: str) -> Callable[[str, BenchPrompt], Sample]:
    command = [python, str(Path(__file__).with_name("peer.py")), kind, DEFAULT_TARGET, DEFAULT_DRAFT, precision]
    child = programs.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))

    def timed(setup: str, prompt: BenchPrompt, max_tokens: int = GREEDY.max_tokens) -> Sample:
        assert child.stdout
        request = {"text": prompt.text, "max_tokens": max_tokens, "setup": setup}
        print(json.dumps(request), file=child.stdin, flush=True)
        if not (reply := child.stdout.readline()):
            raise SystemExit(f"{kind} failed under {python}")
        length, prefill, decode, ids = json.loads(reply)
        return Sample(prompt.category, 0.0, prefill, prefill + decode, len(ids), length, 0, len(ids), 1, ids)

    timed(LLAMA_SETUPS[0], BenchPrompt("warm-up", "Name ten rivers."), 12)
    return timed


def compare(prompt_sets: Sequence[Sequence[BenchPrompt]], peer_python: str) -> tuple[list[Comparison], float]:
    """A comparison for each set, and the target's peak memory in MB."""
    with tempfile.NamedTemporaryFile("r") as trace, Programs() as programs:
        drafter = programs.drafter(UNCACHED).address
        target, small = programs.target(UNCACHED), programs.target(UNCACHED, "--quantization=int8")
        plain, ours = programs.client(target), programs.client(target, drafter, f"--trace={trace.name}")
        f16, q8 = (_peer(programs, peer_python, "llama.cpp", precision) for precision in ("f16", "q8_0"))
        short, long = LLAMA_SETUPS
        # Those that are compared most closely run next to each other.
        engines: dict[str, Timer] = {
            LLAMA_PLAIN: partial(f16, "0:0"),
            PLAIN: partial(time_grpc, plain, GREEDY),
            OURS: partial(time_grpc, ours, GREEDY),
            _llama_name("F16", long): partial(f16, long),
            _llama_name("F16", short): partial(f16, short),
            ASSISTED: partial(_peer(programs, peer_python, "transformers", "bfloat16"), ""),
            PLAIN_WARM: partial(time_grpc, plain, WARM),
            OURS_WARM: partial(time_grpc, programs.client(target, drafter), WARM),
            _llama_name("Q8_0", short): partial(q8, short),
            INT8: partial(time_grpc, programs.client(small, drafter), GREEDY),
            _llama_name("Q8_0", long): partial(q8, long),
            PLAIN_INT8: partial(time_grpc, programs.client(small), GREEDY),
        }
        comparisons = []
        for prompts in prompt_sets:
            trace.read()
            samples: dict[str, list[Sample]] = {name: [] for name in engines}
            for prompt in prompts:
                for name, timer in engines.items():
                    samples[name].append(sample := timer(prompt))
                    say(f"{prompt.category}: {name}: {Figures.of([sample]).decode_tok_s:.1f} tokens a second")
            lines = [json.loads(line) for line in trace]
            rounds = [line for last, line in pairwise(lines) if line["request"] == last["request"]]
            comparisons.append(Comparison(samples, rounds))
        return comparisons, memory_mb(target.pid, "VmHWM")


def speed_table(result: Comparison) -> str:
    def row(engine: str) -> list[str]:
        speeds = result.prefill(engine), result.decode(engine), *(result.decode(engine, task) for task in TASKS)
        return [engine, *(f"{speed:.1f}" for speed in speeds)]

    order = sorted(result.samples, key=lambda name: (not name.startswith(OURS), "int8" in name, name))
    return table(["Tokens a second", "Prefill", "Decode", *TASKS.values()], map(row, order))


def ratios(result: Comparison) -> dict[str, str]:
    decode, prefill, f16, q8 = result.decode, result.prefill, result.best_llama("F16"), result.best_llama("Q8_0")
    by_task = [
        decode(OURS, task) / max(decode(_llama_name("F16", setup), task) for setup in LLAMA_SETUPS) for task in TASKS
    ]
    figures = {
        "Against llama.cpp's best with F16": decode(OURS) / decode(f16),
        "The same in our worst task": min(by_task),
        "Against transformers' assisted generation": decode(OURS) / decode(ASSISTED),
        "Against our own plain decoding": decode(OURS) / decode(PLAIN),
        "The same at temperature 0.7": decode(OURS_WARM) / decode(PLAIN_WARM),
        "int8 target, against llama.cpp's best with Q8_0": decode(INT8) / decode(q8),
        "Plain decoding, against llama.cpp's": decode(PLAIN) / decode(LLAMA_PLAIN),
        "Prefill, against llama.cpp's": prefill(PLAIN) / prefill(LLAMA_PLAIN),
        "The same when both also run their drafters": prefill(OURS) / prefill(f16),
    }
    pairs = (OURS, PLAIN), (OURS_WARM, PLAIN_WARM), (INT8, PLAIN_INT8)
    same = all(result.same_tokens(*pair) for pair in pairs)
    return {name: f"{value:.2f}" for name, value in figures.items()} | {
        "Tokens equal plain decoding's: greedy, at 0.7 and in int8": "yes" if same else "**no**"
    }


def round_times(result: Comparison) -> dict[str, str]:
    """The orchestrator's part is all the time at the client that neither service accounts for."""
    samples, count = result.samples[OURS], len(result.rounds)
    whole = 1e3 * sum(each.last_at - each.first_at for each in samples) / count
    draft, target = (sum(line[key] for line in result.rounds) / count for key in ("drafter_ms", "target_ms"))
    return {
        "Tokens": f"{Figures.of(samples).tokens_per_chunk:.2f}",
        "Nodes verified": f"{sum(len(line['tokens']) for line in result.rounds) / count:.1f}",
        "Milliseconds in the target": f"{target:.1f}",
        "Milliseconds in the drafter": f"{draft:.1f}",
        "Milliseconds in the orchestrator and in RPCs": f"{whole - draft - target:.1f}",
    }


def draw_chart(results: Mapping[str, Comparison], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3 * len(results)), layout="constrained")
    for axes, (title, result) in zip(figure.subplots(len(results), sharey=True), results.items(), strict=True):
        bars = {
            ASSISTED: (ASSISTED, "#c9c9c9"),
            "llama.cpp, best speculative": (result.best_llama("F16"), "#7d7d7d"),
            PLAIN: (PLAIN, "#9ec5e8"),
            OURS: (OURS, "#1764ab"),
        }
        for index, (label, (engine, colour)) in enumerate(bars.items()):
            places = [task + (index - 1.5) * 0.21 for task in range(len(TASKS) + 1)]
            speeds = [result.decode(engine, task) for task in (*TASKS, None)]
            axes.bar_label(axes.bar(places, speeds, 0.2, label=label, color=colour), fmt="%.0f", fontsize=8)
        axes.set_xticks(range(len(TASKS) + 1), [*TASKS.values(), "All"])
        axes.set(title=title, ylabel="decode tokens a second")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "draftwire"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
