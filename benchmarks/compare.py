"""Draftwire beside another engine. Both stay loaded and take each prompt in turn, since machines drift."""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.accuracy import chat_ids
from benchmarks.harness import memory_mb, say
from benchmarks.peer import Peer
from benchmarks.peers.llama_cpp_setups import Setup
from benchmarks.programs import UNCACHED, Programs
from benchmarks.spec_bench import HELD_OUT, TUNING, SpecBench
from draftwire.client import Client
from draftwire.process.options import DEFAULT_TARGET
from draftwire.process.prompt_file import FilePrompt
from orchestrator.bench.figures import Figures
from orchestrator.bench.options import BenchOptions
from orchestrator.bench.timing import Sample, time_grpc

GREEDY, WARM = BenchOptions(), BenchOptions(temperature=0.7)
OURS, PLAIN, OURS_WARM, PEER_PLAIN = "Draftwire", "Draftwire, plain", "Draftwire at 0.7", "plain"
PLAIN_PROMPTS = len(TUNING)  # plain decoding is as fast on one text as on another, so it gets one of each task
OPENVINO_LENGTHS = (3, 5, 7)
SAVED = Path(__file__).parents[1] / ".benchmarks"


class Match(NamedTuple):
    peer: str
    precision: str
    kernels: str
    prompts: int

    def __str__(self) -> str:
        return f"{self.peer}-{self.precision}-{self.kernels}"

    @property
    def file_precision(self) -> str:
        """OpenVINO reads its own files, so it meets the GGUF of about their size."""
        return {"int4": "q4_0", "int8": "q8_0"}.get(self.precision, self.precision)


HEADLINE = Match("llama_cpp", "q4_k_m", "avx512", 24)
MATCHES = (
    HEADLINE,
    Match("llama_cpp", "q4_0", "avx512", 12),
    Match("llama_cpp", "q8_0", "avx512", 6),
    Match("llama_cpp", "f16", "avx512", 12),
    Match("llama_cpp", "q4_k_m", "avx2", 6),
    Match("llama_cpp", "q4_0", "avx2", 12),
    Match("llama_cpp", "q8_0", "avx2", 6),
    Match("llama_cpp", "f16", "avx2", 24),
    Match("openvino", "int4", "avx512", 6),
    Match("openvino", "int8", "avx512", 6),
)


@dataclass
class Result:
    ours: dict[str, list[Sample]] = field(default_factory=dict)
    theirs: dict[str, list[Sample]] = field(default_factory=dict)  # by set-up
    rounds: list[dict[str, Any]] = field(default_factory=list)  # the trace of `OURS`, less its prefills
    loading_mb: float = 0.0  # the target's peak, before any request

    def save(self, match: Match) -> None:
        SAVED.mkdir(exist_ok=True)
        (SAVED / f"{match}.json").write_text(json.dumps(asdict(self)))

    @classmethod
    def saved(cls) -> dict[Match, "Result"]:
        results = {}
        for match in MATCHES:
            if (path := SAVED / f"{match}.json").is_file():
                results[match] = result = cls(**json.loads(path.read_text()))
                for side in result.ours, result.theirs:
                    side.update({name: [Sample(**each) for each in samples] for name, samples in side.items()})
        return results


def run(match: Match, questions: SpecBench, environments: Path, tuning: bool = False) -> Result:
    """With `tuning`, on the prompts that may be looked at while the code is being changed."""
    result, prompts = Result(), questions.take(TUNING if tuning else HELD_OUT[: match.prompts])
    with tempfile.NamedTemporaryFile("r") as trace, Programs() as programs:
        peer = programs.enter_context(Peer(environments, match.peer, match.precision, match.kernels))
        flags = UNCACHED, f"--kernels={match.kernels}"
        target = programs.target(*flags, f"--model={our_model(environments, match.file_precision)}")
        result.loading_mb = memory_mb(target.pid, "VmHWM")
        drafter = programs.drafter(*flags).address
        plain, warm = programs.client(target), programs.client(target, drafter)
        ours = programs.client(target, drafter, f"--trace={trace.name}")
        plain_setup, setups = _setups(match, peer, ours, questions.take(TUNING))
        trace.read()
        for index, (prompt, ids) in enumerate(zip(prompts, chat_ids(prompts), strict=True)):
            own, theirs = {OURS: (ours, GREEDY)}, setups
            if index < PLAIN_PROMPTS:
                own, theirs = own | {PLAIN: (plain, GREEDY)}, {PEER_PLAIN: plain_setup} | setups
            if match == HEADLINE:
                own[OURS_WARM] = warm, WARM
            for name, (client, options) in own.items():
                _record(result.ours, name, time_grpc(client, options, prompt))
            timings = peer.call("generate", ids, GREEDY.max_tokens, list(theirs.values()))
            for name, (prefill, decode, first, tokens) in zip(theirs, timings, strict=True):
                times = 0.0, prefill, prefill + decode
                _record(
                    result.theirs, name, Sample(prompt.category, *times, 0, len(ids), 0, len(tokens), first, tokens)
                )
        lines = [json.loads(line) for line in trace]
        result.rounds = [line for last, line in pairwise(lines) if line["request"] == last["request"]]
    return result


def our_model(environments: Path, precision: str) -> str:
    """The very file that llama.cpp reads; but in 16 bits, the checkpoint that Draftwire's users have."""
    return DEFAULT_TARGET if precision == "f16" else Peer.gguf_file(environments, precision)


def _setups(match: Match, peer: Peer, ours: Client, tuning: Sequence[FilePrompt]) -> tuple[Any, dict[str, Any]]:
    """The peer's plain set-up, and its speculative ones by name. Both engines are warm afterwards."""
    ids = chat_ids(tuning)
    plain: Any = 0
    setups: dict[str, Any] = {f"length {length}": length for length in OPENVINO_LENGTHS}
    if match.peer == "llama_cpp":
        best, *others = map(Setup._make, peer.call("sweep", list(zip(ids, _outputs(ours, tuning), strict=True))))
        second = next(setup for setup in others if setup.length != best.length)
        plain, setups = Setup(), {str(setup): setup for setup in (best, second)}
    time_grpc(ours, GREEDY, tuning[0])
    peer.call("generate", ids[0][:16], 8, [plain, *setups.values()])
    return plain, setups


def _outputs(ours: Client, prompts: Sequence[FilePrompt]) -> Any:
    """The first match's serve for all: precision changes little in how well a text can be drafted."""
    path = SAVED / "swept-outputs.json"
    if not path.is_file():
        SAVED.mkdir(exist_ok=True)
        path.write_text(json.dumps([time_grpc(ours, GREEDY, prompt).token_ids for prompt in prompts]))
    return json.loads(path.read_text())


def _record(side: dict[str, list[Sample]], name: str, sample: Sample) -> None:
    side.setdefault(name, []).append(sample)
    figures = Figures.of([sample])
    say(f"{sample.category}: {name}: decodes {figures.decode_tok_s:.1f}, prefills {figures.prefill_tok_s:.0f}")
