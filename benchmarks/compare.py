"""Draftwire beside other engines' servers. All stay loaded and take each prompt in turn, since machines drift.

A short trial on the tuning prompts decides which of the peers' set-ups enter each later part.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.harness import pieces_of, say, take_turns
from benchmarks.limits import pass_milliseconds
from benchmarks.peers.gguf_files import GgufFiles
from benchmarks.peers.llama_server import Peer, Server, Setup
from benchmarks.programs import UNCACHED, Programs
from benchmarks.spec_bench import ARTICLES, HELD_OUT, HELD_OUT_SHORT, SHORT, TUNING, TUNING_ARTICLES, SpecBench
from draftwire.process.options import DEFAULT_DRAFT
from draftwire.process.prompt_file import FilePrompt
from orchestrator.bench.figures import Figures
from orchestrator.bench.options import BenchOptions
from orchestrator.bench.timing import Sample, time_grpc

OURS, PLAIN = "Draftwire", "Draftwire, plain"
PARTS = ("trial", "short", "long", "streams", "passes")
PASS_ROWS = (1, 2, 3, 4, 6, 8)
TRIAL = TUNING[0], TUNING[4], TUNING[2]  # code, a sum, and a summary
CLOSE = 0.9  # a set-up with this share of the trial's best speed could still win

Engine = Callable[[BenchOptions, FilePrompt], Sample]
Batches = Sequence[Sequence[FilePrompt]]
Turns = dict[str, list[list[Sample]]]  # for each engine and turn, the requests that it ran at once


@dataclass(frozen=True)
class Sizes:
    """Each is a flag of `benchmarks.report`."""

    trial_tokens: int = field(default=32, metadata={"help": "the most tokens of an answer in the trial"})
    max_tokens: int = field(default=64, metadata={"help": "the most tokens of any other answer"})
    num_prompts: int = field(default=12, metadata={"help": "short prompts, up to 24; each six have every task"})
    long_prompts: int = field(default=1, metadata={"help": "long prompts"})
    long_tokens: int = field(default=3300, metadata={"help": "about the length of a long prompt"})
    streams: int = field(default=8, metadata={"help": "requests at once"})
    stream_turns: int = field(default=2, metadata={"help": "how often, with other prompts each time"})
    pass_turns: int = field(default=15, metadata={"help": "timings of each size of pass"})


@dataclass
class Result:
    parts: dict[str, Turns] = field(default_factory=dict)
    pass_ms: list[float] = field(default_factory=list)  # for each of `PASS_ROWS`

    def save(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, path: Path) -> "Result":
        def revive(fields: dict) -> object:
            return Sample(**fields) if "first_at" in fields else fields

        return cls(**json.loads(path.read_text(), object_hook=revive))


def figures(turns: Sequence[Sequence[Sample]]) -> Figures:
    return Figures.of([sample for turn in turns for sample in turn])


def decode_speed(turns: Sequence[Sequence[Sample]]) -> float:
    return figures(turns).decode_tok_s


def prefill_speed(turns: Sequence[Sequence[Sample]]) -> float:
    return figures(turns).prefill_tok_s


def total_speed(turns: Sequence[Sequence[Sample]]) -> float:
    """Of all streams together, prefill included."""
    seconds = sum(max(each.last_at for each in turn) - min(each.started for each in turn) for turn in turns)
    return figures(turns).tokens / seconds


def race(engines: Mapping[str, Engine], batches: Batches, max_tokens: int) -> Turns:
    """The engines take each batch in turn, with all its prompts at once."""
    options = BenchOptions(max_tokens=max_tokens)

    def work(name: str, turn: int) -> list[Sample]:
        with ThreadPoolExecutor(len(batches[turn])) as pool:
            samples = list(pool.map(partial(engines[name], options), batches[turn]))
        if any(sample.cached_tokens for sample in samples):
            raise SystemExit(f"{name} took a prompt from its cache")
        say(f"  {name}: decodes {decode_speed([samples]):.1f}, prefills {prefill_speed([samples]):.0f}")
        return samples

    turns = take_turns(list(engines), len(batches), work)
    lengths = {name: [sample.prompt_tokens for turn in each for sample in turn] for name, each in turns.items()}
    if len(set(map(tuple, lengths.values()))) > 1:
        raise SystemExit(f"the engines did not read the same prompts; their lengths were {lengths}")
    return turns


def entrants(part: str, trial: Turns, setups: Mapping[str, tuple[Peer, Setup]]) -> list[str]:
    """The set-ups that could win a part of the comparison, going by the trial."""
    decode = {name: decode_speed(trial[name]) for name in setups if name in trial}
    by_decode = sorted(decode, key=decode.__getitem__, reverse=True)
    leader, plain = by_decode[0], [name for name in by_decode if setups[name][1].plain]

    def first_of_each_peer(names: Sequence[str]) -> Iterable[str]:
        return {setups[name][0].name: name for name in reversed(names)}.values()

    # Drafting cannot hasten a prefill, so a plain set-up enters for that.
    chosen = {max(plain, key=lambda name: prefill_speed(trial[name]))}
    if part == "short":
        chosen.update(first_of_each_peer(by_decode))
        chosen.update(name for name in by_decode[1:2] if decode[name] >= CLOSE * decode[leader])
    elif part == "long":
        chosen.update(name for name, (peer, setup) in setups.items() if setup.long and peer == setups[leader][0])
    else:
        able = [name for name in by_decode if name in plain or setups[name][0].drafts_for_streams]
        chosen.update(able[:1], first_of_each_peer(plain))
    return [name for name in setups if name in chosen]


@contextmanager
def our_engines(model: Path, kernels: str, warm_up: FilePrompt) -> Iterator[dict[str, Engine]]:
    flags = UNCACHED, f"--kernels={kernels}"
    with Programs() as programs:
        target = programs.target(*flags, f"--model={model}")
        ours = partial(time_grpc, programs.client(target, programs.drafter(*flags).address))
        ours(BenchOptions(), warm_up)
        yield {OURS: ours, PLAIN: partial(ours, num_speculative_tokens=0)}


@dataclass
class Comparison:
    questions: SpecBench
    peers: Sequence[Peer]
    files: GgufFiles
    target: str
    precision: str
    kernels: str
    sizes: Sizes
    tuning: bool = False  # use only the prompts that may be looked at while the code is being changed

    def run(self, parts: Sequence[str], result: Result) -> Iterator[str]:
        """Measure these parts into `result`, and give the name of each as it ends."""
        served = [part for part in ("short", "long", "streams") if part in parts]
        batches = {part: self._batches(part) for part in ("trial", *served)}
        if served or "trial" in parts:
            if not self.peers:
                raise SystemExit("--peers needs the path of at least one llama-server")
            for peer in self.peers:
                peer.require_kernels(self.kernels, self.files.get(DEFAULT_DRAFT, "q8_0"))
        tried = [name for name, (_, setup) in self._setups.items() if not setup.long]
        if "trial" in parts or (served and set(tried) - result.parts.get("trial", {}).keys()):
            result.parts["trial"] = self._race({}, tried, batches["trial"], self.sizes.trial_tokens)
            yield "trial"
        if served:
            with our_engines(self._model, self.kernels, *self.questions.take(TUNING[:1])) as ours:
                for part in served:
                    names = entrants(part, result.parts["trial"], self._setups)
                    result.parts[part] = self._race(ours, names, batches[part], self.sizes.max_tokens)
                    yield part
        if "passes" in parts:
            result.pass_ms = pass_milliseconds(str(self._model), self.kernels, PASS_ROWS, self.sizes.pass_turns)
            yield "passes"

    @property
    def _model(self) -> Path:
        return self.files.get(self.target, self.precision)

    @cached_property
    def _tokenizer(self) -> AutoTokenizer:
        return AutoTokenizer.from_pretrained(self.target)

    @cached_property
    def _setups(self) -> dict[str, tuple[Peer, Setup]]:
        return {f"{peer.name}, {setup.name}": (peer, setup) for peer in self.peers for setup in peer.setups}

    def _race(self, ours: Mapping[str, Engine], names: Sequence[str], batches: Batches, max_tokens: int) -> Turns:
        """Start a server for each of the named set-ups, and race them with ours."""
        longest = max(len(self._tokenizer.encode(self._chat(prompt).text)) for batch in batches for prompt in batch)
        context = (longest + max_tokens) // 256 * 256 + 512  # in whole pages, with room for a draft
        engines = dict(ours)
        with ExitStack() as servers:
            for name in names:
                peer, setup = self._setups[name]
                flags = setup.flags.split()
                if setup.draft_precision:
                    flags += "--model-draft", str(self.files.get(DEFAULT_DRAFT, setup.draft_precision))
                server = servers.enter_context(peer.serve(self._model, flags, context=context, streams=len(batches[0])))
                server.time(BenchOptions(max_tokens=4), FilePrompt("warm-up", "One, two,"))
                engines[name] = partial(self._time_chat, server)
            return race(engines, batches, max_tokens)

    def _time_chat(self, server: Server, options: BenchOptions, prompt: FilePrompt) -> Sample:
        return server.time(options, self._chat(prompt))

    def _chat(self, prompt: FilePrompt) -> FilePrompt:
        messages = prompt.fields["messages"]
        text = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return replace(prompt, text=text)

    def _batches(self, part: str) -> Batches:
        sizes, take = self.sizes, self.questions.take
        if part == "trial":
            return [[prompt] for prompt in take(TRIAL)]
        if part == "short":
            return [[prompt] for prompt in take((TUNING if self.tuning else HELD_OUT)[: sizes.num_prompts])]
        if part == "long":
            text = self.questions.articles(TUNING_ARTICLES if self.tuning else ARTICLES)
            ids = self._tokenizer.encode(text, verbose=False)
            texts = map(self._tokenizer.decode, pieces_of(ids, sizes.long_prompts, sizes.long_tokens, "tokens"))
            return [[FilePrompt("long", f"{text}\n\nSummarize each of the articles above.")] for text in texts]
        numbers = SHORT if self.tuning else HELD_OUT_SHORT
        return [take(batch) for batch in pieces_of(numbers, sizes.stream_turns, sizes.streams, "prompts")]
