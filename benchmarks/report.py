"""Runs the benchmarks, and writes their results and the chart into docs/performance.md."""

import argparse
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from benchmarks import accuracy, adversity, compare, compare_tables, limits, serving
from benchmarks.harness import running, say
from benchmarks.simulated import report as simulated
from benchmarks.spec_bench import SHORT, SUMMARIZATION, TUNING, SpecBench
from draftwire.engine.backends.cpu.kernels import _native
from orchestrator.bench.timing import time_grpc

PAGE = Path(__file__).parents[1] / "docs/performance.md"

Sections = Mapping[str, str]


def side_by_side(questions: SpecBench, environments: Path, matches: Sequence[str], quick: bool) -> Sections:
    """Each match's result is saved, so that the tables also hold those of earlier runs."""
    chosen = [match for match in compare.MATCHES if str(match) in matches]
    if quick:
        return compare_tables.sections({match: compare.run(match, questions, environments, True) for match in chosen})
    for match in chosen:
        say(f"Match: {match}")
        compare.run(match, questions, environments).save(match)
    results = compare.Result.saved()
    if compare.HEADLINE in results:
        compare_tables.draw_chart(results[compare.HEADLINE], PAGE.with_suffix(".svg"))
    return compare_tables.sections(results)


def checks(questions: SpecBench) -> Sections:
    prompts = questions.take(TUNING)
    with running() as (client, _):
        samples = [time_grpc(client, compare.GREEDY, prompt) for prompt in prompts]
    return {"checks": accuracy.against_transformers(prompts, samples)}


def write(sections: Sections) -> None:
    """A result that the page shows stands between two comments that name it."""
    page = PAGE.read_text()
    for name, text in sections.items():
        start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
        if old := re.search(f"{start}.*{end}", page, re.DOTALL):
            page = page.replace(old[0], f"{start}\n\n{text}\n\n{end}")
    PAGE.write_text(page)


def main() -> None:
    benchmarks: dict[str, Callable[[], Sections]] = {
        "compare": lambda: side_by_side(questions, args.peers, args.matches, args.quick),
        "checks": lambda: checks(questions),
        "perplexity": lambda: {"perplexity": accuracy.perplexities(questions.take(SUMMARIZATION), args.peers)},
        "floors": lambda: {"floors": adversity.floors(tuning, questions.take(SHORT), tuning[2])},
        "ahead": lambda: {"ahead": adversity.drafting_ahead(tuning)},
        "simulated-rounds": lambda: {"simulated-rounds": simulated.rounds()},
        "simulated-planner": lambda: {"simulated-planner": simulated.planner()},
        "limits": lambda: {"limits": limits.report(args.peers)},
        "serving": lambda: {"serving": serving.report()},
    }
    runnable = [str(match) for match in compare.MATCHES if match.kernels in _native.instruction_sets()]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, required=True, help="Spec-Bench's question.jsonl")
    parser.add_argument("--peers", type=Path, default=PAGE.parents[1] / ".venv-peers", help="their environments")
    parser.add_argument("--matches", nargs="*", choices=list(map(str, compare.MATCHES)), default=runnable)
    parser.add_argument("--only", nargs="+", choices=benchmarks, default=list(benchmarks))
    parser.add_argument(
        "--quick", action="store_true", help="compare on the tuning prompts, and leave the page as it is"
    )
    args = parser.parse_args()
    if not args.prompts.is_file():
        parser.error(f"{args.prompts} is not a file")
    if {"compare", "perplexity", "limits"} & set(args.only) and not args.peers.is_dir():
        parser.error(f"there is no {args.peers}; `make benchmark` installs it")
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
