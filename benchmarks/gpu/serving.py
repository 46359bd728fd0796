"""The three programs on the Triton runner: that a drafter changes no bit, and how fast they are. It prints Markdown."""

import argparse
import math
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.gpu.checkpoints import QWEN3_06B, QWEN3_8B, TINY, Sizes, write_checkpoint
from benchmarks.gpu.kernels import measure_bandwidth
from benchmarks.gpu.replayed import recorded_texts
from benchmarks.harness import table, take_turns
from benchmarks.programs import Programs, Service
from benchmarks.simulated import clients
from draftwire.client import Client, Completion
from draftwire.engine.backends.triton.launching import INTERPRETED
from draftwire.engine.models.family import EMBEDDING, HEAD
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.hub import ModelFiles

_DEVICE, _TARGET, _DRAFTER = "cuda", QWEN3_8B, QWEN3_06B
_STREAMS, _PROMPT_TOKENS, _CHECKED_TOKENS, _SECONDS, _TURNS = (1, 32), 2048, 48, 1.2, 3
if INTERPRETED:
    _DEVICE, _TARGET, _DRAFTER = "cpu", TINY, replace(TINY, tie_word_embeddings=True)
    _STREAMS, _PROMPT_TOKENS, _CHECKED_TOKENS, _SECONDS, _TURNS = (1, 2), 32, 5, 6.0, 1

_TREE = "[[0], [1], [0, 0], [0, 1], [1, 0], [0, 0, 0]]"
_SETTINGS = {"Plain": 0, "A chain of 3": 3, "The planner": None}
_CHECKED_LAYERS = 2  # every layer has the same kernels, and the tests need the GPU's memory meanwhile


