"""What the default target says to some prompts, and what the default drafter guesses at each place."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.programs import Programs
from draftwire.client import Chat
from draftwire.process.options import DEFAULT_DRAFT

FILE = Path(__file__).parents[2] / ".benchmarks/recording.json"
GUESSES = 4
ANSWER_TOKENS = 256

# Each has a long answer, since past its end a model repeats itself, which any drafter can guess.
_PROMPTS = (
    "Write a Python class for a cache that drops its least recently used entry, with docstrings and three tests.",
    "Write a long story about a lighthouse keeper who finds a letter in a bottle.",
    "Explain in detail how vaccines train the immune system, and why some need several doses.",
    "A tank fills in 6 hours by one pipe and in 4 by another, and a drain empties it in 12. Work out step by step "
    "how long it takes with all three open, then check the result in another way.",
    "Plan five days in Portugal for a family with two children, day by day.",
    "Compare renting a home with buying one: costs, risks and freedom. Give examples.",
)


@dataclass(frozen=True)
class Text:
    tokens: list[int]  # the prompt, and the greedy answer
    prompt_length: int
    guesses: list[list[tuple[int, float]]]  # for each token of the answer: ids and log-probabilities, the best first

    def guesses_at(self, position: int) -> list[tuple[int, float]]:
        return self.guesses[min(max(position - self.prompt_length, 0), len(self.guesses) - 1)]


def record() -> None:
    with Programs() as programs, ThreadPoolExecutor(len(_PROMPTS)) as pool:
        target = programs.client(programs.target())
        drafter = programs.client(programs.target(f"--model={DEFAULT_DRAFT}", "--quantization=int8"))

        def text(prompt: str) -> Text:
            chat = Chat([{"role": "user", "content": prompt}])
            answer = target.complete(chat, max_tokens=ANSWER_TOKENS, min_tokens=ANSWER_TOKENS, temperature=0, echo=True)
            tokens, prompt_length = answer.prompt_token_ids + answer.token_ids, len(answer.prompt_token_ids)
            scores = drafter.complete(tokens, max_tokens=1, prompt_logprobs=GUESSES).prompt_logprobs[prompt_length:]
            return Text(tokens, prompt_length, [[(top.token_id, top.logprob) for top in each.top] for each in scores])

        texts = list(pool.map(text, _PROMPTS))
    FILE.parent.mkdir(exist_ok=True)
    FILE.write_text(json.dumps(list(map(asdict, texts))))


def read() -> list[Text]:
    """They are recorded when they are first needed."""
    if not FILE.exists():
        record()
    return [Text(**fields) for fields in json.loads(FILE.read_text())]


def tokens_a_round(texts: Sequence[Text], chain: int) -> float:
    """With a chain of that many of the drafter's best guesses in every round."""
    rounds = 0
    for text in texts:
        position = text.prompt_length
        while position < len(text.tokens):
            end = min(position + chain, len(text.tokens))
            while position < end and text.guesses_at(position)[0][0] == text.tokens[position]:
                position += 1
            position, rounds = position + 1, rounds + 1
    return len(texts) * ANSWER_TOKENS / rounds
