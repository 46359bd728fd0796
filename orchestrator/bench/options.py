"""The flags of a benchmark."""

from dataclasses import dataclass
from pathlib import Path

from draftwire.process.flags import flag

BUILT_IN = Path(__file__).with_name("prompts.jsonl")


@dataclass(frozen=True)
class BenchOptions:
    """The benchmark."""

    prompts: str | None = flag(
        None, "Chats, a batch file, ShareGPT, Spec-Bench, CSV, or a prompt on each line. Default: six of our own."
    )
    num_prompts: int | None = flag(None, "Use this many, spread evenly over the file.", min=1)
    concurrency: str = flag("1", "Streams at once. A list such as 1,4,8 runs each.")
    max_tokens: int = flag(64, "The most tokens in each answer.", min=1)
    ignore_eos: bool = flag(False, "Make every answer that long.")
    temperature: float = flag(0.0, "0 is greedy.")
    seed: int = flag(0, "The seed of every request.")
    raw: bool = flag(False, "Send the prompts as text to continue, not as chats.")
    url: str | None = flag(None, "The base URL of an OpenAI-compatible server, such as http://127.0.0.1:8000/v1.")
    model: str | None = flag(None, "The same as --model-name. With --url, the default is the first that it lists.")
    json: str | None = flag(None, "Write every figure to this file, or - for stdout.")
    chart: str | None = flag(None, "Draw a chart in this .png or .svg file.")
    compare: bool = flag(False, "Run each prompt with drafting and without, and give the speed-up.")
    repeats: int = flag(1, "With --compare, go through the prompts this often, and give the median.", min=1, max=100)
