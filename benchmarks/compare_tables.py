"""The tables and the chart of the comparisons."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks.compare import HEADLINE, OURS, OURS_WARM, PEER_PLAIN, PLAIN, Match, Result
from benchmarks.harness import table
from orchestrator.bench.figures import Figures
from orchestrator.bench.timing import Sample

Results = Mapping[Match, Result]

_KERNELS = {"avx512": "AVX-512", "avx2": "AVX2"}
_TASKS = {
    "coding": "Coding",
    "translation": "Translation",
    "summarization": "Summary",
    "qa": "QA",
    "math_reasoning": "Maths",
    "rag": "RAG",
}


def sections(results: Results) -> dict[str, str]:
    llama = {match: result for match, result in results.items() if match.peer == "llama_cpp"}
    openvino = {match: result for match, result in results.items() if match not in llama}
    rounds = ["Tokens", "Nodes", "Target, ms", "Drafter, ms", "The rest, ms"]
    tables = {
        "llama-decode": _decoding(llama),
        "llama-plain": _plain(llama),
        "openvino-decode": _decoding(openvino),
        "openvino-plain": _plain(openvino),
        "round": table(["A mean round", *rounds], ([_title(match), *_round(each)] for match, each in llama.items())),
    }
    return tables | ({"tasks": _by_task(results[HEADLINE])} if HEADLINE in results else {})


def _title(match: Match) -> str:
    if match.peer == "openvino":
        return f"{match.precision} and {match.file_precision.upper()}"
    return f"{match.precision.upper()}, {_KERNELS[match.kernels]}"


def _decode(samples: Sequence[Sample], task: str | None = None) -> float:
    return Figures.of([each for each in samples if task in (None, each.category)]).decode_tok_s


def _best(result: Result) -> str:
    return max(result.theirs, key=lambda name: _decode(result.theirs[name]))


def _decoding(results: Results) -> str:
    def rows() -> Iterator[list[str]]:
        for match, result in results.items():
            theirs = result.theirs[_best(result)]
            ours = result.ours[OURS][: len(theirs)]
            pairs = [(_decode([own]), _decode([other])) for own, other in zip(ours, theirs, strict=True)]
            ratios = sorted(own / other for own, other in pairs if own and other)
            spread = f"{ratios[0]:.2f}, {statistics.median(ratios):.2f}, {ratios[-1]:.2f}"
            speeds = f"{_decode(ours):.1f}", f"{_decode(theirs):.1f}", f"**{_decode(ours) / _decode(theirs):.2f}**"
            yield [_title(match), str(len(ours)), *speeds, spread, _best(result)]

    headings = ["Prompts", "Draftwire", "Its best", "Ratio", "By prompt: least, median, most", "Its best set-up"]
    return table(["Decode, tokens a second", *headings], rows())


def _plain(results: Results) -> str:
    def rows() -> Iterator[list[str]]:
        for match, result in results.items():
            ours, theirs = Figures.of(result.ours[PLAIN]), Figures.of(result.theirs[PEER_PLAIN])
            decode, prefill = (ours.decode_tok_s, theirs.decode_tok_s), (ours.prefill_tok_s, theirs.prefill_tok_s)
            pairs = zip(result.ours[PLAIN], result.ours[OURS], strict=False)
            yield [
                _title(match),
                f"{decode[0]:.1f} and {decode[1]:.1f}: **{decode[0] / decode[1]:.2f}**",
                f"{prefill[0]:.0f} and {prefill[1]:.0f}: **{prefill[0] / prefill[1]:.2f}**",
                "yes" if all(plain.token_ids == drafted.token_ids for plain, drafted in pairs) else "**no**",
                f"{result.loading_mb:,.0f}",
            ]

    headings = ["Plain decode", "Prefill", "Our tokens are the same with a drafter", "Our peak while loading, MB"]
    return table(["Ours and theirs, tokens a second", *headings], rows())


def _by_task(result: Result) -> str:
    engines = {name: result.ours[name] for name in (OURS, OURS_WARM, PLAIN)}
    engines |= {f"llama.cpp, {name}": samples for name, samples in result.theirs.items()}
    rows = ([name, *(f"{_decode(each, task):.1f}" for task in (None, *_TASKS))] for name, each in engines.items())
    return table([f"{_title(HEADLINE)}: tokens a second", "All", *_TASKS.values()], rows)


def _round(result: Result) -> list[str]:
    """The rest is all the time at the client that neither service accounts for."""
    samples, count = result.ours[OURS], len(result.rounds)
    whole = 1e3 * sum(each.last_at - each.first_at for each in samples) / count
    draft, target = (sum(line[key] for line in result.rounds) / count for key in ("drafter_ms", "target_ms"))
    nodes = sum(len(line["tokens"]) for line in result.rounds) / count
    times = (f"{ms:.1f}" for ms in (target, draft, whole - draft - target))
    return [f"{Figures.of(samples).tokens_per_chunk:.2f}", f"{nodes:.1f}", *times]


def draw_chart(result: Result, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    axes = figure.subplots()
    bars = {
        "llama.cpp, plain": (result.theirs[PEER_PLAIN], "#c9c9c9"),
        "llama.cpp, best speculative": (result.theirs[_best(result)], "#7d7d7d"),
        PLAIN: (result.ours[PLAIN], "#9ec5e8"),
        OURS: (result.ours[OURS], "#1764ab"),
    }
    for index, (label, (samples, colour)) in enumerate(bars.items()):
        places = [task + (index - 1.5) * 0.21 for task in range(len(_TASKS) + 1)]
        speeds = [_decode(samples, task) for task in (*_TASKS, None)]
        axes.bar_label(axes.bar(places, speeds, 0.2, label=label, color=colour), fmt="%.0f", fontsize=8)
    axes.set_xticks(range(len(_TASKS) + 1), [*_TASKS.values(), "All"])
    axes.set(title=f"SmolLM2-1.7B-Instruct, {_title(HEADLINE)}", ylabel="decode tokens a second")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "draftwire"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
