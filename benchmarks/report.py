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


def side_by_side(questions: SpecBench, peer_python: str, quick: bool) -> Sections:
    prompts = {"Tuning prompts": questions.take(TUNING)}
    if not quick:
        prompts["Held-out prompts"] = questions.take(HELD_OUT)
    results, peak_mb = compare.compare(list(prompts.values()), peer_python)

    def by_set(heading: str, figures: Callable[[compare.Comparison], Mapping[str, str]]) -> str:
        columns = [figures(result) for result in results]
        return table([heading, *prompts], ([name, *(column[name] for column in columns)] for name in columns[0]))

    sections = {
        "ratios": by_set("Draftwire's speed", compare.ratios),
        "tuning": compare.speed_table(results[0]),
        "round": by_set("A mean round", compare.round_times),
    }
    if quick:
        return sections
    compare.draw_chart(dict(zip(prompts, results, strict=True)), PAGE.with_suffix(".svg"))
    checks = accuracy.against_transformers(prompts["Tuning prompts"], results[0].samples[compare.OURS], peak_mb)
    return sections | {
        "held-out": compare.speed_table(results[1]),
        "checks": table(["Check", "Result"], checks.items()),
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
        "compare": lambda: side_by_side(questions, args.peer_python, args.quick),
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