class Services(Programs):
    """A target and perhaps a drafter, which start together, and replay the recording."""

    def __init__(self, model: str, draft_model: str | None, *capacity: str) -> None:
        super().__init__()

        def start(role: str, *flags: str) -> Service:
            common = "--runner=triton", f"--device={_DEVICE}", "--log-level=info", "--pass-timeout=600"
            return self.start(["benchmarks.gpu.replayed", role], *common, *capacity, *flags)

        with ThreadPoolExecutor() as pool:
            target = pool.submit(start, "target", f"--model={model}")
            drafter = draft_model and pool.submit(start, "drafter", f"--model={draft_model}", f"--target-model={model}")
        self._target, self._drafter = target.result(), drafter and drafter.result()
        self._plain = self.enter_context(Client(self.orchestrator(self._target.address).address))
        self.info = self._plain.info().model
        self._texts = recorded_texts(self.info.vocab_size)

    def check(self) -> str:
        """Log-probabilities show a change in the logits that replayed tokens would hide."""
        prompts = [text.tokens[: text.prompt_length] for text in self._texts[: max(_STREAMS)]]
        prompts.append(self._random_prompt(_PROMPT_TOKENS // 3))  # whose tokens are the model's own

        def complete(client: Client, prompt: list[int]) -> Completion:
            sampling = {"seed": 1, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "logprobs": 3}
            return client.complete(prompt, max_tokens=_CHECKED_TOKENS, ignore_eos=True, **sampling)

        alone = [complete(self._plain, prompt) for prompt in prompts]
        flags = f"--speculative-token-tree={_TREE}", "--draft-timeout=600"  # the tests may be taking all the cores
        orchestrator = self.orchestrator(self._target.address, self._drafter.address, *flags)
        with Client(orchestrator.address) as client, ThreadPoolExecutor(len(prompts)) as pool:
            drafted = list(pool.map(complete, [client] * len(prompts), prompts))
        for number, (ours, plain) in enumerate(zip(drafted, alone, strict=True)):
            if (ours.token_ids, ours.logprobs) != (plain.token_ids, plain.logprobs):
                raise SystemExit(f"Request {number} differs from plain decoding:\n{ours.logprobs}\n{plain.logprobs}")
        accepted = sum(each.finish.acceptance.accepted_tokens for each in drafted)
        if not accepted:
            raise SystemExit("No proposal was accepted, so the comparison shows nothing.")
        return (
            f"{len(prompts)} requests gave the same tokens and log-probabilities alone and plain as together, on a "
            f"warm cache, with trees of which {accepted} nodes were accepted."
        )

    def decode_speed(self, streams: int) -> float:
        readings = [clients.measure(self._plain.address, self._texts, streams, 0, _SECONDS, {}) for _ in range(_TURNS)]
        return statistics.median(reading.speed for reading in readings)

    def prefill_speed(self, streams: int) -> float:
        """Each prompt is new to the prefix cache."""

        def turn() -> float:
            prompts = [self._random_prompt(_PROMPT_TOKENS) for _ in range(streams)]
            started = time.perf_counter()
            with ThreadPoolExecutor(streams) as pool:
                list(pool.map(lambda prompt: self._plain.complete(prompt, max_tokens=1), prompts))
            return streams * _PROMPT_TOKENS / (time.perf_counter() - started)

        return statistics.median(turn() for _ in range(_TURNS))

    def round_rows(self) -> Iterator[list[str]]:
        """As `benchmarks.simulated.report.rounds` gives for a simulated GPU."""
        orchestrator = self.orchestrator(self._target.address, self._drafter.address)
        pids = {"all": [each.pid for each in (orchestrator, self._target, self._drafter)]}
        for streams in _STREAMS:

            def measure(setting: str, turn: int, streams: int = streams) -> clients.Reading:
                return clients.measure(orchestrator.address, self._texts, streams, _SETTINGS[setting], _SECONDS, pids)

            measure("The planner", 0)  # in which it meets this load for the first time
            readings = take_turns(list(_SETTINGS), _TURNS, measure)
            medians = {name: sorted(own, key=lambda each: each.speed)[_TURNS // 2] for name, own in readings.items()}
            for setting, reading in medians.items():
                gain = reading.speed / (medians["Plain"].speed or math.nan)
                cpu = 1e6 * reading.cpu_seconds["all"] / (reading.rounds or math.nan)
                yield [setting, str(streams), f"{reading.speed:,.0f}", f"{gain:.2f}", f"{cpu:,.0f}"]

    def _random_prompt(self, length: int) -> list[int]:
        return random.choices(range(self.info.vocab_size), k=length)


def random_model(folder: Path, sizes: Sizes, four_bits: bool = False) -> str:
    """It is written unless an earlier step has done so."""
    if not (folder / "config.json").exists():
        write_checkpoint(folder, sizes, four_bits=four_bits)
    return str(folder)


def bytes_for_a_token(model: str) -> int:
    """The weights as stored, less a 16-bit embedding unless it is also the head. Experts would all be counted."""
    checkpoint = Checkpoint(ModelFiles(model))
    return checkpoint.bytes - (2 * math.prod(checkpoint.shapes[EMBEDDING]) if HEAD in checkpoint.shapes else 0)


def check(models: Sequence[str]) -> None:
    with Services(*models, "--max-model-len=1024", "--max-num-seqs=8") as services:
        print(f"{services.info.arithmetic}. {services.check()}")


def measure(model: str, draft_model: str | None, folder: Path) -> None:
    """Each result is printed as soon as it is known, since the time may run out."""
    bandwidth = measure_bandwidth(_DEVICE)
    torch.cuda.empty_cache()
    with Services(
        model, draft_model, f"--max-model-len={max(2 * _PROMPT_TOKENS, 512)}", "--max-num-seqs=32"
    ) as services:
        decoding = [services.decode_speed(streams) for streams in _STREAMS]
        share = decoding[0] * bytes_for_a_token(model) / bandwidth
        print(f"One stream reads the weights at {share:.0%} of the {bandwidth / 1e9:,.0f} GB/s that a large sum gets.")
        sixteen_bits = folder / "speed of 16 bits"
        if draft_model:
            print("The goal is 80%.")
            sixteen_bits.write_text(str(decoding[0] or math.nan))
        elif sixteen_bits.exists():
            print(f"That is {decoding[0] / float(sixteen_bits.read_text()):.2f} times 16 bits' speed. The goal is 2.5.")
        print("\n" + table(["Tokens a second, by streams", *map(str, _STREAMS)], []))
        print("| Plain decoding |", *(f"{speed:,.0f} |" for speed in decoding))
        print(f"| Prefill of {_PROMPT_TOKENS} |", *(f"{services.prefill_speed(each):,.0f} |" for each in _STREAMS))
        if draft_model:
            print(f"\n{services.check()}\n")
            print(table(["Replayed acceptance", "Streams", "Tokens a second", "Against plain", "CPU, µs"], []))
            for row in services.round_rows():
                print("|", " | ".join(row), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("write", "check", "time"))
    parser.add_argument("--folder", type=Path, required=True, help="for checkpoints with random weights")
    parser.add_argument("--four-bits", action="store_true", help="of the target")
    parser.add_argument("--model")
    parser.add_argument("--draft-model")
    options = parser.parse_args()
    folder, four_bits, target, drafter = options.folder, options.four_bits, _TARGET, _DRAFTER
    if options.action == "check":
        folder = folder / f"shallow-{4 if four_bits else 16}"
        layers = min(_CHECKED_LAYERS, target.num_hidden_layers)
        target, drafter = (replace(each, num_hidden_layers=layers) for each in (target, drafter))

    model = options.model or random_model(folder / f"target-{4 if four_bits else 16}", target, four_bits)
    draft_model = options.draft_model or random_model(folder / "drafter", drafter)
    if options.action == "write":
        random_model(folder / "target-4", target, four_bits=True)
    elif options.action == "check":
        check([model, draft_model])
    else:
        measure(model, None if four_bits else draft_model, folder)


if __name__ == "__main__":
    main()
