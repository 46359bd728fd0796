"""Draftwire beside OpenVINO GenAI. That reads its own files, so we read the GGUF of about their size."""

import json
import math
import statistics
import subprocess
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.accuracy import UNSCORED, chat_ids, chunks_of, our_perplexity
from benchmarks.compare import OURS, decode_speed, our_engines, race
from benchmarks.harness import table
from benchmarks.peers.gguf_files import GgufFiles
from benchmarks.spec_bench import ARTICLES, HELD_OUT, TUNING, SpecBench
from draftwire.process.options import DEFAULT_DRAFT, DEFAULT_TARGET, DeviceOptions
from draftwire.process.prompt_file import FilePrompt
from orchestrator.bench.options import BenchOptions
from orchestrator.bench.timing import Sample

PRECISIONS = {"int4": "q4_0", "int8": "q8_0"}
DRAFT_LENGTHS = (0, 3, 5, 7)
PYTHON = Path(__file__).parents[2] / ".venv-peers/openvino/bin/python"


class OpenVino(subprocess.Popen[str]):
    def __init__(self, precision: str) -> None:
        if not PYTHON.exists():
            raise SystemExit(f"there is no {PYTHON}; `make benchmark-openvino` installs it")
        command = PYTHON, Path(__file__).with_name("openvino_engine.py"), DEFAULT_TARGET, DEFAULT_DRAFT, precision
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def call(self, method: str, *arguments: object) -> Any:
        assert self.stdout
        print(json.dumps([method, *arguments]), file=self.stdin, flush=True)
        if not (reply := self.stdout.readline()):
            raise SystemExit("OpenVINO failed")
        return json.loads(reply)

    def time(self, length: int, options: BenchOptions, prompt: FilePrompt) -> Sample:
        [ids] = chat_ids([prompt])
        return Sample(prompt.category, prompt_tokens=len(ids), **self.call("generate", ids, options.max_tokens, length))


def report(questions: SpecBench, files: GgufFiles, num_prompts: int) -> str:
    batches = [[prompt] for prompt in questions.take(HELD_OUT[:num_prompts])]
    chunks = chunks_of(questions.articles(ARTICLES), DEFAULT_TARGET, count=4)
    [warm_up], rows = questions.take(TUNING[:1]), []
    for precision, gguf_precision in PRECISIONS.items():
        model = files.get(DEFAULT_TARGET, gguf_precision)
        with OpenVino(precision) as peer, our_engines(model, "auto", warm_up) as ours:
            engines = {f"draft length {length}": partial(peer.time, length) for length in DRAFT_LENGTHS}
            race(engines, [[warm_up]], max_tokens=8)
            turns = race({OURS: ours[OURS]} | engines, batches, BenchOptions().max_tokens)
            loss = statistics.mean(peer.call("loss", ids, UNSCORED) for ids in chunks)
        speed = {name: decode_speed(each) for name, each in turns.items()}
        best = max(engines, key=speed.__getitem__)
        speeds = f"{speed[OURS]:.1f}", f"{speed[best]:.1f}", f"**{speed[OURS] / speed[best]:.2f}**"
        perplexities = f"{our_perplexity(chunks, model, DeviceOptions(device='cpu')):.2f} and {math.exp(loss):.2f}"
        rows.append([f"{gguf_precision.upper()} and {precision}", *speeds, best, perplexities])
    return table(["Decode, tokens a second", "Draftwire", "OpenVINO", "Ratio", "Its set-up", "Perplexities"], rows)
