"""Runs the benchmarks, and writes their results into docs/performance.md."""

import argparse
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path

from benchmarks import accuracy, adversity, compare, compare_tables, limits, serving
from benchmarks.harness import running, say
from benchmarks.peers import openvino_peer
from benchmarks.peers.gguf_files import GgufFiles
from benchmarks.peers.llama_server import find_tool, identify
from benchmarks.simulated import report as simulated
from benchmarks.spec_bench import ARTICLES, SHORT, TUNING, SpecBench
from draftwire.engine.backends.cpu.kernels import _native
from draftwire.process.options import DEFAULT_TARGET
from orchestrator.bench.options import BenchOptions
from orchestrator.bench.timing import time_grpc

PAGE = Path(__file__).parents[1] / "docs/performance.md"
SAVED = Path(__file__).parents[1] / ".benchmarks"

Sections = Mapping[str, str]


def side_by_side(comparison: compare.Comparison, parts: Sequence[str], name: str) -> Sections:
    """Each part's result is saved as it ends, so that the tables also hold those of earlier runs."""
    path = SAVED / f"{name}{'-tuning' * comparison.tuning}.json"
    result = compare.Result.load(path) if path.is_file() else compare.Result()
    for part in comparison.run(parts, result):
        say(f"Measured: {part}")
        result.save(path)
    return {name: compare_tables.against_the_best(result), f"{name}-setups": compare_tables.by_setup(result)}


def checks(questions: SpecBench) -> Sections:
    prompts = questions.take(TUNING)
    with running() as (client, _):
        samples = [time_grpc(client, BenchOptions(), prompt) for prompt in prompts]
    return {"checks": accuracy.against_transformers(prompts, samples)}


def write(sections: Sections) -> None:
    """A result that the page shows stands between two comments that name it."""
    page = PAGE.read_text()
    for name, text in sections.items():
        start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
        if old := re.search(f"{start}.*{end}", page, re.DOTALL):
            page = page.replace(old[0], f"{start}\n\n{text}\n\n{end}")
    PAGE.write_text(page)


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def _arguments(benchmarks: Iterable[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add, kernels = parser.add_argument, _native.instruction_sets()
    add("--prompts", type=Path, required=True, help="Spec-Bench's question.jsonl")
    add("--only", nargs="+", choices=benchmarks, default=[name for name in benchmarks if name != "openvino"])
    add("--quick", action="store_true", help="compare on the tuning prompts, and leave the page as it is")
    add = parser.add_argument_group("beside other engines").add_argument
    add("--peers", type=Path, nargs="*", default=[], help="llama-server programs, built for --kernels")
    add("--kernels", choices=kernels, default=kernels[0], help="our instruction set")
    add("--target", default=DEFAULT_TARGET, help="a SmolLM2 model")
    add("--precision", type=str.lower, default="q4_k_m", help="of the target's GGUF file")
    add("--gguf", type=Path, default=SAVED / "gguf", help="the folder of GGUF files, which are made if missing")
    add("--parts", nargs="*", choices=compare.PARTS, default=compare.PARTS, help="the rest are taken as last saved")
    for size in fields(compare.Sizes):
        add(
            f"--{size.name.replace('_', '-')}",
            type=_positive,
            default=size.default,
            metavar="N",
            help=size.metadata["help"],
        )
    add("--perplexity-chunks", type=_positive, default=4, metavar="N", help="of 512 tokens each")
    args = parser.parse_args()
    if not args.prompts.is_file():
        parser.error(f"{args.prompts} is not a file")
    return args


def main() -> None:
    def compared() -> Sections:
        sizes = compare.Sizes(**{size.name: getattr(args, size.name) for size in fields(compare.Sizes)})
        choices = {"target": args.target, "precision": args.precision, "kernels": args.kernels, "tuning": args.quick}
        comparison = compare.Comparison(questions, peers, files, sizes=sizes, **choices)
        return side_by_side(comparison, args.parts, name=f"{model_name}-{args.kernels}")

    def perplexity() -> Sections:
        text, model = questions.articles(ARTICLES), files.get(args.target, args.precision)
        chunks = accuracy.chunks_of(text, args.target, args.perplexity_chunks)
        return {f"{model_name}-perplexity": accuracy.perplexities(text, chunks, model, args.kernels, peers)}

    benchmarks: dict[str, Callable[[], Sections]] = {
        "compare": compared,
        "perplexity": perplexity,
        "openvino": lambda: {"openvino": openvino_peer.report(questions, files, args.num_prompts)},
        "checks": lambda: checks(questions),
        "floors": lambda: {"floors": adversity.floors(tuning, questions.take(SHORT), tuning[2])},
        "ahead": lambda: {"ahead": adversity.drafting_ahead(tuning)},
        "simulated-rounds": lambda: {"simulated-rounds": simulated.rounds()},
        "simulated-planner": lambda: {"simulated-planner": simulated.planner()},
        "limits": lambda: {"limits": limits.report(files)},
        "serving": lambda: {"serving": serving.report()},
    }
    args = _arguments(benchmarks)
    peers = identify(args.peers)
    files = GgufFiles(args.gguf, find_tool("llama-quantize", peers))
    model_name = f"{Path(args.target).name}-{args.precision}"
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
