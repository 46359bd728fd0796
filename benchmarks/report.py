"""Runs the benchmarks, and writes their results and the chart into docs/performance.md."""

import argparse
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from benchmarks import accuracy, adversity, compare, limits, serving
from benchmarks.harness import say, table
from benchmarks.spec_bench import HELD_OUT, SHORT, SUMMARIZATION, TUNING, SpecBench

PAGE = Path(__file__).parents[1] / "docs/performance.md"

Sections = Mapping[str, str]


def side_by_side(questions: SpecBench, peer_python: str) -> Sections:
    tuning = questions.take(TUNING)
    results, peak_mb = compare.compare([tuning, questions.take(HELD_OUT)], peer_python)
    names = "Tuning prompts", "Held-out prompts"
    compare.draw_chart(dict(zip(names, results, strict=True)), PAGE.with_suffix(".svg"))

    def both(heading: str, figures: Callable[[compare.Comparison], Mapping[str, str]]) -> str:
        first, second = map(figures, results)
        return table([heading, *names], ([name, first[name], second[name]] for name in first))

    checks = accuracy.against_transformers(tuning, results[0].samples[compare.OURS], peak_mb)
    return {
        "ratios": both("Draftwire's speed", compare.ratios),
        "tuning": compare.speed_table(results[0]),
        "held-out": compare.speed_table(results[1]),
        "checks": table(["Check", "Result"], checks.items()),
        "round": both("A mean round", compare.round_times),
    }


def tuning_alone(questions: SpecBench, peer_python: str) -> Sections:
    (result,), _ = compare.compare([questions.take(TUNING)], peer_python)
    return {
        "ratios": table(["Draftwire's speed", "Tuning prompts"], compare.ratios(result).items()),
        "tuning": compare.speed_table(result),
        "round": table(["A mean round", "Tuning prompts"], compare.round_times(result).items()),
    }


def write(sections: Sections) -> None:
    """Each result stands between two comments that name it."""
    page = PAGE.read_text()
    for name, text in sections.items():
        start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
        if not (old := re.search(f"{start}.*{end}", page, re.DOTALL)):
            raise SystemExit(f"{PAGE} has lost its {start}")
        page = page.replace(old[0], f"{start}\n\n{text}\n\n{end}")
    PAGE.write_text(page)


def main() -> None:
    benchmarks: dict[str, Callable[[], Sections]] = {
        "compare": lambda: (tuning_alone if args.quick else side_by_side)(questions, args.peer_python),
        "perplexity": lambda: {"perplexity": accuracy.report(questions.take(SUMMARIZATION))},
        "floors": lambda: {"floors": adversity.floors(tuning, questions.take(SHORT), tuning[2])},
        "ahead": lambda: {"ahead": adversity.drafting_ahead(tuning)},
        "limits": lambda: {"limits": limits.report()},
        "serving": lambda: {"serving": serving.report()},
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, required=True, help="Spec-Bench's question.jsonl")
    parser.add_argument("--peer-python", default=".venv-peer/bin/python", help="one that has llama-cpp-python and gguf")
    parser.add_argument("--only", nargs="+", choices=benchmarks, default=list(benchmarks))
    parser.add_argument("--quick", action="store_true", help="skip the held-out prompts, and leave the page as it is")
    args = parser.parse_args()
    if not args.prompts.is_file():
        parser.error(f"{args.prompts} is not a file")
    if "compare" in args.only and not shutil.which(args.peer_python):
        parser.error(f"there is no {args.peer_python}; `make benchmark` installs it")
    questions = SpecBench(args.prompts)
    tuning = questions.take(TUNING)
    for name in args.only:
        say(f"Benchmark: {name}")
        sections = benchmarks[name]()
        print(*sections.values(), sep="\n\n", end="\n\n", flush=True)
        if not args.quick:
            write(sections)


if __name__ == "__main__":
    main()
